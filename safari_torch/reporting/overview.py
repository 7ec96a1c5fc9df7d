"""What a log holds, in figures and in words."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.data.checks import frame_blocks
from safari_torch.data.excerpt import excerpt
from safari_torch.data.trajectories import Trajectories
from safari_torch.reporting.text import aligned

SAMPLE, BINS, WELL_SHOWN = 1 << 19, 16, 5
PERIODS = {"hour": 1 / 24, "day": 1, "week": 7, "month": 30.4, "quarter": 91.3, "year": 365}
SHOWN_ROWS, MANY_LABELS = 40, 24


class Sample(NamedTuple):
    """Some of the logged moves."""

    states: Tensor  # [moves, features]
    actions: Tensor  # [moves], or [moves, amounts]


def bins(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's bin, and the bins' centres: the distinct values if few, else equal widths."""
    centres, found = values.double().unique(return_inverse=True)
    if len(centres) <= BINS:
        return found, centres
    low, width = centres[0], (centres[-1] - centres[0]) / BINS
    middles = low + width * (torch.arange(BINS, device=values.device) + 0.5)
    return ((values - low) / width).long().clamp(0, BINS - 1), middles


def crossed(rows: Tensor, count: int, actions: Tensor, n_actions: int) -> Tensor:
    """`[count, n_actions]`: how often each action is taken in each row."""
    return (rows * n_actions + actions).bincount(minlength=count * n_actions).view(count, -1)


def period(log: Trajectories) -> str | None:
    """A step's usual name, if the log's dates show one."""
    if log.names is None or log.is_one_step:
        return None
    from safari_torch.data.table.clock import read_stamps  # A table has loaded Arrow already.

    names = log.names()
    dates = read_stamps(names.stamps, "step", log.labels.options.get("date_format"))
    frames = names.frames[(names.frames >= 0).sum(1).argmax()]
    first, last = (frames >= 0).nonzero()[0][[0, -1]]
    if not isinstance(dates, list) or first == last:
        return None
    days = (dates[frames[last]] - dates[frames[first]]).total_seconds() / 86_400 / (last - first)
    return next((name for name, size in PERIODS.items() if abs(days / size - 1) < 0.08), None)


def reading(log: Trajectories) -> list[tuple[str, str]]:
    """How the log was read, as every run prints it."""
    size = f"{len(log)} episode{'s' * (len(log) != 1)} of up to {log.longest_episode} steps"
    kind = "ongoing" if log.ongoing else "episodic"
    counts = f"{log.n_agents} agents, {log.n_features} features, {log.labels.choices}"
    by_role: dict[str, list[str]] = {}
    for name, role in log.roles:
        by_role.setdefault(role, []).append(name or "(unnamed)")
    lines = [("log", f"{size}, {counts}; {kind}")]
    if log.is_one_step:
        counts = f"{log.n_features} features, {log.labels.choices}"
        lines = [("log", f"{len(log)} agents and one step, {counts}; one decision each")]
    if log.types is not None:
        lines.append(("  types", ", ".join(list(log.labels.types or ())[:MANY_LABELS])))
    if log.links is not None:
        kind = "fixed" if log.links.ndim == 3 else "changing"
        lines.append(("  links", f"{kind}, up to {log.links.shape[-1]} for an agent"))
    lines += [(f"  {role}", ", ".join(names)) for role, names in by_role.items()]
    if log.roles and log.n_actions > MANY_LABELS and not log.has_amounts and log.labels.numbers:
        hint = f"{log.n_actions} numbers are read as labels; for amounts, set data.columns.amounts"
        lines.append(("  note", hint))
    return lines + [("dropped", f"{log.dropped_rows} rows with gaps")] * bool(log.dropped_rows)


class Overview:
    def __init__(self, log: Trajectories) -> None:
        self.log, self.heads = log, log.heads
        self.unit = "cost" if log.labels.cost else "return"
        self.returns = (-1 if log.labels.cost else 1) * log.returns()[log.active.any(1)]
        self.note = AMOUNTS if log.has_amounts else COVERAGE

    @cached_property
    def action_counts(self) -> Tensor:
        log, counts = self.log, self.heads.new_zeros(self.log.n_actions)
        for at in frame_blocks(log.actions):
            counts += log.actions[at][log.acted[at]].bincount(minlength=log.n_actions)
        return counts

    def amounts_along(self, feature: int) -> tuple[Tensor, Tensor]:
        """A feature's visited bins, and each amount's three quantiles in them, `[k, 3, bins]`."""
        (found, centres), amounts = bins(self.sample.states[:, feature]), self.sample.actions
        levels, visited = amounts.new_tensor([0.05, 0.5, 0.95]), found.unique()
        quantiles = [amounts[found == at].quantile(levels, 0).T for at in visited]
        return centres[visited], torch.stack(quantiles, -1)

    @cached_property
    def sample(self) -> Sample:
        log, generator = excerpt(self.log, 8 * SAMPLE, None, 0), torch.Generator().manual_seed(0)
        places = log.acted.flatten().nonzero()[:, 0]
        if len(places) > SAMPLE:
            places = places[torch.randint(len(places), (SAMPLE,), generator=generator)]
        at = torch.unravel_index(places, log.acted.shape)
        return Sample(log.observations[at].double(), log.actions[at])

    def counts(self, feature: int) -> tuple[Tensor, Tensor]:
        """A feature's bins, and each action's count in each `[bins, actions]`."""
        found, centres = bins(self.sample.states[:, feature])
        return centres, crossed(found, len(centres), self.sample.actions, self.log.n_actions)

    @cached_property
    def coverage(self) -> Tensor:
        """`[actions]`: the share of the features' visited bins that show the action enough."""
        counts = torch.cat([self.counts(at)[1] for at in range(self.log.n_features)])
        return (counts[counts.any(1)] >= WELL_SHOWN).double().mean(0)

    def facts(self) -> list[tuple[str, str]]:
        log, heads, returns = self.log, self.heads[self.log.active], self.returns
        lengths, ended = log.active.sum(1), int(log.terminated.any(1).sum())
        spread = f", from {returns.min():.4g} to {returns.max():.4g}" * (len(returns) > 1)
        per = ("a step" if log.ongoing else "an episode") + " for each agent" * (
            log.rewards.ndim > 2
        )
        return [
            *reading(log),
            ("moves", f"{int(heads.sum()):,}"),
            ("steps", f"{int(lengths.min())} to {int(lengths.max())} in an episode"),
            ("true ends", f"{ended} of {len(log)} episodes"),
            ("agents by step", f"{heads.min()} to {heads.max()}, {log.head_count:.4g} on average"),
            ("rewards", "each agent's own" if log.rewards.ndim == 3 else "the team's"),
            (self.unit, f"{returns.mean():.4g} {per}{spread}"),
        ]

    def actions(self) -> list[tuple[str, ...]]:
        """A table, with its header."""
        if (bounds := self.log.labels.bounds) is not None:
            amounts = self.sample.actions
            figures = torch.stack([amounts.mean(0), amounts.std(0, correction=0)], 1).tolist()
            named = zip(self.log.labels.actions, figures, bounds, strict=True)
            return [
                ("amount", "mean", "deviation", "at least", "at most"),
                *((name, *(f"{x:.6g}" for x in (*own, *ends))) for name, own, ends in named),
            ]
        counts, total = self.action_counts.tolist(), int(self.action_counts.sum())
        rows = zip(self.log.labels.actions, counts, self.coverage.tolist(), strict=True)
        return [
            ("action", "moves", "share", "coverage"),
            *((name, f"{n:,}", f"{n / total:.1%}", f"{part:.0%}") for name, n, part in rows),
        ]

    def features(self) -> list[tuple[str, ...]]:
        """A table, with its header."""
        states = self.sample.states
        figures = torch.stack([states.amin(0), states.mean(0), states.amax(0)], 1).tolist()
        rows = zip(self.log.labels.features, figures, strict=False)
        return [
            ("feature", "lowest", "mean", "highest"),
            *((name, *(f"{value:.6g}" for value in values)) for name, values in rows),
        ]

    def text(self) -> str:
        tables = [aligned(self.facts())]
        for table in (self.actions(), self.features()):
            lines = [(row[0], "".join(f"{cell:>13}" for cell in row[1:])) for row in table]
            more = [("...", f"and {len(lines) - SHOWN_ROWS} more")] * (len(lines) > SHOWN_ROWS)
            tables.append(aligned(lines[:SHOWN_ROWS] + more))
        return "\n\n".join([*tables, self.note])


AMOUNTS = (
    "A policy stays within these bounds, and near the amounts that the log shows in like states. "
    "The page's bands hold 90% of those."
)
COVERAGE = (
    f"Coverage is the share of each feature's range where the log takes the action {WELL_SHOWN} "
    "times or more."
)
