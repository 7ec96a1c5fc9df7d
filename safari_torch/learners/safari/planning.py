"""Pessimistic value iteration on the critic's posteriors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.loop import Backup, backward_induction
from safari_torch.learners.safari.critic import Doubt
from safari_torch.learners.safari.regression import Regression
from safari_torch.learners.safari.reward import Reward
from safari_torch.policies.budgets import Budget
from safari_torch.policies.head import Belief, PessimisticHead
from safari_torch.policies.selectors import Split
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import stream


class Row(NamedTuple):
    """One step of a plan. Stacked, these are the policy's tables."""

    weights: Tensor  # [actions, D]
    scales: Tensor  # [3], of the reward's doubt and the future's, and the noise
    prices: Tensor  # [loads]
    remaining: Tensor  # The discounted number of steps left


class Planner(ABC):
    """Each backup regresses the next value over the moves of all steps, and then adds what its
    own step's moves show beyond that.

    Args:
        open_ended: Plan for twice the horizon, and keep one row for all steps past it.
        splits: Choose under crowding, and not greedily.
        budget: A split keeps to it by itself. Greedy choices pay the `capacity_prices`.
    """

    def __init__(
        self,
        reward: Reward,
        head: PessimisticHead,
        discount: float,
        open_ended: bool,
        splits: bool,
        reward_range: tuple[float, float] | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.reward, self.critic, self.experience = reward, reward.critic, reward.critic.experience
        self.head, self.discount, self.open_ended = head, discount, open_ended
        self.splits, self.reward_range = splits, reward_range
        critic, counts = self.critic, self.experience.counts
        self.budget, shape = (
            budget,
            (self.experience.horizon or 1, len(budget.rows) if budget else 0),
        )
        self.capacity_prices = counts.new_zeros(shape)
        self.generator = stream(0, "doubt", counts.device)
        self.now = critic.doubt(critic.now, self.generator)
        self.later = Doubt(*(0 * part for part in self.now))
        self.rows: list[Row] = []
        self.level, self.carried, self.remaining = 0 * reward.level, 0.0, 0.0
        self.shares = counts / counts.sum(-1, keepdim=True).clamp_min(1)
        terms = self.experience.of_moves(critic.now.features @ reward.fit.total.float().T)
        terms = torch.cat([terms[self.experience.acted], reward.targets.flatten()]) + reward.level
        # Only the team's mean is a value, so the bound on one agent's term is wider than the log.
        low, high = pad(terms, (0, 1), value=0.0).aminmax()
        self.range = 2 * low - high, 2 * high - low

    def at_prices(self, prices: Tensor) -> Self:
        """A fresh planner, whose choices pay `prices` `[steps, K]` for capacity."""
        settings = self.head, self.discount, self.open_ended, self.splits, self.reward_range
        fresh = type(self)(self.reward, *settings, self.budget)
        fresh.capacity_prices = prices
        return fresh

    def solve(self, monitor: Monitor | None = None) -> Row:
        """The plan, from step 0. An ongoing log's is one row."""
        # The best of A noisy values is lucky by up to √(2 ln A) deviations, which backups add up.
        luck = max(1.0, 2 * math.log(self.experience.n_rivals)) ** 0.5
        self.wary = self.head.but(beta=luck * self.head.beta)
        backward_induction(self, self.wary, self._steps(monitor or Monitor()), monitor)
        plan = Row(*(torch.stack(column[::-1]) for column in zip(*self.rows, strict=True)))
        plan.scales[:, 1] /= self.later.noise.clamp_min(1e-30)
        if self.experience.horizon is not None:
            return Row(*(column[: self.experience.horizon + 1] for column in plan))
        # Averaging the later backups settles the cycles that a periodic task sets off.
        return Row(*(column[: (len(column) + 1) // 2].mean(0, True) for column in plan))

    def backup(self, step: int, next_values: Tensor | None) -> Backup:
        critic, reward, discount = self.critic, self.reward, self.discount
        horizon = self.experience.horizon
        at = step if step < (horizon or 0) else None
        refunded, self.carried = discount * self.carried, 1 + discount * reward.carry * self.carried
        weights = reward.fit.total + (self.carried - 1) * reward.lasts + refunded * reward.refund
        weights, level = critic.at_step(weights, at), reward.level
        if at is not None:
            weights = weights + reward.by_step[at].total
        if next_values is not None and critic.later is not None:
            weights = weights + discount * self._future(critic.later, next_values, at)
            level = level + discount * self.level
        self.remaining = 1 + discount * self.remaining

        now = 1 + max(0.0, self.carried - 1) * reward.hidden
        noise = torch.hypot(now * self.now.noise, discount * self.later.noise)
        prices = self._prices(self.carried * reward.costs + refunded * reward.cost_refunds, now)
        weights[:, 0] += self.splits * prices[: len(reward.costs)] @ critic.loads.means
        # The loop's values are relative to their level, which float32 would not hold exactly.
        shift = (weights @ critic.mean_move[: critic.size]).mean()
        weights[:, 0] -= shift
        self.level = level + shift
        scales = torch.stack([noise.new_tensor(now), noise.new_tensor(discount), noise])
        row = Row(weights, scales, prices, self.level.new_tensor(self.remaining))
        belief = self._bounded(self.believe(row, step, slice(None)))
        # Over the long run only differences matter, unless an agent can end and be worth 0.
        if horizon is not None or self.experience.agents_end:
            weights = weights + pad(self.level[None], (0, critic.size - 1))
        scales = scales * pad(self.later.noise[None], (1, 1), value=1.0)
        self.rows.append(row._replace(weights=weights, scales=scales))
        latest = critic.later if len(self.rows) > 1 and critic.later else critic.now
        return Backup(belief, noise, latest.between.effective_dimension(), self.experience.unit)

    @abstractmethod
    def believe(self, row: Row, step: int, frames: slice) -> Belief:
        """One step's posterior, at the states of some `frames`."""

    @abstractmethod
    def greedy(self, row: Row, step: int, frames: slice) -> tuple[Tensor, Tensor]:
        """Without crowding: each state's shares `[N, actions]`, and its gain over the log `[N]`."""

    def split(self, row: Row, step: int, frames: slice) -> Split:
        crowding = self.critic.loads.priced(row.prices[None])
        shown, shares = (x[frames].flatten(0, 1) for x in (self.critic.loads.shown, self.shares))
        split = Split(crowding, shown, shares, crowding.columns.new_tensor([step]))
        return split.within(self.budget, self.experience.counts[frames].sum(-1).flatten())

    def own_steps(self, plan: Row) -> Iterator[tuple[int, slice, Row]]:
        """Each step, the frames at which the log took it, and its row of `plan`."""
        horizon = self.experience.horizon
        for step in range(horizon or 1):
            frames = slice(step, step + 1 if horizon else len(self.experience.acted))
            yield step, frames, Row(*(column[step] for column in plan))

    def herds(self, plan: Row) -> bool:
        """Whether the greedy choices' crowding may cost a good part of what those choices gain."""
        cost, gain = plan.prices.new_zeros(()), plan.prices.new_zeros(())
        for step, frames, row in self.own_steps(plan):
            (chosen, gains), split = self.greedy(row, step, frames), self.split(row, 0, frames)
            gain += gains @ split.shares.flatten()
            costs, _ = split.crowding(
                split.embed(chosen.unflatten(0, split.shares.shape)), split.step
            )
            cost += (costs * split.shares.sum(1)).sum()
        return bool(cost > CONSTANTS.clearly * gain > 0)

    def _prices(self, costs: Tensor, scale: float) -> Tensor:
        """Those of the loads, and then of shares beyond the log's, which pay for their doubt."""
        squares = self.critic.loads.kinds < 0
        errors = scale * self.now.prices[:, squares] / CONSTANTS.draws**0.5
        # The squares are always there, so they must beat chance before they have a price.
        is_real = ~squares | (-costs[squares].sum() > CONSTANTS.caution * errors.sum(1).norm())
        return torch.cat([(-costs).clamp_min(0) * is_real, self.head.beta * errors.norm(dim=0)])

    def _bounded(self, belief: Belief) -> Belief:
        if self.reward_range is None or self.experience.horizon is None:
            return belief
        teams = torch.arange(self.shares.shape[:2].numel(), device=self.shares.device)
        low, high = (self.remaining * end - self.level + 0 * teams for end in self.reward_range)
        teams = teams.repeat_interleave(self.shares.shape[2])
        return belief._replace(bounds=(low, high), shares=self.shares, teams=teams)

    def _future(self, later: Regression, values: Tensor, step: int | None) -> Tensor:
        """The weights of the next value."""
        critic, experience = self.critic, self.experience
        if critic.described.traits is not None:
            values = critic.described.traits.without(values)
        if critic.described.by_type is not None:
            values = critic.described.by_type.without_levels(values)
        span = self.remaining * max(1.0, self.carried)
        values = values.clamp(*(span * end - self.level for end in self.range))
        targets = experience.next_values(values.view_as(self.shares), -self.level.float())
        if critic.described.pulls is not None:
            targets = critic.described.pulls.moved(targets)
        # The variances change slowly, so they are set again at backups 1, 4, 16 and 64.
        done = len(self.rows)
        passes = CONSTANTS.evidence_passes // (1 if done == 1 else 4) * (done in (1, 4, 16, 64))
        fit = later.fit(targets, passes)
        if experience.propensities is not None:
            targets = critic.deconfounded(later, targets, fit)
            fit = later.fit(targets, passes)
        if passes:
            self.later = critic.doubt(later, self.generator)
        weights = critic.at_step(fit.total, step)
        if step is not None:
            weights = weights + critic.fit_step(later, targets, fit, step).total
        return weights

    def _steps(self, monitor: Monitor) -> Iterator[int]:
        """An ongoing log's go on until doubling their number no longer changes the advantages."""
        horizon, earlier = self.experience.horizon, None
        steps = range(horizon * (1 + self.open_ended) if horizon else CONSTANTS.backups)[::-1]
        for done, step in zip(count(1), monitor.track(steps, "value iteration")):
            yield step
            if horizon is None and done >= CONSTANTS.backups // 16 and done.bit_count() == 1:
                weights = torch.stack([row.weights for row in self.rows[done // 2 :]]).mean(0)
                advantages = self.critic.features @ (weights - weights.mean(0)).float().T
                advantages *= self.shares[..., None]
                if (
                    earlier is not None
                    and advantages.dist(earlier) <= CONSTANTS.material * earlier.norm()
                ):
                    return
                earlier = advantages
