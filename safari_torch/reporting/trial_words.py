"""A trial's plan and result in words. It imports no torch."""

from typing import Any

from safari_torch.reporting.units import Units
from safari_torch.runtime.numbers import counted, percent, plain
from safari_torch.trials.plan import POWER

RESULTS = {
    "better": ("better than today's rule", "Adopt the policy."),
    "worse": ("worse than today's rule", "Stop the trial, and keep today's rule."),
    "unknown": ("cannot tell yet", "Go on, and read it again later."),
    "over": (
        "no clear difference",
        "The trial is over. Keep today's rule, or fit again on the longer log.",
    ),
}


def design(plan: dict[str, Any], step: str) -> str:
    """Such as "40 agents for 26 steps, half of them under the policy"."""
    if plan["unit"] == "periods":
        blocks = f"{plan['size']} blocks of {counted(plan['steps'] // plan['size'], step)}"
        return f"{counted(plan['steps'], step)} in {blocks}, half of them under the policy"
    length = f" for {counted(plan['steps'], step)}" if plan["steps"] else ""
    return f"{plan['size']:,} {plan['unit']}{length}, half of them under the policy"


def plan_lines(
    plan: dict[str, Any], coupling: str | None, totals: dict[str, Any]
) -> list[tuple[str, str]]:
    units, why = Units.of(totals), f", as {coupling}" if coupling else ""
    if plan["unit"] == "agents":
        why = (
            f", although {coupling}" if coupling else ", if one's action does not affect the others"
        )
    settle, gain = plan["settle"], "saving" if units.is_cost else "gain"
    late = (
        f"the first {counted(settle, units.step)}{' of each block' * (plan['unit'] == 'periods')}, "
        "before the policy's lasting effect shows"
    )
    is_short = plan["power"] < POWER
    return [
        ("randomise", plan["unit"] + why),
        ("trial", design(plan, units.step)),
        ("not counted", late * bool(settle)),
        ("power", f"{percent(plan['power'])} for a {gain} of {plain(plan['gain'])} {units.each}"),
        (
            "too small",
            f"it finds a {gain} of {plain(plan['smallest'])} four times in five" * is_short,
        ),
    ]


def result_lines(
    result: dict[str, Any], plan: dict[str, Any], totals: dict[str, Any]
) -> list[tuple[str, str]]:
    units, followed = Units.of(totals), result["followed"]
    end = (
        counted(plan["steps"], units.step) if plan["steps"] else f"{plan['size']:,} {plan['unit']}"
    )
    lines = [
        ("trial", f"{result['done']:,} of {end}" + "; later rows do not count" * result["is_over"])
    ]
    if followed:
        own, others = (percent(followed[group]) for group in ("policy", "control"))
        lines.append(
            (
                "followed",
                f"the policy's choice in {own} of its group's decisions, {others} of the control's",
            )
        )
        if followed["policy"] <= followed["control"]:
            lines.append(
                ("check", "the groups did not act differently; check --groups and --start")
            )
    if result["gain"] is None:
        lines.append(("result", "none yet, as too few steps or units count"))
    else:
        lines += [
            ("result", units.change(result)),
            ("90% interval", f"{units.interval(result)}, however often you read it"),
        ]
    is_open = result["verdict"] == "unknown"
    verdict, advice = RESULTS["over" if is_open and result["is_over"] else result["verdict"]]
    return [*lines, ("what to do", advice), ("verdict", verdict)]
