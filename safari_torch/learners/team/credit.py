"""Splitting the team's reward into one term for each agent.

The model is `r[h] - c·r[h-1] = mean_i gain(ω_i, a_i) - mean_i refund(ω_i, a_i at h-1)`. A gain
persists into later rewards, decaying by c a step. The refund takes back the part that does not,
such as the cost of an action. With c = 0 there is no refund, and the gain is the plain reward.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.learners.team.batches import TeamBatch, TeamBatches
from safari_torch.learners.team.experience import Experience, Kept
from safari_torch.learners.team.survey import Findings
from safari_torch.memory import blocks, by_blocks

REFUND_SCALE = 0.2


@dataclass(frozen=True)
class Credit:
    gains: Tensor  # [moves]
    refunds: Tensor  # [moves]
    unexplained: Tensor  # [teams], what the terms leave of the team's reward; 0 where unknown
    persistence: float
    noise: float  # The held-out error of one agent's gain, as if agents erred independently.


class CreditModel:
    """Gives a network's raw outputs their meaning as gains, and scores them against the log.

    Where agents' own rewards are logged and suffice, they are the gains, and the network only
    predicts them.
    """

    def __init__(self, batches: TeamBatches, findings: Findings) -> None:
        self.batches, self.findings, self.experience = batches, findings, batches.experience
        teams, moves = self.experience.teams, self.experience.moves
        carried = findings.persistence * batches.follows
        self.targets = teams.reward - carried * teams.reward[teams.previous]
        # A first step has no previous reward to subtract, so it is far noisier.
        self.weights = teams.active * (1 - findings.persistence + carried).square()
        self.level, self.spread = batches.level_and_spread(self.targets, self.weights)
        self.unit = self.spread * batches.gain(findings.surroundings)
        if findings.use_own_rewards:
            self.unit = max(1e-4, float((moves.reward - self.level).square().mean().sqrt()))
        self.rows = torch.arange(len(moves), device=teams.step.device)
        self.earlier = self._earlier_designs()

    def gains(self, outputs: Tensor) -> Tensor:
        return self.level + self.unit * outputs

    def loss(self, outputs: Tensor, refund_weights: Tensor, batch: TeamBatch) -> Tensor:
        """The mean squared error of `outputs` `[moves]`, against the targets' variance."""
        gains = self.gains(outputs)
        if self.findings.use_own_rewards:
            return batch.mean(((gains - batch.moves.reward) / self.unit).square())
        predicted = batch.sums(gains[:, None])[:, 0] - self.earlier[batch.teams] @ refund_weights
        errors = (predicted - self.targets[batch.teams]) / self.spread
        return (self.weights[batch.teams] * errors.square()).mean()

    def credit(
        self, outputs: Tensor, refund_weights: Tensor, subset: Experience, kept: Kept
    ) -> Credit:
        """The credit that `outputs`, one for each move of `subset`, assign."""
        refunds, teams = torch.zeros_like(outputs), subset.teams
        if self.findings.use_own_rewards:
            return Credit(subset.moves.reward, refunds, torch.zeros_like(teams.reward), 0.0, 0.0)
        gains = self.gains(outputs)
        if self.findings.persistence:
            (refunds,) = by_blocks(lambda rows: [self._design(rows) @ refund_weights], kept.moves)
        targets = self.targets[kept.teams] + self.earlier[kept.teams] @ refund_weights
        left, weights = targets - subset.team_sums(gains), self.weights[kept.teams] * teams.active
        checked = teams.active & (teams.held_out | ~teams.held_out.any())
        noise = float((weights * left.square())[checked].mean() * subset.head_count) ** 0.5
        return Credit(gains, refunds, left * weights, self.findings.persistence, noise)

    def _design(self, rows: Tensor) -> Tensor:
        """The refund is linear in the own state, for each action.

        A freer one would pose as a potential, which splits the team's reward far less usefully.
        """
        moves = self.experience.moves
        actions = REFUND_SCALE * self.unit * self.batches.actions(moves.action[rows])
        own = pad(self.findings.surroundings.own[moves.source[rows]], (0, 1), value=1.0)
        return (actions[:, :, None] * own[:, None]).flatten(1)

    def _earlier_designs(self) -> Tensor:
        """`[teams, terms]`: the refund's design, summed over the team one step earlier."""
        moves, teams = self.experience.moves, self.experience.teams
        if not self.findings.persistence:
            return self.targets.new_zeros(len(teams), 0)
        totals = self.targets.new_zeros(len(teams), self._design(self.rows[:0]).shape[1])
        for rows in blocks(self.rows):
            totals.index_add_(0, moves.team[rows], self._design(rows) * moves.count[rows, None])
        return totals[teams.previous] * self.batches.follows[:, None] / self.experience.head_count
