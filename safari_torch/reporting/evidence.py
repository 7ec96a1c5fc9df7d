"""What stands behind a verdict, in words. Changes in a log of costs are shown as costs."""

from typing import Any

from safari_torch.runtime.numbers import between, plain

SHOWN_ACTIONS = 4
PARTS = {
    "from_targeting": "choosing for whom",
    "from_later_steps": "later steps",
    "from_corrections": "corrections",
}


def evidence(found: dict[str, Any], totals: dict[str, Any]) -> list[tuple[str, str]]:
    """Lines by name, from an estimate's `metrics`. Without checks there are none."""
    if not found.get("checks"):
        return []
    sign, unit = (-1, "cost") if totals.get("cost") else (1, "reward")
    change, per = [], " a step" * bool(totals.get("per_step"))
    if found["gain_percent"] is not None:
        change.append(f"{sign * found['gain_percent']:+.1f}%")
    if found["population_gain"] is not None:
        change.append(
            f"{plain(sign * found['population_gain'], 4, signed=True)}{per} for all agents together"
        )
    passed = [name for name, finding in found["checks"].items() if finding is None]
    return [
        ("change", ", or ".join(change)),
        *(("budget", worth(curve, sign, unit)) for curve in found.get("budgets", [])),
        *_comparison(found["comparison"], sign, unit),
        ("hidden cause", _sensitivity(found["sensitivity"], unit)),
        ("checks passed", ", ".join(passed)),
        *(("check failed", f"{name}: {text}") for name, text in found["checks"].items() if text),
    ]


def worth(curve: dict[str, Any], sign: int, unit: str) -> str:
    """One limit of a budget, and what one more unit of it is worth."""
    size = f"{100 * curve['size']:g}%" if curve["is_share"] else f"{curve['size']:,.10g}"
    text = f"a spend of {size}" if curve["is_purse"] else f"{curve['limit']!r} for {size}"
    if (more := curve["one_more"]) is None:
        return text
    return f"{text}; each one more changes the total {unit} by {_signed(more, 'value', sign)}"


def _signed(figures: dict[str, float], key: str, sign: int) -> str:
    ends = between(sign * figures["low"], sign * figures["high"], signed=True)
    return f"{plain(sign * figures[key], signed=True)} (90% interval {ends})"


def _comparison(found: dict[str, Any], sign: int, unit: str) -> list[tuple[str, str]]:
    lines = []
    for row in found["actions"][:SHOWN_ACTIONS]:
        change = f"{row['action']!r} in place of {found['against']!r}"
        if found["against"] is None:
            change = f"raising {row['action']!r} by 1"
        lines.append(f"{change} changes the next {unit} by {_signed(row, 'difference', sign)}")
    whole = sum(abs(found[key]) for key in ("from_mix", *PARTS))
    more = [
        f"{plain(sign * found[key], signed=True)} from {name}"
        for key, name in PARTS.items()
        if abs(found[key]) > whole / 100
    ]
    lines.append(
        "by that alone the policy's mix of actions gives "
        + plain(sign * found["from_mix"], signed=True)
        + f"; the estimate adds {', and '.join(more)}" * bool(more)
    )
    return [("compared" if at == 0 else "", line) for at, line in enumerate(lines)]


def _sensitivity(strength: dict[str, Any] | None, unit: str) -> str:
    if strength is None:
        return ""
    text = (
        f"to undo the verdict, it must explain {strength['needed']:.1%} of what is left of both "
        f"the decisions and the {unit}s"
    )
    if column := strength["strongest"]:
        text += (
            f"; the strongest logged column, {column['column']!r}, explains "
            f"{column['of_actions']:.1%} and {column['of_rewards']:.1%}"
        )
    return text
