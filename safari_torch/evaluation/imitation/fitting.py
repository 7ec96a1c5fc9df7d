"""A rule of a few lines, on the user's own columns, that loses little of what a policy gains."""

import math
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.scaling import Scaling
from safari_torch.embeddings.senses.senses import Senses
from safari_torch.evaluation.consulted import Consulted, consult
from safari_torch.evaluation.imitation.aims import aim_of
from safari_torch.evaluation.imitation.boxes import OPEN
from safari_torch.policies.policy import Policy
from safari_torch.policies.rules import AmountRule, LabelRule, Lines, Rule
from safari_torch.runtime.seeding import stream

ROWS, COLUMNS, CUTS = 12_000, 48, 64


def short_rule(policy: Policy, log: Trajectories, sample: Consulted | None = None) -> Rule:
    """At most eight lines that imitate `policy` in the states of `log`. Print it to read them.

    A wrong label costs what the policy's own values say. Memory, links and the crowd are not used.
    """
    sample = sample or consult(policy, log)
    luck = torch.randperm(len(sample.states), generator=stream(0, "rule"), device="cpu")[:ROWS]
    sample = Consulted(*(part[luck] for part in sample))
    columns, names = _columns(policy)
    values = torch.cat([sample.states.double(), sample.places[:, 1:2]], 1).T[columns].numpy()
    aim = aim_of(policy, sample)
    kept = _telling(values, aim.targets)
    names = [_as_flag(name, row) for name, row in zip(names, values, strict=True)]
    cuts = [_cuts(values[at], is_flag=len(names[at]) > 1) for at in kept]
    bins = np.stack(
        [np.searchsorted(x, values[at], "right") for at, x in zip(kept, cuts, strict=True)]
    )
    entries = aim.entries(bins.astype(np.uint8))

    used = sorted({column for entry in entries for column in entry.box.ranges}) or [0]
    ends = [
        [[_end(cuts[at], end) for end in entry.box.ranges.get(at, OPEN)] for at in used]
        for entry in entries
    ]
    low, high = torch.tensor(ends, dtype=torch.float64, device="cpu").unbind(-1)
    scaling, reach = _familiar(sample.states[:, : policy.n_features].double())
    lines = Lines(
        columns=sample.places.new_tensor([columns[kept[at]] for at in used]),
        names=[names[kept[at]] for at in used],
        low=low,
        high=high,
        choices=torch.from_numpy(np.stack([entry.choice for entry in entries])),
        scaling=scaling,
        reach=reach,
    )
    fields: dict[str, Any] = {name: getattr(policy, name) for name in Policy.field_names}
    types = policy.senses and policy.senses.types
    fields |= {"senses": Senses(types=types) if types else None, "lines": lines}
    if log.has_amounts:
        return AmountRule(**fields).to(policy.device)
    is_random = bool(((lines.choices > 0).sum(1) > 1).any())
    return LabelRule(**fields, fallbacks=aim.fallbacks, is_random=is_random).to(policy.device)


def _columns(policy: Policy) -> tuple[list[int], list[list[str]]]:
    """Those that a person can read, by place and by name. The step is at -1."""
    labels = policy.labels
    names = [
        [name, *words]
        for name, categories in labels.state.items()
        for words in ([[]] if categories is None else _either(categories))
    ] or [["(none)"]]
    columns, types = list(range(len(names))), policy.senses and policy.senses.types
    if types and types.copies is not None:
        owner = labels.options.get("columns", {}).get("type") or "type"
        owners = types.copies[0, [at - policy.n_features for at in types.flags]].tolist()
        columns += types.flags
        names += [[owner, *_either(list(labels.types or ()))[at]] for at in owners]
        # A type that lacks a column has a stand-in there, which a person would not know.
        shared = [*types.has[types.seen].all(0).tolist(), *[True] * len(owners)]
        columns, names = [*compress(columns, shared)], [*compress(names, shared)]
    if policy.horizon is not None:
        return [*columns, -1], [*names, ["the number of earlier steps"]]
    return columns, names


def _either(categories: list[str]) -> list[list[str]]:
    """What each one's flag means at 1 and at 0."""
    others = categories[::-1] if len(categories) == 2 else [f"not {x}" for x in categories]
    return [*map(list, zip(categories, others, strict=True))]


def _as_flag(name: list[str], values: np.ndarray) -> list[str]:
    return name if name[1:] or not np.isin(values, (0, 1)).all() else [*name, "1", "0"]


def _telling(values: np.ndarray, targets: np.ndarray) -> list[int]:
    """The columns of `values` `[columns, N]` that are most related to `targets` `[N, T]`."""
    centred = values - values.mean(1, keepdims=True)
    scores = np.abs(centred @ targets).sum(1) / centred.std(1).clip(1e-30)
    return sorted(np.argsort(-scores)[:COLUMNS].tolist())


def _cuts(values: np.ndarray, is_flag: bool) -> np.ndarray:
    """Round numbers that part the values. Like a policy's scales, they give away no logged one."""
    if is_flag:
        return np.array([0.5])
    distinct = np.unique(values)
    if len(distinct) <= CUTS and not (distinct % 1).any():
        return distinct[1:]
    marks = np.quantile(values, np.linspace(0.005, 0.995, CUTS))
    spread = (marks[-1] - marks[0]) or np.ptp(distinct) or 1.0
    places = -math.floor(math.log10(spread / (CUTS / 2)))
    places = min(places, 0) if not (distinct % 1).any() else places
    even = np.linspace(marks[0], marks[-1], CUTS)
    return np.unique([round(x, places) for x in (*marks.tolist(), *even.tolist())])


def _end(cuts: np.ndarray, end: int) -> float:
    return -math.inf if end == OPEN[0] else math.inf if end > len(cuts) else float(cuts[end - 1])


def _familiar(states: Tensor) -> tuple[Scaling, Tensor]:
    """Scales on a coarse grid, and how far from their centres a state is still familiar."""
    spread = states.std(0, correction=0)
    spread = spread.where(spread > 0, 1).log2().round().exp2()
    scaling = Scaling(centre=(4 * states.mean(0) / spread).round() * spread / 4, spread=spread)
    return scaling, 2 * scaling(states).abs().quantile(0.999, 0).ceil().clamp_min(2)
