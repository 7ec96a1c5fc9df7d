"""The runs' counts, as Markdown."""

from collections import defaultdict

import numpy as np

HEADER = ("Kind of log", "Runs", "Intervals", "Hold the truth", "Gains found", "Wrongly better")


def tables(results):
    """`results` holds each kind with its runs."""
    rows, every = [HEADER, ["---"] * len(HEADER)], [run for _, runs in results for run in runs]
    for sealed, name in enumerate(("**Open**", "**Sealed**")):
        some = [(kind, runs) for kind, runs in results if kind.pairs[0].sealed == sealed]
        rows += [_counts(kind.name, runs) for kind, runs in some]
        rows += [_counts(name, [run for _, runs in some for run in runs])] if some else []
    rows.append(_counts("**All**", every))
    lines = [_power(every), _errors(every), _cost("all logs", every)]
    lines += [
        _cost("tables", [x for kind, runs in results if kind.pairs[0].is_table for x in runs])
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + "\n\n" + "\n".join(lines)


def _counts(name, runs):
    bounded = [run for run in runs if run["gain"] is not None]
    held = sum(run["gain_low"] <= run["truth"] <= run["gain_high"] for run in bounded)
    cells = [name, str(len(runs)), str(len(bounded)), f"{held / max(1, len(bounded)):.0%}"]
    for is_real in (True, False):
        said = [run["verdict"] == "better" for run in runs if (run["truth"] > 0) == is_real]
        cells.append(f"{sum(said)} of {len(said)}" if said else "")
    return cells


def _power(runs):
    runs = [run for run in runs if "two-way" in run]
    rules = {
        "Our verdict": lambda run: run["verdict"] == "better",
        "The regression, once a test shows that actions matter,": lambda run: all(run["two-way"]),
        "The regression alone": lambda run: run["two-way"][0],
    }
    real = sum(run["truth"] > 0 for run in runs)
    lines = [f"A two-way regression is valid in {len(runs)} runs, with {real} real gains."]
    for name, says in rules.items():
        found = [run["truth"] > 0 for run in runs if says(run)]
        lines.append(f"{name} finds {sum(found)}, and {len(found) - sum(found)} false ones.")
    return "\n".join(lines)


def _errors(runs):
    """Errors have each pair's own units, so it is their ratios that are summed up."""
    by_pair = defaultdict(list)
    for run in runs:
        if "FQE" in run and run["gain"] is not None:
            by_pair[run["pair"]].append([abs(run[x] - run["truth"]) for x in ("gain", "FQE", "IS")])
    if not by_pair:
        return ""
    errors = np.array([np.mean(some, 0) for some in by_pair.values()]).clip(1e-9)
    ratios = errors[:, :1] / errors[:, 1:]
    return "\n".join(
        f"Our error is {np.median(some):.2f} times {name}'s in the median of {len(some)} pairs, "
        f"and larger in {(some > 1).sum()}."
        for name, some in zip(("FQE", "importance sampling"), ratios.T, strict=True)
    )


def _cost(name, runs):
    seconds, fit = (sum(run[key] for run in runs) for key in ("seconds", "fit"))
    return f"On {name}, the estimate takes {seconds / (fit or 1):.2f} times as long as the fit."
