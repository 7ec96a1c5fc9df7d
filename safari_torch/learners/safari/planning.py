"""Pessimistic value iteration on the critic's posteriors."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.loop import Backup, backward_induction
from safari_torch.learners.safari.critic import Critic, Doubt
from safari_torch.policies.head import Belief, PessimisticHead
from safari_torch.policies.selectors import Split
from safari_torch.policies.team import weigh
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import stream


class Row(NamedTuple):
    """One step of a plan. Stacked, these are the policy's tables."""

    weights: Tensor  # [actions, D]
    scales: Tensor  # [3], of the reward's doubt and the future's, and the noise
    prices: Tensor  # [loads]
    remaining: Tensor  # The discounted number of steps left


class Planner:
    """Each backup regresses the next value over the moves of all steps, and then adds what its
    own step's moves show beyond that.

    Args:
        open_ended: Plan for twice the horizon, and keep one row for all steps past it.
        splits: Choose under crowding, and not greedily.
        given: `[S + 1, E, W, actions]`, a policy's chances, to value and not to improve.
    """

    def __init__(
        self,
        critic: Critic,
        head: PessimisticHead,
        discount: float,
        open_ended: bool,
        splits: bool,
        reward_range: tuple[float, float] | None = None,
        given: Tensor | None = None,
    ) -> None:
        self.critic, self.experience, self.head, self.discount = (
            critic,
            critic.experience,
            head,
            discount,
        )
        self.open_ended, self.splits, self.reward_range, self.given = (
            open_ended,
            splits,
            reward_range,
            given,
        )
        self.generator = stream(0, "doubt", critic.features.device)
        self.now = critic.doubt(critic.now, self.generator)
        self.later = Doubt(*(0 * part for part in self.now))
        self.rows: list[Row] = []
        self.level, self.carried, self.remaining = 0 * critic.level, 0.0, 0.0
        counts = self.experience.counts
        self.shares = counts / counts.sum(-1, keepdim=True).clamp_min(1)
        # The teams' next values, and what the critic leaves of them, for the crowding model.
        self.futures = torch.zeros_like(critic.reward.unexplained).repeat(2, 1, 1)
        terms = self.experience.of_moves(critic.now.features @ critic.reward.total.float().T)
        terms = torch.cat([terms[self.experience.acted], critic.rewards.flatten()]) + critic.level
        self.range = pad(terms, (0, 1), value=0.0).aminmax()

    def solve(self, monitor: Monitor | None = None) -> Row:
        """The plan, from step 0. An ongoing log's is one row."""
        backward_induction(self, self.head, self._steps(monitor or Monitor()), monitor)
        plan = Row(*(torch.stack(column[::-1]) for column in zip(*self.rows, strict=True)))
        plan.scales[:, 1] /= self.later.noise.clamp_min(1e-30)
        if self.experience.horizon is not None:
            return Row(*(column[: self.experience.horizon + 1] for column in plan))
        # Averaging the later backups settles the cycles that a periodic task sets off.
        return Row(*(column[: (len(column) + 1) // 2].mean(0, True) for column in plan))

    def backup(self, step: int, next_values: Tensor | None) -> Backup:
        critic, experience, discount = self.critic, self.experience, self.discount
        at = step if step < (experience.horizon or 0) else None
        refunded, self.carried = discount * self.carried, 1 + discount * critic.carry * self.carried
        reward = critic.reward.total + (self.carried - 1) * critic.lasts + refunded * critic.refund
        weights = critic.at_step(reward, at)
        if at is not None:
            weights = weights + critic.by_step[at].weights
        costs, level = self.carried * critic.costs + refunded * critic.cost_refunds, critic.level
        # Only the reward prices the squares. In a next value they mostly stand in for misfit.
        squares = critic.loads.kinds < 0
        if next_values is not None and critic.later is not None:
            future, future_costs = self._future(next_values, at)
            weights, costs = weights + discount * future, costs + discount * future_costs * ~squares
            level = level + discount * self.level
        self.remaining = 1 + discount * self.remaining

        now = 1 + max(0.0, self.carried - 1) * critic.hidden
        noise = torch.hypot(now * self.now.noise, discount * self.later.noise)
        doubt, chance = now * self.now.prices, now * self.now.curvature
        # The squares are always there, so they must beat chance before they have a price.
        prices = (-costs).clamp_min(0) * (
            ~squares | (-costs[squares].sum() > CONSTANTS.caution * chance)
        )
        weights[:, 0] += self.splits * prices @ critic.loads.means
        prices = torch.cat([prices, self.head.beta * doubt[squares]])
        # The loop's values are relative to their level, which float32 would not hold exactly.
        shift = (weights @ critic.mean_move[: critic.size]).mean()
        weights[:, 0] -= shift
        self.level = level + shift
        scales = torch.stack([noise.new_tensor(now), noise.new_tensor(discount), noise])
        row = Row(weights, scales, prices, self.level.new_tensor(self.remaining))
        belief = self.believe(row, step, slice(None), self.given)
        if self.reward_range is not None and experience.horizon is not None:
            teams = torch.arange(self.shares.shape[:2].numel(), device=level.device)
            low, high = (
                (self.remaining * end - self.level).expand(len(teams)) for end in self.reward_range
            )
            teams = teams.repeat_interleave(self.shares.shape[2])
            belief = belief._replace(bounds=(low, high), shares=self.shares, teams=teams)
        # Over the long run only differences matter, unless an agent can end and be worth 0.
        if experience.horizon is not None or experience.agents_end:
            weights = weights + pad(self.level[None], (0, critic.size - 1))
        scales = scales * pad(self.later.noise[None], (1, 1), value=1.0)
        self.rows.append(row._replace(weights=weights, scales=scales))
        dimension = (
            critic.later if len(self.rows) > 1 and critic.later else critic.now
        ).between.effective_dimension()
        return Backup(belief, noise, dimension, experience.unit)

    def believe(self, row: Row, step: int, frames: slice, given: Tensor | None = None) -> Belief:
        """One step's posterior, at the states of some `frames`."""
        critic, (now, later, noise) = self.critic, row.scales
        features, log_prior = critic.features[frames], critic.log_prior[frames]
        variances = now**2 * self.now.variances[frames] + later**2 * self.later.variances[frames]
        width, prior = weigh(variances, log_prior, noise)
        parts = features @ row.weights.float().T, width, self.experience.legal[frames], prior
        given = None if given is None else given.flatten(0, 1)
        mean, width, legal, prior = (part.flatten(0, 2) for part in parts)
        belief = Belief(mean, width, legal, prior)
        if not self.splits and given is None:
            return belief
        turns = CONSTANTS.split_work // (log_prior.numel() * (self.experience.horizon or 32))
        turns = min(CONSTANTS.turns, max(CONSTANTS.turns // 6, turns))
        crowding = critic.loads.priced(row.prices[None] * self.splits).but(turns=turns)
        shown, shares = critic.loads.shown[frames].flatten(0, 1), self.shares[frames].flatten(0, 1)
        at = crowding.columns.new_tensor([step])
        return belief._replace(selector=Split(crowding, shown, shares, at, given))

    def own_steps(self, plan: Row) -> Iterator[tuple[int, slice, Row]]:
        """Each step, the frames at which the log took it, and its row of `plan`."""
        horizon = self.experience.horizon
        for step in range(horizon or 1):
            frames = slice(step, step + 1 if horizon else len(self.experience.acted))
            yield step, frames, Row(*(column[step] for column in plan))

    def _future(self, values: Tensor, step: int | None) -> tuple[Tensor, Tensor]:
        """The weights of the next value, and those of its loads."""
        critic, experience, later = self.critic, self.experience, self.critic.later
        assert later is not None
        span = self.remaining * max(1.0, self.carried)
        values = values.clamp(*(span * end - self.level for end in self.range))
        targets = experience.next_values(values.view_as(self.shares), -self.level.float())
        # The variances change slowly, so they are set again at backups 1, 3, 9 and so on.
        done = len(self.rows)
        passes = CONSTANTS.evidence_passes // (1 if done == 1 else 4) * (3**12 % done == 0)
        fit = later.fit(targets, passes)
        if passes:
            self.later = critic.doubt(later, self.generator)
        weights, left, at = critic.at_step(fit.total, step), fit.unexplained, slice(None)
        if step is not None:
            more, left, _ = critic.fit_step(later, targets, fit, step)
            weights, at = weights + more, slice(step, step + 1)
        totals = (targets[at] * later.used[at]).sum(-1) / experience.head_count
        self.futures[:, at] = torch.stack([totals, left])
        return weights, fit.extras[: len(critic.loads.kinds)]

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
                    and advantages.dist(earlier) <= CONSTANTS.settled * earlier.norm()
                ):
                    return
                earlier = advantages
