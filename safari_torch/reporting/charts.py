"""Charts as SVG pictures for a page. Users' text is never read as mathematics or markup."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from safari_torch.reporting.text import printable

STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-12, 12),
}
MOST_NAMED, MOST_AMOUNTS, LONGEST_LABEL = 10, 3, 40


def short(text: str, most: int = LONGEST_LABEL) -> str:
    return printable(text if len(text) <= most else f"{text[: most - 1]}…")


def chart(draw: Callable[..., object], panels: int = 1, height: float = 2.6) -> str:
    """A data URI of what `draw` puts on `panels` axes side by side."""
    encoded = base64.b64encode(render(draw, "svg", panels, height)).decode()
    return f"data:image/svg+xml;base64,{encoded}"


def render(draw: Callable[..., object], kind: str, panels: int = 1, height: float = 2.6) -> bytes:
    """An `svg` or `png` file."""
    # In a page the browser draws the letters, so glyphs that matplotlib lacks do not matter.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(min(9.5, 5.5 * panels), height), layout="constrained")
        draw(*figure.subplots(1, panels, squeeze=False)[0])
        encoded = io.BytesIO()
        figure.savefig(
            encoded, format=kind, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return encoded.getvalue()


def stack(axes: Axes, centres: Any, heights: Any, name: str, title: str) -> None:
    """Bars of `heights` `[centres, actions]`, one colour an action."""
    heights, width = np.asarray(heights), 0.9 * min(np.diff(centres), default=1)
    for at, bottom in enumerate((heights.cumsum(1) - heights).T):
        axes.bar(centres, heights[:, at], width, bottom, color=f"C{at % 10}")
    axes.set(xlabel=short(name), title=title)
    axes.locator_params("x", nbins=5)
    if len(centres) <= 3:
        axes.set_xticks(centres)


def name_actions(axes: Axes, actions: Sequence[str]) -> None:
    bars: Any = axes.containers[:MOST_NAMED]
    labels = [short(action) for action in actions[: len(bars)]]
    axes.figure.legend(bars, labels, loc="outside lower center", ncols=5, frameon=False)


def profile_chart(profile: dict[str, Any], actions: Sequence[str]) -> str:
    """The log's actions, the policy's and its uncertainty, along one feature."""

    def draw(logged: Axes, chosen: Axes, doubt: Axes) -> None:
        centres, name = profile["centres"], profile["name"]
        for axes, key, title in ((logged, "logged", "The log"), (chosen, "policy", "The policy")):
            stack(axes, centres, profile[key], name, title)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        _draw_doubt(doubt, profile)
        name_actions(logged, actions)

    return chart(draw, 3)


def amounts_chart(profile: dict[str, Any], names: Sequence[str]) -> str:
    """As `profile_chart`, with the mean of each of the first amounts."""

    def draw(*panels: Axes) -> None:
        for at, axes in enumerate(panels[:-1]):
            for key, label, colour in (("logged", "log", "#444"), ("policy", "policy", "C0")):
                means = np.array(profile[key])[:, at]
                axes.plot(profile["centres"], means, "o-", color=colour, markersize=3, label=label)
            axes.set(xlabel=short(profile["name"]), title=short(names[at]))
            axes.locator_params("x", nbins=5)
        panels[0].legend(frameon=False)
        _draw_doubt(panels[-1], profile)

    return chart(draw, min(len(names), MOST_AMOUNTS) + 1)


def _draw_doubt(axes: Axes, profile: dict[str, Any]) -> None:
    axes.plot(profile["centres"], profile["uncertainty"], "o-", color="#444", markersize=3)
    axes.set(xlabel=short(profile["name"]), title="Uncertainty", ylim=(0, None))
    axes.locator_params("x", nbins=5)


def budget_chart(curve: dict[str, Any], sign: int, unit: str) -> str:
    """The change from the log, with its interval, against one limit."""

    def draw(axes: Axes) -> None:
        sizes, gains, low, high = (
            np.array([point[key] for point in curve["points"]])
            for key in ("size", "gain", "low", "high")
        )
        axes.fill_between(sizes, sign * low, sign * high, alpha=0.25)
        axes.plot(sizes, sign * gains, "o-", markersize=4)
        axes.axhline(0, color="#444", linewidth=1)
        axes.axvline(curve["size"], color="#444", linestyle=":", linewidth=1)
        axes.set(xlabel=f"{short(curve['limit'])}, at each step", ylabel=unit, xticks=sizes)
        if curve["is_share"]:
            axes.xaxis.set_major_formatter(PercentFormatter(1))

    return chart(draw)
