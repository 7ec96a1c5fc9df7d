"""What a policy makes of a sample of a log's moves."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.data.excerpt import excerpt
from safari_torch.data.trajectories import Trajectories
from safari_torch.evaluation.verdict.panel import RARE
from safari_torch.evaluation.verdict.populations import for_log, populations
from safari_torch.policies.exact import ExactPlan
from safari_torch.policies.policy import Policy
from safari_torch.runtime.seeding import stream

MOVES, EXACT_MOVES = 60_000, 4_000


class Consulted(NamedTuple):
    """N moves, on the CPU."""

    places: Tensor  # [N, 3], of episodes, steps and agents; in an excerpt if the policy has senses
    states: Tensor  # [N, ·], as wide as the policy's senses make them
    legal: Tensor  # [N, actions]
    actions: Tensor  # [N], or [N, k]
    is_usual: Tensor  # [N], false for the rows of a trial or of exploring
    chosen: Tensor  # [N, actions], the policy's chances, or its amounts
    preference: Tensor  # [N, actions], before any budget; -inf where illegal, and 0 for amounts
    uncertainty: Tensor  # [N], Γ of its choice
    unfamiliar: Tensor  # [N]


def consult(policy: Policy, log: Trajectories, imitation: Policy | None = None) -> Consulted:
    """Whole populations are asked, as a choice may depend on the others.

    Any `imitation` of the policy answers in its place, about the same moves.
    """
    if policy.senses is not None:
        policy, log = policy.on(excerpt(log, 8 * MOVES, policy.deadline, 0))
    most = (EXACT_MOVES if isinstance(policy, ExactPlan) else MOVES) / log.head_count
    policy = imitation.but(senses=None, n_features=policy.n_features) if imitation else policy
    policy, teams = for_log(policy, log), log.active[:, : policy.deadline].nonzero()
    order = torch.randperm(len(teams), generator=stream(0, "comparison"), device="cpu")
    teams = teams[order[: int(most) + 1]]
    steps, parts = teams[:, 1] * (policy.horizon is not None), []
    for step in steps.unique().tolist():
        at = tuple(teams[steps == step].T)
        acted = log.acted[at]
        states, present, legal = populations(policy, log, at, acted)
        if log.has_amounts:
            chosen, _, doubt, unfamiliar = policy.advise(states, step, present=present)
            preference = torch.zeros_like(chosen)
        else:
            advice, preference = policy.deliberate(states, step, present=present, legal=legal)
            chosen, _, doubt, unfamiliar = advice
            doubt = (chosen * doubt).sum(-1)
        team, seat = acted.nonzero().unbind(1)
        moves = at[0][team], at[1][team], seat
        is_usual = acted[acted] if log.propensities is None else log.propensities[moves].isnan()
        logged = (x[moves] for x in (log.observations, log.legal, log.actions))
        answers = (
            x.reshape(*acted.shape, *x.shape[2:])[acted]
            for x in (chosen, preference, doubt, unfamiliar)
        )
        parts.append([x.cpu() for x in (torch.stack(moves, 1), *logged, is_usual, *answers)])
    found = Consulted(*map(torch.cat, zip(*parts, strict=True)))
    return found._replace(is_usual=found.is_usual | (found.is_usual.double().mean() <= RARE))
