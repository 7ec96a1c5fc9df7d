"""A policy's gain within its budget and within others, and what one more unit is worth."""

import math
from collections.abc import Callable
from typing import Any

from safari_torch.evaluation.verdict.asking import LabelOpinions
from safari_torch.evaluation.verdict.capacity import thresholds
from safari_torch.evaluation.verdict.errors import clustered
from safari_torch.evaluation.verdict.gain import Gain
from safari_torch.evaluation.verdict.rationed import Rationed
from safari_torch.policies.budgets import Limit
from safari_torch.runtime.errors import BudgetError

FACTORS = (0.0, 0.5, 1.5, 2.0)
MOST_CURVES = 3
Ends = tuple[float, float, float]  # A gain, and its interval


def balanced(found: Gain) -> Gain:
    """`found`, with any budget held in the states that the policy leads to."""
    rationed = found.opinions.rationed
    if rationed is None or not _can_drift(found):
        return found
    return _under(found, rationed, found.opinions.expected)


def _can_drift(found: Gain) -> bool:
    is_greedy = found.opinions.rationed.wishes.split is None
    return found.looks_ahead and is_greedy and not found.panel.log.is_one_by_one


def _under(found: Gain, rationed: Rationed, expected: float | None = None) -> Gain:
    """What the policy itself expects holds only for its own budget."""
    policy, panel = found.opinions.policy, found.panel
    if _can_drift(found):
        rationed = rationed._replace(thresholds=thresholds(found.sieve, rationed))
    opinions = LabelOpinions(policy, panel, rationed)
    opinions.expected = expected
    return Gain(panel, opinions)


def curves(found: Gain, own: Ends, judge: Callable[[Gain], Ends], limits: list[Limit]) -> list[Any]:
    """As `metrics.json` holds them. `limits` are the budget's, as its user gave them."""
    return [_curve(found, own, judge, at, limit) for at, limit in enumerate(limits[:MOST_CURVES])]


def _curve(
    found: Gain, own: Ends, judge: Callable[[Gain], Ends], at: int, limit: Limit
) -> dict[str, Any]:
    panel, policy, rationed = found.panel, found.opinions.policy, found.opinions.rationed
    budget, heads = rationed.wishes.budget, float(rationed.wishes.present.sum(1).double().mean())
    is_count = limit.action is not None and not limit.is_share
    sizes = {math.ceil(limit.size * x) if is_count else limit.size * x for x in FACTORS}
    points = {limit.size: (own, found.value, found.terms)}
    for size in sorted(sizes - {limit.size}):
        if limit.is_share and size > 1:
            continue
        other = budget.resized(at, size / limit.size * budget.limits[at].size)
        try:
            gain = _under(found, rationed.within(policy, other))
        except BudgetError:
            continue
        gain = gain if found.used.all() else gain.simplified()
        points[size] = judge(gain), gain.value, gain.terms
    less = max((size for size in points if size < limit.size), default=limit.size)
    more = min((size for size in points if size > limit.size), default=limit.size)
    worth = None
    if less < more:
        (below, least, taken), (above, most, added) = points[less], points[more]
        terms = [*added, *(term._replace(weights=-term.weights) for term in taken)]
        # For the whole population, and for each unit in each step
        steps = float(panel.weights.sum()) if panel.is_episodic else 1.0
        scale = (heads if panel.log.rewards.ndim == 3 else 1) / steps
        scale /= (more - less) * (heads if limit.is_share else 1)
        slope = scale * (above[0] - below[0])
        margin = scale * panel.experience.unit * clustered(panel, terms).margin
        # Whatever the checks changed is in doubt too.
        margin += abs(slope - scale * panel.experience.unit * (most - least))
        worth = {"value": slope, "low": slope - margin, "high": slope + margin}
    return {
        "limit": limit.name,
        "is_purse": limit.action is None,
        "is_share": limit.is_share,
        "size": limit.size,
        "points": [
            dict(zip(("size", "gain", "low", "high"), (size, *points[size][0]), strict=True))
            for size in sorted(points)
        ],
        "one_more": worth,
    }
