"""What to do about a policy, for a reader who knows no reinforcement learning."""

from typing import Any, NamedTuple

import numpy as np

from safari_torch.reporting.trial_words import design
from safari_torch.reporting.units import Units
from safari_torch.runtime.numbers import percent, plain
from safari_torch.trials.plan import POWER

ADOPT, KEEP, COLLECT = "Adopt after a trial", "Keep today's rule", "Collect more data"
SHOWN_ACTIONS, SHOWN_GROUPS = 6, 3
SLIGHT = 0.005  # Of the decisions


class Decision(NamedTuple):
    advice: str
    why: str
    next_step: str


def decision(metrics: dict[str, Any]) -> Decision:
    found, plan = metrics["estimate"], metrics.get("trial")
    if not found:
        return Decision(
            "No verdict",
            "This run did not compare the policy with today's rule.",
            "Run it again with eval.estimate=true.",
        )
    step = Units.of(metrics["totals"]).step
    trial = f"a trial of {design(plan, step)}" if plan and plan["power"] >= POWER else None
    if found["verdict"] == "better":
        why = (
            "The log shows that the policy does better than today's rule. "
            "A trial guards against what the log does not record."
        )
        return Decision(
            ADOPT, why, f"Run {trial or 'a trial'}: safari-trial plan gives the details."
        )
    if found["verdict"] == "worse":
        return Decision(
            KEEP,
            "The log shows that the policy does worse than today's rule.",
            "Do not deploy it. Fit again once the log is longer or more varied.",
        )
    if metrics.get("changes", {}).get("differs", 1) < SLIGHT:
        return Decision(
            KEEP,
            "The policy makes nearly the same decisions as today's rule.",
            "To learn about other choices, log some with safari-act --explore 0.1.",
        )
    explore = "Log more decisions with safari-act --explore 0.1, and fit again."
    why = "The log cannot tell whether the policy does better than today's rule."
    if found["value"] is None:
        return Decision(
            COLLECT,
            f"{why} {found['reason']}",
            "Mend that if you can, or log more decisions, and fit again.",
        )
    return Decision(COLLECT, why, explore + (f" Or settle it with {trial}." if trial else ""))


def gain(metrics: dict[str, Any]) -> tuple[str, str] | None:
    """The change and its interval, for the whole population."""
    found = metrics["estimate"]
    if not found or found.get("gain") is None:
        return None
    units = Units.of(metrics["totals"])
    return units.change(found), units.interval(found)


def shifts(changes: dict[str, Any], found: dict[str, Any] | None) -> list[tuple[str, ...]]:
    """A table with its header: the actions that change most, now and under the policy."""
    names, now, then = changes["actions"], changes["now"], changes["then"]
    if "differs" not in changes:
        means = [
            (name, plain(old), plain(new)) for name, old, new in zip(names, now, then, strict=True)
        ]
        return [("Mean amount", "Today", "Policy"), *means[:SHOWN_ACTIONS]]
    lasting = ((found or {}).get("comparison") or {}).get("shares")
    is_other = lasting and np.abs(np.subtract(lasting, then)).max() > 4 * SLIGHT
    columns = [now, then, *([np.round(lasting or 0, 3)] if is_other else [])]
    order = np.argsort(-np.maximum(now, then), kind="stable")[:SHOWN_ACTIONS]
    rows = [(names[at], *(percent(x[at]) for x in columns)) for at in order]
    header = ("Policy, at first", "Policy, once settled") if is_other else ("Policy",)
    return [("Action", "Today", *header), *rows]


def for_whom(rule: dict[str, Any] | None) -> list[str]:
    """The lines of the short rule that cover most of the changed decisions."""
    if rule is None:
        return []
    lines, written = rule["lines"], plain if rule["has_amounts"] else percent
    changed = [x for x in lines if x["share"] * x["change"] >= SLIGHT]
    changed = sorted(changed, key=lambda x: -x["share"] * x["change"])[:SHOWN_GROUPS]
    sentences = []
    for line in sorted(changed, key=lines.index):
        whom = "In the remaining cases" if lines[1:] else "For everyone"
        if line["condition"]:
            whom = f"{'Where' if line is lines[0] else 'Otherwise, where'} {line['condition']}"
        whom += f" ({percent(line['share'])} of decisions)" * bool(lines[1:])
        ends = written(line["before"]), written(line["after"])
        sentences.append(f"{whom}: “{line['main']}” goes from {' to '.join(ends)}.")
    return sentences


def in_brief(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """The report's first screen, as a terminal's last lines."""
    if not metrics.get("estimate") or "changes" not in metrics:
        return []
    (advice, _, next_step), change = decision(metrics), gain(metrics)
    header, *rows = shifts(metrics["changes"], metrics["estimate"])
    moved = "; ".join(f"{name} {old} to {new[-1]}" for name, old, *new in rows[:SHOWN_GROUPS])
    return [
        ("gain", f"{change[0]} (90% interval {change[1]})" if change else ""),
        ("what changes", moved + ", once settled" * (len(header) > 3)),
        ("for whom", " ".join(for_whom(metrics.get("rule"))).replace("“", "'").replace("”", "'")),
        ("what to do", f"{advice}. {next_step}"),
    ]
