"""What an agent's linked neighbours do, as features of its own move."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.embeddings.senses.links import linked_sums
from safari_torch.evaluation.verdict.opinions import Opinions
from safari_torch.evaluation.verdict.panel import Panel
from safari_torch.runtime.memory import blocks

MOST, ROWS_PER_WEIGHT = 48, 100
THEIRS, OWN = 4, 3  # Features of the neighbours' states, and of the agent's


def exposures(panel: Panel, opinions: Opinions, states: Tensor) -> Tensor:
    """`[3, N, K]`: `ψ(ω_i) ⊗ Σ_j ψ(ω_j) ⊗ a_j` over each row's neighbours j, for `states` ψ.

    The three are under the logged actions, under the policy's, and under those at the next step.
    """
    log, experience = panel.log, panel.experience
    if log.links is None or not panel.own_rewards:  # A team's reward holds such effects already.
        return states.new_zeros(3, len(panel.slot), 0)
    width, room = states.shape[1], min(MOST, len(panel.slot) // ROWS_PER_WEIGHT)
    terms = torch.arange(opinions.moved(opinions.logged).shape[1], device=states.device)
    if not log.has_amounts:  # All actions together are only the neighbours' states.
        terms = opinions.logged.sum(0).argsort(descending=True)[1:]
    terms = terms[: max(1, room)]
    theirs = max(1, min(THEIRS, room // max(1, len(terms))))
    own = max(1, min(OWN, room // max(1, theirs * len(terms))))
    slots = (experience.cells // experience.n_actions).flatten(0, 1)
    targets, acted = experience.targets.flatten(0, 1), experience.acted.flatten(0, 1)
    kept, parts = panel.kept.flatten(0, 1), []
    for teams in blocks(torch.arange(len(slots), device=states.device), log.n_agents):
        later, here, goes_on = teams + panel.episodes, slots[teams], targets[teams] < width
        there = targets[teams].clamp_max(width - 1)
        if log.has_amounts:
            logged = opinions.taken[teams[:, None], here]
            logged = logged / logged.sum(-1, True).clamp_min(1)
        else:
            actions = experience.cells.flatten(0, 1)[teams] % experience.n_actions
            logged = one_hot(actions, experience.n_actions).float()
        found = []
        for at, places, shown, codes in (
            (teams, here, acted[teams], logged),
            (teams, here, acted[teams], opinions.chances[teams[:, None], here]),
            (later, there, goes_on, opinions.chances[later[:, None], there]),
        ):
            features = states[at[:, None], places, :THEIRS] * shown[..., None]
            moves = features[..., :theirs, None] * opinions.moved(codes)[..., None, terms]
            frames = (at // panel.episodes).clamp_max(log.present.shape[1] - 1)
            sums = linked_sums(
                pad(moves.flatten(2), (0, 1)), log.links_at(at % panel.episodes, frames)
            )
            found.append((features[..., :own, None] * sums[..., None, :-1]).flatten(2)[kept[teams]])
        parts.append(torch.stack(found))
    exposed = torch.cat(parts, 1)
    return exposed / exposed[0].square().mean(0).sqrt().clamp_min(1e-3)
