"""Scores, and the exam's table."""

import sys

import numpy as np
from scipy.stats import trim_mean

from exam import ours, peer, rankings, senseless
from exam.pairs import PAIRS
from exam.sitting import Sitting

COLUMNS = ("default", "log", "cloning", "CQL", "d3rlpy")
PEERS = ("cloning", "CQL", "d3rlpy")
RANKINGS = ("Whittle", "uplift", "top-k of Q", "fixed order")  # For pairs with a budget


def mark(name, seed, columns, settings, device):
    """Each column's result on one pair at one seed, with its score. For amounts, CQL is TD3+BC."""
    sitting, marks = Sitting(PAIRS[name], seed), {}
    for column in columns:
        if column == "log":
            found = {"return": sitting.yardsticks["log"]}
        elif column in RANKINGS:
            found = rankings.result(sitting, column)
        elif column in senseless.COLUMNS:
            found = senseless.result(sitting, column)
        elif column == "bound":
            found = {"return": sitting.task.upper_bound()}
        elif column == "d3rlpy":
            found = peer.result(sitting)
        else:
            own = settings if column == "default" else {}
            learner = "TD3+BC" if column == "CQL" and sitting.task.space else column
            found = ours.result(sitting, learner, device=device, **own)
        marks[column] = found | {"score": sitting.score(found["return"])}
    print(name, seed, *(f"{found['score']:.1f}" for found in marks.values()), file=sys.stderr)
    return marks


def table(marks):
    """Markdown, from each pair's list of marks. Open and sealed pairs are summed up apart."""
    columns = list(next(iter(marks.values()))[0])
    rows = [["Pair", *columns, "Fit"], ["---"] * (len(columns) + 2)]
    for sealed, kind in enumerate(("Open", "Sealed")):
        means = []
        for name, seeds in marks.items():
            if PAIRS[name].sealed == sealed:
                scores = np.array([[seed[column]["score"] for column in columns] for seed in seeds])
                means.append(dict(zip(columns, scores.mean(0), strict=True)))
                rows.append([name + " †" * _warned(seeds), *map(_cell, scores.T), _time(seeds)])
        if means:
            middles = (trim_mean([mean[column] for mean in means], 0.25) for column in columns)
            cells = (f"**{middle:.1f}**" for middle in middles)
            rows.append([f"**{kind} pairs, interquartile mean**", *cells, ""])
        if means and {"default", *PEERS} <= set(columns):
            rows.append([f"**{kind} pairs, gap closed**", _closed(means), *[""] * len(columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + _tables(marks) + _slowdown(marks)


def _tables(marks):
    """How the default learner did on the ongoing tables, log by log."""
    seeds = [seed for name, seeds in marks.items() if PAIRS[name].is_table for seed in seeds]
    scores = np.array([seed["default"]["score"] for seed in seeds if "default" in seed])
    if not len(scores):
        return ""
    return (
        f"\n\nOngoing tables: a gain in {(scores > 0).sum()} of {len(scores)} logs, "
        f"and {scores.clip(max=100).mean():.1f}% of the reference's, counting none above 100%."
    )


def _slowdown(marks):
    """The most that an idle sense lengthened a pair's fits."""
    ratios = [
        np.mean([seed[column]["times"] for seed in seeds])
        for seeds in marks.values()
        for column in seeds[0]
        if column.startswith("idle")
    ]
    return f"\n\nAn idle sense takes at most {max(ratios):.2f} times as long." if ratios else ""


def _cell(scores):
    return f"{scores.mean():.1f}" + (f" ± {scores.std(ddof=1):.1f}" if len(scores) > 1 else "")


def _warned(seeds):
    """Whether every run said that the log's own policy cannot be learned from the log."""
    notes = (seed.get("default", {}).get("notes", []) for seed in seeds)
    return all(any("cannot be learned" in note for note in some) for some in notes)


def _time(seeds):
    seconds = [seed["default"]["seconds"] for seed in seeds if "default" in seed]
    return f"{np.mean(seconds):.1f} s" if seconds else ""


def _closed(means):
    """The share of the gap from each pair's best peer to 100, between interquartile means."""
    best = trim_mean([max(mean[column] for column in PEERS) for mean in means], 0.25)
    default = trim_mean([mean["default"] for mean in means], 0.25)
    return f"**{(default - best) / (100 - best):.0%}** from {best:.1f}"
