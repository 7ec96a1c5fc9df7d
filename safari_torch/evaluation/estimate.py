"""A policy's return from a log alone, with a 90% interval and a verdict."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch

from safari_torch.data.fingerprints import seen_steps
from safari_torch.data.trajectories import Trajectories
from safari_torch.evaluation.verdict import context
from safari_torch.evaluation.verdict.asking import ask
from safari_torch.evaluation.verdict.curves import Ends, balanced, curves
from safari_torch.evaluation.verdict.errors import Term, clustered
from safari_torch.evaluation.verdict.gain import Gain
from safari_torch.evaluation.verdict.interval import Interval
from safari_torch.evaluation.verdict.opinions import Opinions
from safari_torch.evaluation.verdict.optimism import Optimism, optimism
from safari_torch.evaluation.verdict.panel import FEWEST_REWARDS, Panel, group_means
from safari_torch.evaluation.verdict.placebos import filled_in_later, misfit_propensities
from safari_torch.evaluation.verdict.populations import for_log
from safari_torch.learners.constants import CONSTANTS
from safari_torch.policies.budgets import Limit
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import BudgetError, LogError, SafariError, TooLargeError, require
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.numbers import between, plain

MOST_UNSEEN = 0.1
ASSUMPTION = "This assumes that the log holds all that its decisions relied on."
RANDOMISED = "This assumes that the logged propensities are right."
UNCOUPLED = " It also assumes that agents affect each other only through the budget."


@dataclass(frozen=True)
class Estimate:
    """In the log's reward units, and per step for an ongoing log.

    `low` and `high` bound `value` with 90% confidence, and `gain_low` and `gain_high` bound its
    `gain` over the logging policy. They are `None` where the log cannot support an interval.
    `verdict` is `better`, `worse` or `unknown`. docs/estimate.md describes the other fields.
    """

    value: float | None
    low: float | None
    high: float | None
    verdict: str
    reason: str
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    gain_percent: float | None = None
    population_gain: float | None = None
    checks: dict[str, str | None] = field(default_factory=dict)
    comparison: dict[str, Any] | None = None
    sensitivity: dict[str, Any] | None = None
    budgets: list[dict[str, Any]] = field(default_factory=list)

    def metrics(self) -> dict[str, Any]:
        """The figures as `metrics.json` holds them."""
        return asdict(self)


class FittedLogError(LogError):
    """A log that holds nothing but what the policy was fitted on."""


class _NoInterval(Exception):
    """Says why, in words that follow "as"."""


class Judgement(NamedTuple):
    """An estimate, and the model behind it if it has an interval."""

    estimate: Estimate
    log: Trajectories
    model: Gain | None = None
    flattery: Optimism | None = None

    @torch.no_grad()
    def of(self, imitation: Policy) -> Estimate:
        """The estimate for a policy that imitates the judged one, and so shares its optimism."""
        if self.model is None:
            return self.estimate
        panel = self.model.panel
        bare = imitation.but(senses=None, n_features=panel.log.n_features)
        try:
            return _conclude(*_weighed(for_log(bare, self.log), panel), self.log, [], self.flattery)
        except _NoInterval as why:
            return _no_interval(why)


def cross_fit(
    learner: Any,
    log: Trajectories,
    policy: Policy,
    monitor: Monitor | None = None,
    known_before: Collection[str] = (),
) -> Estimate:
    """Estimate the return of `policy`, which `learner` fitted on all of `log`.

    A policy flatters itself on its own log. Cross-fitting the learner measures by how much, and
    that is taken off. The columns `known_before` the action are not suspected of following it.
    """
    return judge(learner, log, policy, monitor or Monitor(), known_before).estimate


def judge(
    learner: Any, log: Trajectories, policy: Policy, monitor: Monitor, known_before: Collection[str]
) -> Judgement:
    """As `cross_fit`, keeping the model too."""
    try:
        found, interval = _judged(policy, log, learner.seed, known_before)
        flattery = Optimism()
        for _ in monitor.track([0] * interval.needs_refit(found), "cross-fitting"):
            try:
                flattery = optimism(learner, found)
            except SafariError as cause:
                raise _NoInterval(f"the learner cannot fit half of the log: {cause}.") from cause
        concluded = _conclude(found, interval, log, _limits(policy), flattery)
        return Judgement(concluded, log, found, flattery)
    except _NoInterval as why:
        return Judgement(_no_interval(why), log)


def estimate(
    policy: Policy, log: Trajectories, seed: int = 0, known_before: Collection[str] = ()
) -> Estimate:
    """Estimate the return of `policy` from another log, leaving out what it was fitted on."""
    require(
        (log.n_features, log.labels.choices) == (policy.n_features, policy.labels.choices),
        f"the log has {log.n_features} features and {log.labels.choices}, but the policy has "
        f"{policy.n_features} and {policy.labels.choices}",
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
    try:
        found = _conclude(*_judged(policy, log, seed, known_before), log, _limits(policy))
    except _NoInterval as why:
        found = _no_interval(why)
    note = f" It leaves out {int(seen.sum())} steps that the policy was fitted on."
    return replace(found, reason=found.reason + note * bool(seen.any()))


@torch.no_grad()
def _judged(
    policy: Policy, log: Trajectories, seed: int, known_before: Collection[str]
) -> tuple[Gain, Interval]:
    if int((log.acted if log.rewards.ndim == 3 else log.active).sum()) < FEWEST_REWARDS:
        raise _NoInterval(f"the log is too small. It needs {FEWEST_REWARDS} rewards.")
    if policy.deadline and int(log.active[:, : policy.deadline].any(0).sum()) < policy.deadline:
        raise _NoInterval(f"the log does not show all of the policy's {policy.horizon} steps.")
    horizon = policy.deadline or (None if log.ongoing else log.longest_episode)
    try:
        panel = Panel(log, horizon, seed, policy.device, policy)
    except TooLargeError as cause:
        raise _NoInterval("too little memory is left to model the log.") from cause
    late = [name.partition("=")[0] for name in filled_in_later(panel, log.n_features)]
    if late := [name for name in dict.fromkeys(late) if name not in known_before]:
        raise _NoInterval(
            f"the action seems to change {', '.join(map(repr, late))} in its own row. Leave out "
            f"what was filled in after the decision, with data.columns.ignore=[{','.join(late)}]. "
            f"If it was known before, set eval.known_before=[{','.join(late)}]."
        )
    if misfit_propensities(panel):
        raise _NoInterval(
            "the propensities do not fit the actions. Each must be the chance of its own row's "
            "action. If the column means something else, list it in data.columns.ignore."
        )
    return _weighed(for_log(policy.bare, log), panel)


def _limits(policy: Policy) -> list[Limit]:
    return policy.budget.limits if policy.budget else []


def _weighed(policy: Policy, panel: Panel) -> tuple[Gain, Interval]:
    try:
        opinions = ask(policy, panel)
    except BudgetError as cause:
        raise _NoInterval(f"in some of the log's states {cause}.") from cause
    if (unseen := opinions.unseen) > MOST_UNSEEN:
        raise _NoInterval(f"the log hardly ever shows {unseen:.0%} of the policy's choices.")
    found = Gain(panel, opinions)
    is_held = opinions.rationed is not None and panel.sees_teams and _keeps_shares(opinions)
    is_held = is_held and not found.needs_others(found.sieve.of_crowd, CONSTANTS.material / 4)
    if (panel.compares_periods or is_held) and not found.is_coupled:
        # Luck shows so little of that, that allowing for it would hide any gain.
        panel.sees_teams = False
        found = Gain(panel, opinions)
    found = balanced(found)
    (least, most), doubt = found.possible, found.error.margin
    if not least - doubt <= found.value <= most + doubt:
        raise _NoInterval("the policy leads to states whose value the log does not settle.")
    if not math.isfinite(doubt):
        raise _NoInterval("the log has too few episodes, agents and periods to show its noise.")
    found = found.simplest()
    return found, Interval.of(found)


def _keeps_shares(opinions: Opinions) -> bool:
    """Whether the log held the actions' shares steady but for luck, and the policy stays near."""
    panel = opinions.panel
    shares, within, overall = panel.experience.variation
    most = shares[panel.experience.active].amax(0)
    chosen = opinions.chances.flatten(0, 1)[panel.slot].mean(0)
    is_steady = overall - within <= CONSTANTS.caution * overall / panel.experience.head_count
    return bool(is_steady and (chosen <= CONSTANTS.overuse * most).all())


@torch.no_grad()
def _conclude(
    found: Gain,
    interval: Interval,
    log: Trajectories,
    limits: list[Limit],
    flattery: Optimism | None = None,
) -> Estimate:
    panel = found.panel

    def ends_of(gain: Gain, interval: Interval | None = None) -> Ends:
        interval = interval or Interval.of(gain)
        if flattery is not None:
            interval.discount(gain, flattery, int(log.heads.sum()))
        least, most = (panel.experience.unit * end for end in gain.possible)
        middle, low, high = (
            min(max(x, least), most) for x in (interval.gain, interval.low, interval.high)
        )
        return middle, low, high

    gain, low, high = own = ends_of(found, interval)
    level = float((log.step_weights(panel.experience.horizon) * log.team_rewards).sum())
    rewards = panel.experience.rewards[panel.kept]
    if is_mixed := not panel.usual.all():
        level = panel.experience.unit * float(panel.weights @ rewards)
    scatter = Term(panel.rows, panel.weights, rewards - group_means(rewards, found.steps))
    margin = panel.experience.unit * clustered(panel, [scatter]).margin
    down, up = (math.hypot(end - gain, margin) for end in (low, high))
    verdict = "better" if low > 0 else "worse" if high < 0 else "unknown"
    sign, unit = (-1, "cost") if log.labels.cost else (1, "return")
    failed = filter(None, interval.checks.values())
    reason = (
        f"The policy changes the {unit} by {plain(sign * gain, signed=True)}"
        f"{' a step' * log.ongoing} (90% interval {between(sign * low, sign * high, signed=True)})"
        + f"{', against the rows that have no propensity' * is_mixed}. "
        + "".join(f"The interval is wider because {finding}. " for finding in failed)
        + (RANDOMISED if panel.is_randomised else ASSUMPTION)
        + UNCOUPLED * (found.opinions.rationed is not None and not panel.sees_teams)
    )
    return Estimate(
        level + gain,
        level + gain - down,
        level + gain + up,
        verdict,
        reason,
        gain,
        low,
        high,
        gain_percent=100 * gain / abs(level) if abs(level) > margin else None,
        population_gain=gain * log.head_count if log.rewards.ndim == 3 else None,
        checks={"late columns": None} | interval.checks,
        comparison=_comparison(found, gain),
        sensitivity=_sensitivity(found, max(low, -high)),
        budgets=curves(found, own, ends_of, limits),
    )


def _comparison(found: Gain, gain: float) -> dict[str, Any]:
    names, unit = found.panel.log.labels.actions, found.panel.experience.unit
    differences, implied = context.plain_comparison(found)
    if (amounts := found.panel.study.amounts) is not None:  # For one more, in the log's units
        slopes = (amounts.kernel.mix.diagonal()[: len(names)] / amounts.scale.radius).tolist()
        differences = [
            context.Difference(term - 1, size * slopes[term - 1], margin * slopes[term - 1])
            for term, size, margin in differences
        ]
    return {
        "against": None if amounts else names[found.sieve.usual],
        "actions": [
            {"action": names[action], "difference": unit * size}
            | {"low": unit * (size - margin), "high": unit * (size + margin)}
            for action, size, margin in differences
        ],
        "from_mix": unit * implied,
        "from_targeting": unit * (found.at_once - implied),
        "from_later_steps": unit * (found.modelled - found.at_once),
        "from_corrections": gain - unit * found.modelled,
        "shares": context.lasting_shares(found),
    }


def _sensitivity(found: Gain, clearance: float) -> dict[str, Any] | None:
    if clearance <= 0 or found.panel.is_randomised:
        return None
    needed = context.robustness(found, clearance / found.panel.experience.unit)
    strongest = context.strongest_column(found)
    return {"needed": needed, "strongest": strongest and strongest._asdict()}


def _no_interval(why: _NoInterval) -> Estimate:
    return Estimate(None, None, None, "unknown", f"There is no interval, as {why}")
