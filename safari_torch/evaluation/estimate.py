"""A policy's return from a log alone, with a 90% interval and a verdict."""

import math
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import torch

from safari_torch.data.excerpt import bytes_per_slot, excerpt
from safari_torch.data.fingerprints import seen_steps
from safari_torch.data.trajectories import Trajectories
from safari_torch.evaluation.folds import FEWEST_AGENTS, FEWEST_EPISODES, halves
from safari_torch.evaluation.judge import Judge, Opinion
from safari_torch.learners.safari.learner import Safari
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import LogError, SafariError, TooLargeError, require
from safari_torch.runtime.monitor import Monitor

Z_90 = 1.645
HALF_EFFORT = 0.4
FEWEST_MOVES, MOST_UNSEEN = 400, 0.1
NOISE_BLOCKS = 10
MOST_COPIED = 4e8  # Bytes of a log that its halves hold
# Value iteration adds up one agent's changes at a time. The interval allows these shares of the
# gain, below and above, for what that misses: for lone agents, for coupled ones, and where a
# hidden state links them.
ALLOWANCES = ((0.1, 0.1), (0.15, 0.1), (0.4, 0.0))
ASSUMPTION = "This assumes that the log holds all that its decisions relied on."


@dataclass(frozen=True)
class Estimate:
    """In the log's reward units, and per step for an ongoing log.

    `low` and `high` bound `value` with 90% confidence, and `gain_low` and `gain_high` bound its
    `gain` over the logging policy. They are `None` where the log cannot support an interval.
    `verdict` is `better`, `worse` or `unknown`.
    """

    value: float | None
    low: float | None
    high: float | None
    verdict: str
    reason: str
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None

    def metrics(self) -> dict[str, Any]:
        """The figures as `metrics.json` holds them."""
        return asdict(self)


def cross_fit(
    learner: Any, log: Trajectories, policy: Policy, monitor: Monitor | None = None
) -> Estimate:
    """Estimate the return of `policy`, which `learner` fitted on all of `log`.

    The learner is run on each half of the log, and judged by the other half. The whole log may
    teach more than a half, so `policy`'s own figure may widen the interval, and nothing else.
    """
    monitor, slots = monitor or Monitor(), MOST_COPIED / bytes_per_slot(log)
    parts = halves(excerpt(log, slots, policy.horizon, learner.seed), learner.seed)
    if parts is None or int(log.heads.sum()) < FEWEST_MOVES:
        return _no_interval(
            f"the log is too small to split. It needs {FEWEST_MOVES} moves, and "
            f"{FEWEST_EPISODES} episodes, or long ones, or {FEWEST_AGENTS} agents with own rewards."
        )
    if policy.deadline and any(part.longest_episode < policy.deadline for part in parts):
        return _no_interval("only one episode reaches the last step; set a shorter algo.horizon.")
    effort = HALF_EFFORT * min(1.0, getattr(learner, "effort", 1.0))
    modeller = Safari(
        horizon=policy.deadline, effort=effort, seed=learner.seed, device=learner.device
    )
    learner = replace(learner, effort=effort) if hasattr(learner, "effort") else learner
    same = replace(learner, horizon=policy.deadline) == modeller
    judges, policies = [], []
    for part in monitor.track(parts, "cross-fitting"):
        try:
            solution = modeller.solve(part, Monitor())
        except TooLargeError:
            return _no_interval("too little memory is left to model half of the log.")
        judges.append(Judge(solution))
        if why := _obstacle(judges[-1]):
            return _no_interval(why)
        try:
            policies.append(solution.policy if same else learner.fit(part, Monitor()))
        except SafariError as error:
            return _no_interval(f"the learner cannot fit half of the log: {error}.")
    opinions = [judge(other) for judge, other in zip(judges, policies[::-1], strict=True)]
    return _conclude(opinions, log, policy.horizon, judges[0](policy).gain - opinions[0].gain)


def estimate(policy: Policy, log: Trajectories, seed: int = 0) -> Estimate:
    """Estimate the return of `policy` from another log, leaving out what it was fitted on."""
    require(
        (log.n_features, log.n_actions) == (policy.n_features, policy.n_actions),
        f"the log has {log.n_features} features and {log.n_actions} actions, but the policy has "
        f"{policy.n_features} and {policy.n_actions}",
    )
    require(
        log.ongoing == (policy.horizon is None),
        f"the policy is {'episodic' if policy.horizon else 'ongoing'}, and the log must be too",
    )
    seen = seen_steps(log, policy.fitted_on)
    if seen.any():
        if torch.equal(seen, log.active):
            raise FittedLogError("the policy was fitted on all of this log, so it cannot judge it")
        log = log.only(~seen[..., None])
    if int(log.heads.sum()) < FEWEST_MOVES:
        return _no_interval(f"the log has under {FEWEST_MOVES} moves that the policy has not seen.")
    if policy.deadline and int(log.active[:, : policy.deadline].any(0).sum()) < policy.deadline:
        return _no_interval(f"the log does not show all of the policy's {policy.horizon} steps.")
    modeller = Safari(horizon=policy.deadline, effort=HALF_EFFORT, seed=seed, device=policy.device)
    judge = Judge(modeller.solve(log))
    if why := _obstacle(judge):
        return _no_interval(why)
    found = _conclude([judge(policy)], log, policy.deadline, 0.0)
    note = f" It leaves out {int(seen.sum())} steps that the policy was fitted on."
    return replace(found, reason=found.reason + note * bool(seen.any()))


class FittedLogError(LogError):
    """A log that holds nothing but what the policy was fitted on."""


def _obstacle(judge: Judge) -> str | None:
    """Why the log behind `judge` can judge no policy, if so."""
    if not judge.hidden:
        return None
    hidden = "something lasting that the log does not hold drives the reward, and"
    if judge.log.ongoing:
        return f"{hidden} over the long run the errors that this causes add up without limit."
    if judge.narrow:
        return f"{hidden} the log seldom strays from its habits to show what other actions do."
    return None


def _conclude(
    opinions: list[Opinion], log: Trajectories, horizon: int | None, lead: float
) -> Estimate:
    unseen = max(opinion.unseen for opinion in opinions)
    if unseen > MOST_UNSEEN:
        return _no_interval(f"the log hardly ever shows {unseen:.0%} of the policy's choices.")
    gains = [opinion.gain for opinion in opinions]
    gain, doubt = fmean(gains), fmean(opinion.doubt for opinion in opinions)
    noise = Z_90 * math.hypot(doubt, (max(gains) - min(gains)) / 2)
    below, above = ALLOWANCES[max(2 if o.hidden else o.coupled for o in opinions)]
    low = gain - math.hypot(noise, below * gain) + min(lead, 0)
    high = gain + math.hypot(noise, above * gain) + max(lead, 0)
    if not math.isfinite(high - low):
        return _no_interval("the log's values do not settle.")
    level, error = _logged_return(log, horizon)
    verdict = "better" if low > 0 else "worse" if high < 0 else "unknown"
    sign, unit = (-1, "cost") if log.labels.cost else (1, "return")
    ends = sorted(sign * end for end in (low, high))
    reason = (
        f"The policy changes the {unit} by {sign * gain:+.3g}{' a step' * log.ongoing} "
        f"(90% interval {ends[0]:+.3g} to {ends[1]:+.3g}). {ASSUMPTION}"
    )
    value = level + gain
    down, up = (math.hypot(end - gain, Z_90 * error) for end in (low, high))
    return Estimate(value, value - down, value + up, verdict, reason, gain, low, high)


def _logged_return(log: Trajectories, horizon: int | None) -> tuple[float, float]:
    """The logging policy's return, and its standard error over episodes or blocks of time."""
    weights, rewards = log.step_weights(horizon), log.team_rewards
    means = (weights * rewards).sum(0) / weights.sum(0).clamp_min(1e-300)
    level = float((weights * rewards).sum())
    terms = weights * (rewards - (level if log.ongoing else means))
    if log.terminated.any():
        terms = weights * rewards - level / len(log) * weights / weights.sum(1, True).clamp_min(
            1e-300
        )
    if len(log) < FEWEST_EPISODES:
        parts = terms.tensor_split(min(NOISE_BLOCKS, log.n_steps), 1)
        terms = torch.cat([part.sum(1, True) for part in parts])
    return level, float(terms.sum(1).norm()) * math.sqrt(len(terms) / max(1, len(terms) - 1))


def _no_interval(why: str) -> Estimate:
    return Estimate(None, None, None, "unknown", f"There is no interval, as {why}")
