"""Choosing for a team whose value is not just the sum of its agents'."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from safari_torch.policies.budgets import Budget
from safari_torch.runtime.parts import Part


def plurality(votes: Tensor, legal: Tensor) -> Tensor:
    """Give each agent its legal action with most `votes`: `[..., agents, actions]`, one-hot."""
    return votes.sum(-2, keepdim=True).where(legal, -1).argmax(-1)


def repeat(improve: Callable[[Any, Tensor], Tensor], found: Tensor, first: int, end: int) -> Tensor:
    """`found ← improve(turn, found)`, for each turn from `first` up to `end`."""
    if torch.compiler.is_exporting():  # One loop, and not a copy of its body for each turn
        return torch.while_loop(
            lambda turn, _: turn < end,
            lambda turn, found: (turn + 1, improve(turn, found)),
            (found.new_full((), first), found),
        )[1]
    for turn in range(first, end):
        found = improve(turn, found)
    return found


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
        tolls = self.at(step)
        loads, gaps = tolls.strains(embedding)
        cost = (tolls.hinges * softplus(loads)).sum(1) + (tolls.squares * gaps**2).sum((1, 2))
        return cost, tolls.slopes(embedding)

    def at(self, step: Tensor) -> Tolls:
        size = self.directions.shape[1]
        prices, kinks = (x[step.clamp_max(len(x) - 1)] for x in (self.prices, self.kinks))
        squares, ends = prices[:, size:].reshape(2, -1), (self.usual[:2], self.usual[::2])
        return Tolls(self.directions, kinks, prices[:, :size], squares, *ends)


class Tolls(NamedTuple):
    """One step's crowding."""

    directions: Tensor
    kinks: Tensor  # [1, hinges]
    hinges: Tensor  # [1, hinges], their prices
    squares: Tensor  # [2, actions], the prices of shares below `low` or above `high`
    low: Tensor
    high: Tensor

    def strains(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        shares = embedding[:, :1]
        loads = torch.addmm(self.kinks, embedding.flatten(1), self.directions)
        return loads, shares - shares.clamp(self.low, self.high)

    def slopes(self, embedding: Tensor) -> Tensor:
        loads, gaps = self.strains(embedding)
        slopes = ((self.hinges * loads.sigmoid()) @ self.directions.T).view_as(embedding)
        first = slopes[:, :1].add((self.squares * gaps).sum(1, keepdim=True), alpha=2)
        return torch.cat([first, slopes[:, 1:]], 1)


class Split(NamedTuple):
    """Maximises the agents' mean preference less the team's crowding, by Frank-Wolfe.

    The agents repeatedly take their best action under the tolls that their mix so far implies,
    and the chances are the average of those choices. Without crowding that is the greedy choice.
    Passing a budget has a toll too, which grows as the root of the turn.
    """

    crowding: Crowding
    features: Tensor  # [teams, n, ψ]
    shares: Tensor  # [teams, n], summing to 1
    step: Tensor  # [1]
    uses: Tensor | None = None  # [K, actions], of any budget
    room: Tensor | None = None  # [teams, K], for each agent

    def __call__(self, preference: Tensor) -> tuple[Tensor, Tensor]:
        dtype, preference = preference.dtype, preference.float().unflatten(0, self.shares.shape)
        chances = self._ascend(preference)
        marginal, refund = self.charges(chances)
        if self.room is not None:
            marginal = marginal + self._fines(chances, _stakes(preference), self.crowding.turns)
        # So that they sum to 1 in float64 too
        chances = (chances.double() / chances.double().sum(-1, keepdim=True)).to(dtype)
        return chances.flatten(0, 1), (refund[..., None] - marginal).flatten(0, 1)

    def embed(self, chances: Tensor) -> Tensor:
        """`[teams, n, actions] -> [teams, ψ, actions]`."""
        return self.features.mT @ (self.shares[..., None] * chances)

    def tolls(self) -> Tolls:
        # A loop in an export may not read two views of one tensor.
        return Tolls(*(part.clone() for part in self.crowding.at(self.step)))

    def charges(self, chances: Tensor) -> tuple[Tensor, Tensor]:
        """Each agent's marginal costs, and what those overcharge its team, `[teams, 1]`."""
        embedding = self.embed(chances)
        cost, slopes = self.crowding(embedding, self.step)
        return self.features @ slopes, ((slopes * embedding).sum((1, 2)) - cost)[:, None]

    def _ascend(self, preference: Tensor) -> Tensor:
        actions = torch.arange(preference.shape[-1], device=preference.device)
        tolls, features = self.tolls(), self.features
        weighted = (features * self.shares[..., None]).mT
        chances = (preference.argmax(-1, keepdim=True) == actions).float()
        stakes = None if self.room is None else _stakes(preference)

        def improve(turn: Any, chances: Tensor) -> Tensor:
            slopes = tolls.slopes(weighted @ chances)
            net = torch.baddbmm(preference, features, slopes, alpha=-1)
            if stakes is not None:
                net = net - self._fines(chances, stakes, turn)
            best = net.argmax(-1, True)
            return chances + 2 / (turn + 2) * ((best == actions).float() - chances)

        return repeat(improve, chances, 1, self.crowding.turns)

    def within(self, budget: Budget | None, heads: Tensor) -> Split:
        """For teams of `heads` `[teams]` agents."""
        if budget is None:
            return self
        return self._replace(uses=budget.uses(self.features), room=budget.room_each(heads).float())

    def _fines(self, chances: Tensor, stakes: Tensor, turn: Any) -> Tensor:
        """`[teams, 1, actions]`."""
        assert self.uses is not None and self.room is not None  # noqa: PT018
        used = (self.shares[..., None] * chances).sum(1) @ self.uses.T
        excess = (used - self.room).relu() / used.clamp_min(1e-9) / self.uses.amax(1)
        return (2 * turn**0.5 * stakes * excess @ self.uses)[:, None]


def _stakes(preference: Tensor) -> Tensor:
    """`[teams, 1]`: the mean gap between an agent's best and worst legal action."""
    gaps = preference.amax(-1, True) - preference
    return gaps.where(gaps < torch.inf, 0).amax(-1).mean(1, True)
