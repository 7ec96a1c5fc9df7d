"""A folder of runs, grouped by what was swept, with statistics over seeds."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy.stats import trim_mean

from safari_torch.reporting.keys import flatten
from safari_torch.runtime.errors import SettingError, require
from safari_torch.runtime.files import FAILURE
from safari_torch.runtime.identity import INCIDENTAL

RESAMPLES = 2000
MEASURES = ("score", "return", "estimate.value", "behaviour_return", "fit_seconds")


@dataclass
class Run:
    config: dict[str, Any]  # Flattened, as are the metrics
    metrics: dict[str, Any]


@dataclass
class Group:
    """Runs that differ in their seed alone."""

    settings: dict[str, Any]
    runs: dict[Any, Run]

    def values(self, measure: str) -> np.ndarray:
        found = (run.metrics.get(measure) for run in self.runs.values())
        return np.array([value for value in found if value is not None], float)


def interval(values: np.ndarray) -> tuple[float | None, float | None]:
    """The mean's 95% percentile bootstrap interval."""
    if len(values) < 2:
        return None, None
    means = np.random.default_rng(0).choice(values, (RESAMPLES, len(values))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return low, high


class Sweep:
    def __init__(self, folder: Path) -> None:
        self.failed: list[tuple[str, str]] = []
        self.figure: dict[str, Any] = {}
        jobs = {
            file.parent for name in ("config.yaml", FAILURE) for file in folder.glob(f"*/{name}")
        }
        jobs |= {folder} if (folder / "metrics.json").exists() else set()
        # Oldest first, so that after an edit the rerun stands for its job.
        runs = [
            run
            for job in sorted(jobs, key=lambda job: job.stat().st_mtime)
            if (run := self._read(job))
        ]
        require(bool(runs or self.failed), f"{folder} holds no runs of safari-train")
        self.keys = _swept(runs, [self.figure.get(axis) for axis in ("series", "x")])
        groups: dict[str, Group] = {}
        for run in runs:
            settings = {key: run.config.get(key) for key in self.keys}
            group = groups.setdefault(repr(settings), Group(settings, {}))
            group.runs[run.config["seed"], run.config.get("data.seed")] = run
        self.groups = sorted(
            groups.values(), key=lambda group: list(map(_order, group.settings.values()))
        )
        shared = [name for name in MEASURES if all(len(g.values(name)) for g in self.groups)]
        self.measures: list[str] = self.figure.get("y") or shared[:1]

    def table(self) -> list[dict[str, Any]]:
        """One row for each group and measure. Differences are from the first group, by seed."""
        rows = []
        for measure in dict.fromkeys([*self.measures, *self.figure.get("also", ())]):
            groups = [group for group in self.groups if len(group.values(measure))]
            for group in groups:
                values, base = group.values(measure), groups[0].runs
                pairs: list[Any] = [
                    (run.metrics.get(measure), base[seed].metrics.get(measure))
                    for seed, run in group.runs.items()
                    if seed in base and group is not groups[0]
                ]
                gaps = np.array(
                    [ours - theirs for ours, theirs in pairs if None not in (ours, theirs)]
                )
                figures = {
                    "seeds": len(values),
                    "mean": values.mean(),
                    "sd": values.std(ddof=1) if len(values) > 1 else None,
                    "iqm": trim_mean(values, 0.25),
                    **dict(zip(("low", "high"), interval(values), strict=True)),
                    "difference": gaps.mean() if len(gaps) else None,
                    **dict(zip(("difference_low", "difference_high"), interval(gaps), strict=True)),
                }
                settings = {key: "" if v is None else str(v) for key, v in group.settings.items()}
                rows.append(settings | {"measure": measure} | figures)
        return rows

    def _read(self, job: Path) -> Run | None:
        if not (job / "metrics.json").exists():
            failure = job / FAILURE
            self.failed.append(
                (job.name, failure.read_text("utf-8") if failure.exists() else "unfinished")
            )
            return None
        try:
            config = yaml.safe_load((job / "config.yaml").read_bytes())
            self.figure = config.get("figure") or self.figure
            kept = {key: value for key, value in config.items() if key not in INCIDENTAL}
            return Run(flatten(kept), flatten(json.loads((job / "metrics.json").read_bytes())))
        except (ValueError, AttributeError, yaml.YAMLError) as error:
            raise SettingError(f"the run in {job} is damaged: {error}") from error


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (np.inf, str(value))


def _swept(runs: list[Run], first: list[str | None]) -> list[str]:
    """The fewest keys that tell the runs' settings apart, names before other keys."""
    names = dict.fromkeys(key for run in runs for key in run.config)
    keys = [key for key in first if key in names]

    def kinds(chosen: list[str]) -> int:
        return len({repr([run.config.get(key) for key in chosen]) for run in runs})

    for key in sorted(names, key=lambda key: not key.endswith(("label", "name"))):
        if key not in ("seed", "data.seed") and kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    return keys
