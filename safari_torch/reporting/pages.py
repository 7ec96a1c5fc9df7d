"""Self-contained HTML pages about a log and about a run."""

from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes

from safari_torch.reporting import charts
from safari_torch.reporting.caveats import checks, thin_places
from safari_torch.reporting.decision import decision, for_whom, gain, shifts
from safari_torch.reporting.evidence import worth
from safari_torch.reporting.overview import Overview
from safari_torch.reporting.summary import VERDICTS, figures, fit_figures
from safari_torch.reporting.units import Units
from safari_torch.runtime.files import write_text
from safari_torch.runtime.numbers import percent, plain

PLOTTED_FEATURES, LISTED_CHANGES = 12, 12
MARGIN = 14  # Percent of the interval's line, which keeps its labels on the page


def write_page(template: str, path: Path, **contents: Any) -> None:
    loader = jinja2.PackageLoader("safari_torch.reporting")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    write_text(path, pages.get_template(template).render(contents))


def write_log_page(overview: Overview, name: str, path: Path) -> None:
    log = overview.log

    def sizes(agents: Axes, returns: Axes) -> None:
        agents.plot(overview.heads.sum(0) / log.active.sum(0).clamp_min(1))
        agents.set(xlabel="step", title="Agents by step", ylim=(0, None))
        if len(overview.returns) > 1:
            returns.hist(overview.returns, 30)
            returns.set(xlabel=overview.unit, title="Episodes")
        else:
            rewards = log.team_rewards[log.active]
            returns.plot(-rewards if log.labels.cost else rewards)
            returns.set(xlabel="step", title="Cost" if log.labels.cost else "Reward")

    def coverage(feature: int, moves: Axes, shares: Axes) -> None:
        centres, counts = (part.numpy() for part in overview.counts(feature))
        column = log.labels.features[feature]
        charts.stack(moves, centres, counts, column, "Moves")
        charts.stack(shares, centres, counts / counts.sum(1)[:, None].clip(1), column, "Shares")
        charts.name_actions(moves, log.labels.actions)

    def spread(feature: int, *panels: Axes) -> None:
        centres, quantiles = overview.amounts_along(feature)
        for axes, name, (low, middle, high) in zip(
            panels, log.labels.actions, quantiles, strict=False
        ):
            axes.fill_between(centres, low, high, alpha=0.25)
            axes.plot(centres, middle, "o-", markersize=3)
            axes.set(xlabel=charts.short(log.labels.features[feature]), title=charts.short(name))

    draw, panels = (
        (spread, min(log.n_actions, charts.MOST_AMOUNTS)) if log.has_amounts else (coverage, 2)
    )
    plotted = enumerate(log.labels.features[:PLOTTED_FEATURES])
    write_page(
        "log.html",
        path,
        title=name,
        overview=overview,
        note=overview.note,
        sizes=charts.chart(sizes, 2),
        coverage=[(column, charts.chart(partial(draw, at), panels)) for at, column in plotted],
    )


def write_run_page(
    metrics: dict[str, Any], comparison: dict[str, Any], name: str, path: Path
) -> None:
    found, actions, rule = metrics["estimate"], comparison["actions"], metrics.get("rule")
    units, has_amounts = Units.of(metrics["totals"]), "amounts" in comparison
    effect = gain(metrics)
    change = f"change in {units.noun} {units.each}"
    budgets = [
        (worth(curve, units.sign, units.noun), charts.budget_chart(curve, units.sign, change))
        for curve in (found or {}).get("budgets", [])
    ]
    tables = (_amount_tables if has_amounts else _label_tables)(comparison)
    chart = charts.amounts_chart if has_amounts else charts.profile_chart
    profiles = [*comparison["by_feature"], comparison["by_step"]]
    write_page(
        "run.html",
        path,
        title=name,
        decision=decision(metrics),
        verdict=found and found["verdict"],
        headline=VERDICTS[found["verdict"]] if found else "no estimate was asked for",
        reason=found["reason"] if found else "",
        gain=effect,
        bar=effect and _bar(found, units),
        shifts=shifts(metrics.get("changes") or tables["overall"], found),
        for_whom=for_whom(rule),
        rule=rule,
        rule_gain=rule and gain(metrics | {"estimate": rule["estimate"]}),
        thin=thin_places(comparison),
        checks=checks(found),
        percent=percent,
        figures=figures(metrics),
        budgets=budgets,
        unfamiliar=comparison["unfamiliar"],
        has_amounts=has_amounts,
        **tables,
        profiles=[
            (profile["name"], chart(profile, actions))
            for profile in profiles
            if len(profile["centres"]) > 1
        ],
        details=[*comparison["reading"], *fit_figures(metrics)],
    )


def _bar(found: dict[str, Any], units: Units) -> dict[str, Any]:
    """Where today's rule, the estimate and its ends stand, in percent of a line's width."""
    middle, *ends = (
        units.sign * found[key] * (units.agents or 1) for key in ("gain", "gain_low", "gain_high")
    )
    low, high = sorted(ends)
    least, span = min(low, 0), max(high, 0) - min(low, 0) or 1
    places = {"zero": 0, "middle": middle, "low": low, "high": high}
    return {
        name: round(MARGIN + (100 - 2 * MARGIN) * (x - least) / span, 2)
        for name, x in places.items()
    } | {
        "label": plain(middle, signed=True),
        "sides": ["better", "worse"][:: -units.sign],
    }


def _label_tables(comparison: dict[str, Any]) -> dict[str, Any]:
    actions, changes = comparison["actions"], np.array(comparison["changes"])
    pairs = sorted(np.argwhere(changes > 0).tolist(), key=lambda pair: -changes[*pair])
    swaps = [(actions[a], actions[b], f"{changes[a, b]:.1%}") for a, b in pairs if a != b]
    return {
        "overall": {
            "actions": actions,
            "now": changes.sum(1),
            "then": changes.sum(0),
            "differs": 1 - changes.trace(),
        },
        "swaps": [("the log chose", "the policy chooses", "of all moves"), *swaps[:LISTED_CHANGES]],
    }


def _amount_tables(comparison: dict[str, Any]) -> dict[str, Any]:
    amounts = comparison["amounts"]
    columns = (amounts[key] for key in ("log", "policy", "more", "less"))
    rows = [
        (name, plain(old, 4), plain(new, 4), f"{more:.1%}", f"{less:.1%}")
        for name, old, new, more, less in zip(comparison["actions"], *columns, strict=True)
    ]
    header = "amount", "log's mean", "policy's mean", "moves raised", "moves lowered"
    overall = {"actions": comparison["actions"], "now": amounts["log"], "then": amounts["policy"]}
    return {"overall": overall, "shares": [header, *rows], "swaps": []}
