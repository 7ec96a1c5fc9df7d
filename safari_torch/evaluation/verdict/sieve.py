"""The judge's own features of a move, under the logged action and under the policy's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.embeddings.encoder import NOISE, Projection
from safari_torch.evaluation.verdict.opinions import Opinions
from safari_torch.evaluation.verdict.panel import Panel
from safari_torch.runtime.memory import by_blocks

BLOCK = 24
BY_ACTION = 160  # Weights that the actions share out among themselves
ROWS_PER_WEIGHT = 15
TEAM = 4  # Features of the others, for each action that they take
SAMPLE = 4096
LINEAR, CLOCK = 0, 1  # Among ψ's blocks


class Moves(NamedTuple):
    """Features `[rows, D]`, float64."""

    logged: Tensor
    chosen: Tensor  # Under the policy's chances
    following: Tensor  # Likewise in the next state; 0 after a true end
    paid: Tensor  # The logged ones, of whoever is paid: moves, or teams


class Sieve:
    """`x(ω, a) = (ψ, [a = b] · ψ, π(a | ω), the policy's advantage, the team's embedding)`.

    ψ holds the state, a kernel on it, the crowd, the step and what the policy makes of them, the
    strongest first. Each action has weights for as many as its rows can bear.

    Attributes:
        of_state: `[D]`, the features that no action changes.
        is_linear: `[D]`, those of them that are linear in the state.
        of_action: `[D]`, those that one action has to itself.
        of_team: `[D]`, those that the other agents' actions change.
        mains: `[D]`, the action whose constant each one is, or -1.
        is_plain: `[D]`, the constants, which no ridge shrinks.
        is_simple: `[D]`, those of a model in which each action's effect is linear in the state.
        is_coarse: `[D]`, the stronger half.
    """

    def __init__(self, panel: Panel, opinions: Opinions) -> None:
        self.panel, self.opinions, experience = panel, opinions, panel.experience
        self.states, blocks = _states(panel, opinions)
        counts = panel.action.bincount(minlength=experience.n_actions)
        self.usual, paid = int(counts.argmax()), len(panel.rewards)
        room = min(BY_ACTION, paid // ROWS_PER_WEIGHT) // max(1, experience.n_actions - 1)
        # What a step adds to every value matters only to agents that can end.
        self.shared = ((blocks != CLOCK) | experience.agents_end).nonzero()[:, 0]
        self.shared = self.shared[: max(2, paid // ROWS_PER_WEIGHT)]
        sizes = (counts // ROWS_PER_WEIGHT).clamp(1, max(1, min(room, self.states.shape[-1])))
        sizes[self.usual] = 0
        self.actions = torch.repeat_interleave(sizes)
        self.columns = torch.arange(len(self.actions), device=sizes.device)
        self.columns -= (sizes.cumsum(0) - sizes)[self.actions]

        taken = experience.by_cell(experience.acted.float()).flatten(0, 1)
        counts = experience.counts.flatten(0, 1)[..., None]
        self.taken = taken / taken.sum((1, 2), True).clamp_min(1)
        self.shares = counts / counts.sum(1, True).clamp_min(1)
        self.teams = [self._of_team(x) for x in (self.taken, opinions.chances * self.shares)]
        # The rest are means of the agents' own features, which a paid team has already.
        joint = experience.n_actions + (opinions.shown is not None)
        self.is_joint = torch.arange(self.teams[0].shape[1], device=counts.device) < joint

        shared = len(self.shared)
        parts = shared, len(self.actions), 3, self.teams[0].shape[1]
        kinds = torch.repeat_interleave(sizes.new_tensor(parts))
        self.of_state, self.of_team = kinds == 0, kinds == 3
        self.of_action = kinds == 1
        self.is_linear = pad(blocks[self.shared] == LINEAR, (0, len(kinds) - shared))
        self.mains = torch.full_like(kinds, -1)
        self.mains[kinds == 1] = self.actions.where(self.columns == 0, -1)
        self.is_plain = self.mains >= 0
        self.is_plain[0] = True
        self.is_simple = kinds != 2
        self.is_simple[kinds == 1] = blocks[self.columns] <= LINEAR
        self.is_coarse = torch.ones_like(self.of_state)
        self.is_coarse[(shared + 1) // 2 : shared] = False
        self.is_coarse[kinds == 1] = 2 * self.columns < sizes[self.actions]

    def moves(self) -> Moves:
        panel, chances = self.panel, self.opinions.chances.flatten(0, 1)
        taken = one_hot(panel.action, chances.shape[1]).float()
        logged = self._rows(panel.slot, taken, self.teams[0])
        chosen, following = (
            self._rows(slots, chances[slots], self.teams[1])
            for slots in (panel.slot, panel.next_slot)
        )
        paid = logged if panel.own_rewards else self._of_paid_teams()
        return Moves(logged, chosen, following.mul_(panel.goes_on[:, None]), paid)

    def blind_changes(self) -> Tensor:
        """`[N, D]`: what the log's moves gain in features by not being drawn from its plain mix."""
        panel, actions = self.panel, self.taken.shape[-1]
        mix = panel.action.bincount(minlength=actions) * panel.experience.legal.flatten(0, 1)
        mix = mix / mix.sum(-1, True).clamp_min(1)
        logged = self._rows(panel.slot, one_hot(panel.action, actions).float(), self.teams[0])
        return logged - self._rows(panel.slot, mix.flatten(0, 1)[panel.slot], self.teams[0])

    def _rows(self, slots: Tensor, chances: Tensor, of_teams: Tensor) -> Tensor:
        states, teams = self.states.flatten(0, 1)[slots], slots // self.states.shape[1]
        judged = (self.opinions.features.flatten(0, 1)[slots] * chances[..., None]).sum(1)
        parts = (
            states[:, self.shared],
            states[:, self.columns] * chances[:, self.actions],
            judged,
            of_teams[teams],
        )
        return torch.cat(parts, 1).double()

    def _of_paid_teams(self) -> Tensor:
        """The mean of the moves' features over all of a team's agents."""
        taken, panel = self.taken, self.panel
        sums = self.states[: len(taken)].mT @ taken
        parts = (
            sums.sum(-1)[:, self.shared],
            sums[:, self.columns, self.actions],
            (self.opinions.features[: len(taken)] * taken[..., None]).sum((1, 2)),
            self.teams[0] * self.is_joint,
        )
        return torch.cat(parts, 1)[panel.experience.active.flatten()].double()

    def _of_team(self, shares: Tensor) -> Tensor:
        """`[teams, ·]`, from the shares `[teams, W, actions]` of each state and action."""
        if not self.panel.sees_teams:
            return shares[:, 0, :0]
        teams = int(self.panel.experience.active.sum()) // ROWS_PER_WEIGHT
        size = max(1, min(TEAM, min(teams, BY_ACTION // 4) // shares.shape[-1]))
        embedding = self.states[: len(shares), :, :size].mT @ shares
        parts = (
            embedding[:, 0].square(),
            self.opinions.crowding(shares),
            embedding.flatten(1),
            (self.opinions.features[: len(shares)] * shares[..., None]).sum((1, 2)),
        )
        return torch.cat(parts, 1)


def _states(panel: Panel, opinions: Opinions) -> tuple[Tensor, Tensor]:
    """`ψ` `[teams, W, P]`, each with a variance of about 1, and their blocks `[P]`."""
    inputs, embedding = panel.study.inputs, panel.study.encoder.embedding
    teams, width = inputs.own.shape[:2]
    sample = panel.slot[:: -(-len(panel.slot) // SAMPLE)]

    def whitened(values: Tensor, most: int = BLOCK) -> Tensor:
        values = values.expand(teams, width, -1).flatten(0, 1).float()
        found = Projection.fit(values[sample], most)(values)
        spread = found[sample].std(0, correction=0)
        return (found / spread)[:, spread > 30 * NOISE].clamp(-6, 6)

    steps = torch.arange(panel.steps + 1, device=sample.device)
    waves = torch.arange(1, min(BLOCK, panel.steps * panel.is_episodic) or 1, device=steps.device)
    clock = 2**0.5 * torch.cos(math.pi * (steps[:, None] + 0.5) * waves / panel.steps)
    if panel.is_episodic and panel.steps > 2:  # Much is often settled in the last step.
        clock = torch.cat([(steps[:, None] == panel.steps - 1) * panel.steps**0.5, clock], 1)
    times = clock.repeat_interleave(panel.episodes * width, 0)
    linear, crowd = whitened(inputs.own, 2 * BLOCK), whitened(inputs.crowd[:, None], BLOCK // 4)
    if not panel.sees_teams:
        crowd = crowd[:, :0]
    (kernel,) = by_blocks(
        lambda own: [embedding.features(own.double()).float()], inputs.own.flatten(0, 1)
    )
    views = [whitened(x) for x in (opinions.values, opinions.chances)]
    leading = torch.cat([views[0], linear[:, : BLOCK // 4]], 1)
    blocks = {  # By how soon their features come
        linear: 4,
        times: 1,
        torch.cat(views, 1): 2,
        whitened(kernel.view(teams, width, -1)): 1,
        crowd: 1 / 2,
        (times[:, :4, None] * leading[:, None]).flatten(1): 1,
        (crowd[:, :2, None] * leading[:, None]).flatten(1): 1 / 3,
    }
    ranks = [(1 + torch.arange(x.shape[1], device=x.device)) / pace for x, pace in blocks.items()]
    order = torch.cat(ranks).argsort(stable=True)[: 4 * BLOCK]
    states = pad(torch.cat(list(blocks), 1)[:, order], (1, 0), value=1.0)
    kinds = torch.repeat_interleave(order.new_tensor([x.shape[1] for x in blocks]))
    return states.view(teams, width, -1), pad(kinds[order], (1, 0), value=-1)
