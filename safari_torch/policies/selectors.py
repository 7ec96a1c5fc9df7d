"""Choosing for a team whose value is not just the sum of its agents'."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from safari_torch.runtime.parts import Part


def plurality(votes: Tensor, legal: Tensor) -> Tensor:
    """Give each agent its legal action with most `votes`: `[..., agents, actions]`, one-hot."""
    return votes.sum(-2, keepdim=True).where(legal, -1).argmax(-1)


class Crowding(Part, tag="crowding"):
    """What agents cost each other, as a convex function of the team's state-and-action embedding.

    With `m = mean_i ψ(s_i) ⊗ π_i`, the cost is `Σ_k p_k · softplus(u_k·m + kink_k)`, plus
    `Σ_a p_a · (share_a - usual_a)²`, plus `Σ_a p_a · (share_a beyond its logged range)²`.
    The prices p are at least 0, and change with the step.
    """

    columns: Tensor  # The features ψ, of which the first is 1
    directions: Tensor  # [columns · actions, hinges]
    kinks: Tensor  # [steps, hinges]
    usual: Tensor  # [3, actions], the log's mean, lowest and highest shares
    prices: Tensor  # [steps, hinges + 2 · actions]
    turns: int

    def forward(self, embedding: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """`[teams, ψ, actions]` at a `step` `[1]` gives the cost `[teams]` and its gradient."""
        size = self.directions.shape[1]
        prices, kinks = (
            table[step.clamp_max(len(table) - 1)] for table in (self.prices, self.kinks)
        )
        loads, shares = embedding.flatten(1) @ self.directions + kinks, embedding[:, 0]
        gaps = torch.cat([shares - self.usual[0], shares - shares.clamp(*self.usual[1:])], 1)
        cost = (prices * torch.cat([softplus(loads), gaps.square()], 1)).sum(1)
        slopes = ((prices[:, :size] * loads.sigmoid()) @ self.directions.T).view_as(embedding)
        first = slopes[:, :1] + (2 * prices[:, size:] * gaps).unflatten(1, (2, -1)).sum(
            1, keepdim=True
        )
        return cost, torch.cat([first, slopes[:, 1:]], 1)


class Split(NamedTuple):
    """Maximises the agents' mean preference less the team's crowding, by Frank-Wolfe.

    The agents repeatedly take their best action under the tolls that their mix so far implies,
    and the chances are the average of those choices. Without crowding that is the greedy choice.
    """

    crowding: Crowding
    features: Tensor  # [teams, n, ψ]
    shares: Tensor  # [teams, n], summing to 1
    step: Tensor  # [1]
    given: Tensor | None = None  # [teams, n, actions]: chances to value, and not to improve

    def __call__(self, preference: Tensor) -> tuple[Tensor, Tensor]:
        dtype, preference = preference.dtype, preference.float().unflatten(0, self.shares.shape)
        weighted = (self.features * self.shares[..., None]).mT
        actions = torch.arange(preference.shape[-1], device=preference.device)
        chances = self.given
        if chances is None:
            chances = (preference.argmax(-1, keepdim=True) == actions).float()
            for turn in range(1, self.crowding.turns):
                slopes = self.crowding(weighted @ chances, self.step)[1]
                best = torch.baddbmm(preference, self.features, slopes, alpha=-1).argmax(-1, True)
                chances = chances + 2 / (turn + 2) * ((best == actions).float() - chances)
        embedding = weighted @ chances
        cost, slopes = self.crowding(embedding, self.step)
        # Each agent pays its marginal cost, and all share what that overcharges the team.
        refund = (slopes * embedding).sum((1, 2)) - cost
        if self.given is None:  # So that they sum to 1 in float64 too
            chances = (chances.double() / chances.double().sum(-1, keepdim=True)).to(dtype)
        return chances.flatten(0, 1), (refund[:, None, None] - self.features @ slopes).flatten(0, 1)
