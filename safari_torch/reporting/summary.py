"""A run's figures in words. A log of costs is shown as costs."""

from typing import TYPE_CHECKING, Any

from safari_torch.data.trajectories import Trajectories
from safari_torch.reporting.decision import in_brief
from safari_torch.reporting.evidence import evidence
from safari_torch.reporting.overview import period
from safari_torch.reporting.text import aligned
from safari_torch.runtime.numbers import between, digits_for, plain

if TYPE_CHECKING:
    from safari_torch.evaluation.estimate import Estimate

VERDICTS = {
    "better": "better than the log",
    "worse": "worse than the log",
    "unknown": "cannot tell whether it beats the log",
}


def log_metrics(log: Trajectories, horizon: int | None, found: Estimate | None) -> dict[str, Any]:
    """The figures of `metrics.json` that come from a log."""
    return {
        "behaviour_return": float(log.returns(horizon)[log.active.any(1)].mean()),
        "estimate": found and found.metrics(),
        "totals": {
            "cost": log.labels.cost,
            "per_step": log.ongoing,
            "period": period(log),
            "per_decision": log.is_one_step,
            "agents": log.head_count if log.rewards.ndim == 3 else None,
        },
    }


def figures(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """Each figure that applies, by name."""
    totals, found = metrics.get("totals") or {}, metrics.get("estimate") or {}
    sign, unit = (-1, "cost") if totals.get("cost") else (1, "return")
    per, agents = " a step" * bool(totals.get("per_step")), totals.get("agents")

    def amount(value: float, detail: str = "", digits: int = 4) -> str:
        whole = (
            f" for each agent, or {plain(sign * value * agents, 5)} for all {plain(agents, 4)}"
            if agents
            else ""
        )
        return f"{plain(sign * value, digits)}{detail}{per}{whole}"

    lines = []
    if metrics.get("behaviour_return") is not None:
        lines.append((f"log's {unit}", amount(metrics["behaviour_return"])))
    if found.get("value") is not None:
        low, high = sorted(sign * found[end] for end in ("low", "high"))
        interval = f" (90% interval {between(low, high, least=4)})"
        lines += [("estimate", amount(found["value"], interval, digits_for(low, high, least=4)))]
        lines += [("judged on", metrics.get("judged_on") or ""), *evidence(found, totals)]
    if metrics.get("return") is not None:
        error = f" ± {plain(metrics['return_stderr'], 2)}" if metrics["return_stderr"] else ""
        lines.append((unit, f"{plain(sign * metrics['return'], 4)}{error}{per} on the simulator"))
    if metrics.get("reference") is not None:
        lines.append(
            ("sub-optimality", f"{plain(metrics['suboptimality'], 4)} ({metrics['reference']})")
        )
    if metrics.get("bound") is not None:
        lines.append(
            ("its bound", f"{plain(metrics['bound'], 4)} (2·Σ Γ along the optimal policy)")
        )
    if metrics.get("score") is not None:
        lines.append(("score", f"{metrics['score']:.1f} (0 is random, 100 the reference)"))
    if metrics.get("upper_bound") is not None:
        lines.append(("upper bound", plain(metrics["upper_bound"], 4)))
    return [line for line in lines if line[1]]


def fit_figures(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    if "fit_seconds" not in metrics:
        return []
    chosen = ", ".join(
        f"{name} {plain(round(value, 4))}" for name, value in metrics["chosen"].items()
    )
    return [
        ("fitted in", f"{metrics['fit_seconds']:.1f} s"),
        *[("chose", chosen)] * bool(chosen),
        *(("note", text) for text in metrics.get("notes", [])),
    ]


def summary(metrics: dict[str, Any], *more: tuple[str, str]) -> str:
    """The figures as lines of text, ending in the verdict."""
    lines, found = [*more, *fit_figures(metrics), *figures(metrics)], metrics.get("estimate")
    if found:
        lines += [
            ("reason", found["reason"]),
            *in_brief(metrics),
            ("verdict", VERDICTS[found["verdict"]]),
        ]
    return aligned(lines)
