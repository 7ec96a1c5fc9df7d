"""A sweep's figure. An experiment's `figure` key says what goes on the axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from safari_torch.reporting.charts import short
from safari_torch.reporting.sweep import Group, Sweep

LINES, YARDSTICKS = (
    ("-", "--", ":"),
    {"random": (":", "random actions"), "still": ("-.", "standing still")},
)


class Figure:
    """Means over seeds, ± one standard deviation.

    Of the groups that share a series and an x, such as a random search's trials, it shows the best.
    """

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.spec, self.measures = sweep, sweep.figure, sweep.measures
        numeric = [
            key for key in sweep.keys if all(_is_number(g.settings[key]) for g in sweep.groups)
        ]
        self.x = self.spec.get("x") or next(iter([*numeric, *sweep.keys]), None)
        named = (
            [self.spec["series"]]
            if "series" in self.spec
            else [k for k in sweep.keys if k != self.x]
        )
        self.series: dict[str, dict[Any, Group]] = {}
        for group in sorted(sweep.groups, key=lambda group: np.nan_to_num(_mean(group, "return"))):
            name = ", ".join(_name(key, group.settings.get(key)) for key in named)
            self.series.setdefault(name, {})[group.settings.get(self.x or "")] = group
        self.series = dict(sorted(self.series.items()))
        self.slopes: dict[str, float] = {}

    def panels(self) -> dict[str, Callable[[Axes], None]]:
        """What to draw, by file name."""
        found: dict[str, Callable[[Axes], None]] = {
            "figure": self._curves if self.x == "curve" else self._points
        }
        if self.spec.get("spectra"):
            found |= {"spectrum": self._spectrum, "embedding_error": self._embedding_error}
        return {name: partial(_finished, draw) for name, draw in found.items()}

    def _points(self, axes: Axes) -> None:
        places: list[Any] = list(
            dict.fromkeys(group.settings.get(self.x or "") for group in self.sweep.groups)
        )
        places = self.spec.get("order") or places
        bars = self.spec.get("bars") or not all(map(_is_number, places))
        width = 0.8 / len(self.series)
        for colour, (name, groups) in enumerate(self.series.items()):
            for line, measure in zip(LINES[: 1 if bars else None], self.measures, strict=False):
                xs = [
                    x
                    for x in (places if bars else sorted(places))
                    if x in groups and len(groups[x].values(measure))
                ]
                means = np.array([_mean(groups[x], measure) for x in xs])
                spreads = [_spread(groups[x].values(measure)) for x in xs]
                label = f"{name} {measure * (len(self.measures) > 1 or not name)}".strip()
                if bars:
                    centres = [places.index(x) + (colour + 0.5) * width - 0.4 for x in xs]
                    axes.bar(centres, means, width, yerr=spreads, label=label)
                    continue
                if self.spec.get("log") and len(xs) > 1 and (means > 0).all():
                    self.slopes[label] = np.polyfit(np.log(xs), np.log(means), 1)[0]
                    label += f", slope {self.slopes[label]:.2f}"
                axes.errorbar(
                    xs, means, spreads, fmt=f"C{colour % 10}o{line}", markersize=3, label=label
                )
        if bars:
            axes.set_xticks(range(len(places)), [short(str(place)) for place in places])
        elif self.spec.get("log"):
            axes.set(xscale="log", yscale="log")
        self._yardsticks(axes, [(at if bars else x, x) for at, x in enumerate(places)], 0.5 * bars)
        axes.set(xlabel=self.x or "", ylabel=self.measures[0], title=self.spec.get("title", ""))

    def _curves(self, axes: Axes) -> None:
        measure, last = self.measures[0], 1
        for name, groups in self.series.items():
            curves = [run.metrics["curve"] for run in groups[None].runs.values()]
            updates = [point["updates"] for point in curves[0]]
            values = np.array([[point[measure] for point in curve] for curve in curves])
            axes.plot(updates, values.mean(0), label=name)
            axes.fill_between(
                updates, *(values.mean(0) + sign * _spread(values) for sign in (-1, 1)), alpha=0.2
            )
            last = max([last, *updates])
        self._yardsticks(axes, [(0, None), (last, None)], 0)
        axes.set(xlabel="rounds of training", ylabel=measure, title=self.spec.get("title", ""))

    def _yardsticks(self, axes: Axes, places: list[tuple[Any, Any]], reach: float) -> None:
        for kind, (line, label) in YARDSTICKS.items():
            key, points = f"yardsticks.{kind}.{self.measures[0]}", []
            for place, x in sorted(places):
                values = [
                    v
                    for groups in self.series.values()
                    if x in groups
                    for v in groups[x].values(key)
                ]
                points += [(place + side * reach, np.mean(values)) for side in (-1, 1) if values]
            if points:
                axes.plot(*zip(*points, strict=True), line, color="#555", linewidth=1, label=label)

    def _largest(self) -> dict[str, dict[str, Any]]:
        """Each series' first run at the largest x."""
        return {
            name: next(iter(gs[max(gs)].runs.values())).metrics for name, gs in self.series.items()
        }

    def _spectrum(self, axes: Axes) -> None:
        for name, metrics in self._largest().items():
            values = np.array(metrics["theory.spectrum"]).clip(1e-12)
            axes.loglog(np.arange(len(values)) + 1, values, label=name)
        axes.set(xlabel="rank", ylabel="eigenvalue of K / N", title="Measured spectra")

    def _embedding_error(self, axes: Axes) -> None:
        for name, metrics in self._largest().items():
            agents = metrics["theory.embedding_agents"]
            axes.loglog(agents, metrics["theory.embedding_error"], "o-", markersize=3, label=name)
        axes.loglog(agents, metrics["theory.embedding_bound"], "--", color="#555", label="Lemma 3")
        axes.set(
            xlabel="agents sampled", ylabel="error, 95th percentile", title="The mean embedding"
        )


def _finished(draw: Callable[[Axes], None], axes: Axes) -> None:
    draw(axes)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":  # Its own labels need the mathematics that is turned off.
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    handles, labels = axes.get_legend_handles_labels()
    columns = 2 if max(map(len, labels), default=0) < 36 else 1
    labels = [short(label, 60) for label in labels]
    axes.figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


def _spread(values: np.ndarray) -> Any:
    return values.std(0, ddof=min(1, len(values) - 1))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _mean(group: Group, measure: str) -> float:
    values = group.values(measure)
    return float(values.mean()) if len(values) else np.nan


def _name(key: str, value: Any) -> str:
    return str(value) if key.endswith(("label", "name")) else f"{key.rpartition('.')[2]}={value}"
