"""A trial's result so far, which stays valid however often it is read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safari_torch.data.fingerprints import seen_steps
from safari_torch.data.table.clock import instants
from safari_torch.data.trajectories import Trajectories
from safari_torch.evaluation.consulted import consult
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import LogError
from safari_torch.trials.groups import CONTROL, OUTSIDE, POLICY, Groups
from safari_torch.trials.ledger import Ledger, names_of
from safari_torch.trials.noise import returns
from safari_torch.trials.outcomes import Outcomes, by_blocks, over_time
from safari_torch.trials.plan import Plan, boundary, variance

NEAR = 0.1  # Of an amount's deviation


@dataclass(frozen=True)
class Result:
    """As an `Estimate`. The intervals of all readings hold together 9 times in 10.

    Attributes:
        done: The steps so far, or the units where the plan has no steps.
        followed: By group, the share of its decisions that are the policy's.
    """

    verdict: str
    done: int
    is_over: bool
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    gain_percent: float | None = None
    followed: dict[str, float] | None = None


@dataclass(frozen=True)
class Trial:
    """`start` is the number or the time stamp of an ongoing trial's first step, if it is known."""

    plan: Plan
    groups: Groups
    noise: dict[str, Any]
    start: float | None = None

    def read(self, log: Trajectories, policy: Policy | None = None) -> Result:
        """With the `policy`, rows that it was fitted on are left out, and its use is checked."""
        plan, figures = self.plan, self.noise["units"][self.plan.unit]
        old = np.zeros(log.active.shape, bool)
        if policy is not None:
            old = seen_steps(log, policy.fitted_on).cpu().numpy()
        measure = self._whole if plan.steps is None else self._timed
        outcomes, groups, done, moves = measure(log, old, policy)
        end = plan.steps or plan.size
        followed = _followed(policy, log, moves) if policy else None
        found = outcomes.contrast(groups == POLICY) if outcomes and len(groups) else None
        if outcomes is None or found is None:
            return Result("unknown", done, done >= end, followed=followed)
        share = done / end
        if plan.steps is not None and plan.unit != "periods":
            share = variance(figures, end - plan.settle) / variance(figures, done - plan.settle)
        margin = found.error * boundary(min(1, share), found.freedom)
        gain, level = found.difference, abs(outcomes.values[groups == CONTROL].mean())
        verdict = "better" if gain > margin else "worse" if gain < -margin else "unknown"
        percent = float(100 * gain / level) if level > found.error else None
        return Result(
            verdict, done, done >= end, gain, gain - margin, gain + margin, percent, followed
        )

    def _timed(
        self, log: Trajectories, old: np.ndarray, _: Policy | None
    ) -> tuple[Outcomes | None, np.ndarray, int, np.ndarray]:
        """The outcomes, their groups, the steps done, and each move's group `[E, T, n]`."""
        plan, ledger, starts = self.plan, Ledger.of(log, self.plan.unit), self._starts(log, old)
        done = int(min(plan.steps or 0, log.longest_episode - starts.min()))
        steps = starts[ledger.places[:, 0], None] + np.arange(done)
        paid, there = (
            np.take_along_axis(np.pad(x, ((0, 0), (0, done))), steps, 1) for x in ledger[:2]
        )
        ledger, since = Ledger(paid, there, ledger.places), np.arange(log.n_steps) - starts[:, None]
        during = ((since >= 0) & (since < done))[..., None]
        if plan.unit == "periods":
            block, by_step = (plan.steps or 0) // plan.size, self.groups.of(map(str, range(done)))
            outcomes = by_blocks(ledger, plan.settle, block)
            moves = np.where(during, by_step[since.clip(0, done - 1)][..., None], OUTSIDE)
            return outcomes, by_step[outcomes.units * block], done, moves
        keys = ledger.keys(names_of(log))
        groups = self._groups(keys)
        moves = np.where(during, _by_seat(log, ledger, groups), OUTSIDE)
        known, inside = self.noise["units"][plan.unit]["levels"], groups != OUTSIDE
        if done <= plan.settle or not there[inside].any():
            return None, groups, done, moves
        levels, ledger = np.array([known.get(key, 0.0) for key in keys])[inside], ledger.at(inside)
        outcomes = over_time(ledger, plan.settle, levels)
        groups = groups[inside][outcomes.units]
        # Those who have left or not yet joined earn 0, and the figure is for those who are there.
        heads = ledger.there[outcomes.units[groups == CONTROL], plan.settle :]
        scale = 1 / heads.mean() if heads.any() else 1
        return outcomes._replace(values=scale * outcomes.values), groups, done, moves

    def _starts(self, log: Trajectories, old: np.ndarray) -> np.ndarray:
        """`[E]`: the trial's first step in each episode."""
        names, is_new = names_of(log), old[:, ::-1].cumsum(1)[:, ::-1] == 0
        if self.start is not None and names.stamps:
            times = np.append(instants(names.stamps, log.labels.options["date_format"]), -np.inf)
            is_new = times[names.frames[:, : log.n_steps]] >= self.start
        is_new &= log.active.cpu().numpy()
        if not is_new.any():
            raise LogError("the log has no step from after the trial's start")
        return np.where(is_new.any(1), is_new.argmax(1), log.n_steps)

    def _whole(
        self, log: Trajectories, old: np.ndarray, policy: Policy | None
    ) -> tuple[Outcomes | None, np.ndarray, int, np.ndarray]:
        """As `_timed`, of the first units of the log that the plan asks for."""
        names, weights = names_of(log), self.noise["units"][self.plan.unit]["weights"]
        if not names.agents:
            raise LogError("the log has no agent column, so its rows cannot be put in their groups")
        ledger, _, outcomes = returns(
            log, self.plan.unit, policy.deadline if policy else None, weights
        )
        keys, episodes = ledger.keys(names), ledger.places[:, 0]
        groups = np.where(old.any(1)[episodes], OUTSIDE, self._groups(keys))
        order = names.order[episodes].argsort(kind="stable")
        order = order[groups[order] != OUTSIDE]
        # An agent's later decisions share its group and its luck, so only its first counts.
        order = order[np.sort(np.unique(np.array(keys)[order], return_index=True)[1])]
        if not len(order):
            raise LogError(
                "the log has no row of the trial's units, beyond what the policy was fitted on"
            )
        # The last episode counts whole.
        order = order[
            names.order[episodes[order]] <= names.order[episodes[order[: self.plan.size][-1]]]
        ]
        return outcomes.at(order), groups[order], len(order), _by_seat(log, ledger, groups)

    def _groups(self, keys: list[str]) -> np.ndarray:
        if self.groups.members.keys().isdisjoint(keys):
            raise LogError(
                "none of the log's ids is among those that the trial's groups were drawn for"
            )
        return self.groups.of(keys)


def _by_seat(log: Trajectories, ledger: Ledger, groups: np.ndarray) -> np.ndarray:
    """`[E, 1, n]`, or `[E, 1, 1]` for whole teams."""
    episodes, seats = ledger.places.T
    found = np.full((len(log), 1, log.n_agents if seats.min() >= 0 else 1), OUTSIDE)
    found[episodes, 0, seats] = groups
    return found


def _followed(policy: Policy, log: Trajectories, groups: np.ndarray) -> dict[str, float] | None:
    """A split counts by its chance of the action, and an amount if it is near the policy's."""
    groups, (policy, log) = np.broadcast_to(groups, log.acted.shape), policy.on(log)
    sample = consult(policy, log)
    if log.has_amounts:
        misses = (sample.actions - sample.chosen).abs()
        agrees = (misses <= NEAR * sample.actions.std(0, correction=0)).all(1).double()
    else:
        agrees = sample.chosen.gather(1, sample.actions[:, None])[:, 0]
    own = {
        x: agrees[torch.from_numpy(groups[*sample.places.T.numpy()] == x)]
        for x in (POLICY, CONTROL)
    }
    return {x: float(y.mean()) for x, y in own.items()} if all(map(len, own.values())) else None
