"""A table of agents' steps, as `Trajectories`."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from safari_torch.data.checks import MAX_ACTIONS, check_size
from safari_torch.data.labels import Labels
from safari_torch.data.names import Names
from safari_torch.data.table.clock import read_clock
from safari_torch.data.table.edges import Edges
from safari_torch.data.table.legal import read_legal
from safari_torch.data.table.options import TableOptions
from safari_torch.data.table.roles import PAY
from safari_torch.data.table.rows import Rows, too_many_actions
from safari_torch.data.table.text import EMPTY, NUMBER, Coded, TextColumn, ranked
from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.errors import LogError, require

# Numbers are not taken as labels above this many values, if they have fractions.
MOST_FRACTIONAL_ACTIONS = 24


def read_table(
    table: Any, options: TableOptions, ongoing: bool | None, known: Labels | None = None
) -> Trajectories:
    """Read a path or a frame. With `known`, features and actions are numbered as it says."""
    keys = () if options.one_step else ("step", "agent")
    rows = Rows(table, options, (*keys, "action", paid_role(options)), known)
    return Assembly(rows).build("episode" not in rows.single if ongoing is None else ongoing)


def paid_role(options: TableOptions) -> str:
    return next((role for role in PAY if getattr(options.columns, role) is not None), "reward")


class Assembly:
    """Gives each row its slot in the arrays `[episodes, frames, agents]`."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.paid = rows, paid_role(rows.options)
        self.state, self.coded = rows.state_columns()
        self.amounts: np.ndarray | None = None
        self.actions = self._read_amounts() if rows.roles.has_amounts else self._actions()
        self.scale: list[float] | None = None
        if rows.options.one_step:
            self.slots: np.ndarray = np.arange(rows.count)
            self.shape = rows.count, 1, 1
            self._check_size("{} rows")
            return
        self.stamps = rows.text("step").raw()
        # Ids that differ in case alone are one id, unless that puts it in two places at once.
        if self._find_slots(keep_case=False) is not None:
            clash = self._find_slots(keep_case=True)
            if clash is not None:
                first, second = (self.slots == clash).nonzero()[0][:2].tolist()
                hint = "; if they are in two episodes, set data.columns.episode"
                raise LogError(
                    f"there are two rows for {self._who(first)}: {rows.place(first)} and "
                    f"{rows.place(second)}{hint * ('episode' not in rows.single)}"
                )

    def build(self, ongoing: bool) -> Trajectories:
        rows, options = self.rows, self.rows.options
        if (self.actions.codes == EMPTY).all():
            raise LogError("no row has an action")
        arrays, stored = self.arrays(), asdict(replace(options, links=None))
        is_cost, actions = self.paid == "cost", self.actions.labels
        labels = Labels(self.state, actions, is_cost, self.scale, stored, types=rows.lacks)
        log = Trajectories(
            **arrays, n_actions=len(actions), bounds=options.bounds, ongoing=ongoing, labels=labels
        )
        log.roles, log.dropped_rows = rows.roles.describe(rows.header), rows.dropped
        log.origin = partial(_origin, self.slots, self.shape, rows.numbering())
        log.names = self._names()
        return log

    def arrays(self) -> dict[str, Any]:
        """As `Trajectories` takes them."""
        rows, slots, shape = self.rows, self.slots, self.shape
        acts = self.actions.codes != EMPTY
        present, actions = self._spread(True, False), self._spread(self.actions.codes, EMPTY)
        waits = np.zeros(shape, bool)
        waits[:, :-1] = present[:, :-1] & present[:, 1:] & (actions[:, :-1] == EMPTY)
        if rows.options.missing == "gap":
            present &= ~waits
            rows.dropped += int(waits.sum())
        else:
            self._refuse(
                waits.flat[slots] if waits.any() else waits[0, 0],
                "has no action or reward, but is not that agent's last row; "
                "data.missing=gap drops such rows",
            )
        steps = shape[1] - int((actions[:, -1] == EMPTY).all())
        legal = read_legal(rows, self.actions.labels)
        if legal is not None:
            allowed = np.take_along_axis(legal, self.actions.codes[:, None], 1)[:, 0]
            self._refuse(acts & ~allowed, "takes an action that its legal column rules out")
            legal = self._spread(legal | ~legal.any(1, keepdims=True), True)
        terminated = self._terminated(actions != EMPTY, present)
        rewards = self._rewards(actions != EMPTY)
        observations = np.zeros((math.prod(shape), max(1, self._width)))
        rows.fill_states(observations, slots, self.coded)
        actions = actions if self.amounts is None else self._spread(self.amounts, np.nan)
        return {
            "observations": observations.reshape(*shape, -1),
            "actions": actions[:, :steps],
            "rewards": rewards[:, :steps],
            "present": present,
            "terminated": None if terminated is None else terminated[:, :steps],
            "legal": legal,
            "propensities": self._propensities(acts, steps),
            "types": self._types(),
            "links": self._links(),
        }

    @property
    def _width(self) -> int:
        return sum(len(labels or "x") for labels in self.state.values())

    def _names(self) -> Callable[[], Names]:
        """The ids of rows that stand alone are many, so they are sorted only when asked for."""
        rows, (episodes, frames, agents) = self.rows, self.shape
        if rows.options.one_step:
            return partial(
                _rows_names, rows.text("agent") if "agent" in rows.single else None, episodes
            )
        seats, stamps = np.full((episodes, agents), EMPTY), np.full((episodes, frames), EMPTY)
        teams, order = self.slots // agents, np.empty(episodes, np.int64)
        seats[self.episodes.codes, self.slots % agents] = self.agents.codes
        stamps.flat[teams] = self.stamps.codes
        starts = np.flatnonzero(np.diff(self.episodes.codes, prepend=EMPTY))
        order[self.episodes.codes[starts][::-1]] = starts[::-1]
        labels = self.episodes.labels * ("episode" in rows.single), self.agents.labels
        return partial(Names, *labels, self.stamps.labels, seats, stamps, order)

    def _types(self) -> np.ndarray | None:
        if self.rows.types is None:
            return None
        (codes, _), (episodes, frames, agents) = self.rows.types, self.shape
        places = self.slots // (frames * agents) * agents + self.slots % agents
        seats, firsts = np.unique(places, return_index=True)
        types = np.zeros((episodes, agents), np.int64)
        types.flat[seats] = codes[firsts]
        self._refuse(
            types.flat[places] != codes,
            "has another type than in an earlier row; list a column that changes in the state",
        )
        return types

    def _links(self) -> np.ndarray | None:
        options, (episodes, frames, agents) = self.rows.options, self.shape
        if options.links is None:
            return None
        require(not options.one_step, "data.one_step takes each row by itself, so it has no links")
        edges, keys = Edges(options), {"agent": self.agents}
        keys |= {"episode": self.episodes} if "episode" in self.rows.single else {}
        if not edges.change:
            return edges.padded(keys, self.episodes.codes, self.slots % agents, episodes)
        keys["step"] = self.rows.text("step").labelled()
        links = edges.padded(keys, self.slots // agents, self.slots % agents, episodes * frames)
        return links.reshape(*self.shape, -1)

    def _read_amounts(self) -> Coded:
        """Keep the amounts, and code a row as 0 if it has any."""
        rows, places = self.rows, self.rows.roles.keys["action"]
        self.amounts = np.empty((rows.count, len(places)))
        for column, at in zip(self.amounts.T, places, strict=True):
            rows.drain(at, column, np.arange(rows.count))
        codes = np.where(np.isnan(self.amounts).all(1), EMPTY, 0).astype(np.int8)
        return Coded(codes, [rows.header.names[at] for at in places])

    def _actions(self) -> Coded:
        column, known = self.rows.text("action"), self.rows.known
        if known is not None:
            return Coded(self.rows.matched(column, known.actions, "action"), known.actions)
        coded = column.labelled()
        texts = [label.replace(",", ".") for label in coded.labels]
        numeric = all(NUMBER.fullmatch(text) for text in texts)
        fractional = numeric and any(float(text) % 1 for text in texts)
        most = min(MOST_FRACTIONAL_ACTIONS, max(4, self.rows.count // 2))
        if len(texts) > (most if fractional else MAX_ACTIONS):
            raise LogError(too_many_actions(column.name))
        return coded

    def _find_slots(self, keep_case: bool) -> int | None:
        """Set the slots, and return one that two rows share."""
        rows, options = self.rows, self.rows.options
        self.agents = rows.text("agent").labelled(keep_case)
        self.episodes = Coded(np.zeros(rows.count, np.int8), [""])
        if "episode" in rows.single:
            self.episodes = rows.text("episode").labelled(keep_case)
        episodes, name = self.episodes.codes, rows.text("step").name
        steps, self.scale = read_clock(
            self.stamps, episodes, name, options.period, options.date_format
        )
        seats = _seats(self.episodes, self.agents)
        self.shape = len(self.episodes.labels), int(steps.max()) + 1, int(seats.max()) + 1
        self._check_size(
            "{} episodes of {} steps and {} agents",
            "; check the step column for a stray value, or set a longer data.period",
        )
        self.slots = (episodes.astype(np.int32) * self.shape[1] + steps) * self.shape[2] + seats
        if self._spread(True, False).sum() == rows.count:
            return None
        return int((np.bincount(self.slots) > 1).argmax())

    def _check_size(self, what: str, advice: str = "") -> None:
        check_size(math.prod(self.shape) * (8 * self._width + 18), what.format(*self.shape), advice)

    def _spread(self, values: Any, fill: Any) -> np.ndarray:
        values = np.asarray(values)
        spread = np.full((math.prod(self.shape), *values.shape[1:]), fill, values.dtype)
        spread[self.slots] = values
        return spread.reshape(*self.shape, *values.shape[1:])

    def _numbers(self, role: str) -> np.ndarray:
        numbers = np.full(self.shape, np.nan)
        self.rows.drain(self.rows.single[role], numbers.reshape(-1), self.slots)
        return numbers

    def _propensities(self, acts: np.ndarray, steps: int) -> np.ndarray | None:
        if "propensity" not in self.rows.single:
            return None
        chances = self._numbers("propensity")
        self._refuse(
            acts & ((chances <= 0) | (chances > 1)).flat[self.slots],
            "has a propensity that is not a chance above 0 and at most 1; if the column means "
            "something else, list it in data.columns.state or data.columns.ignore",
        )
        return chances[:, :steps]

    def _rewards(self, acted: np.ndarray) -> np.ndarray:
        rewards = self._numbers(self.paid)
        if self.paid == "team_reward":
            team = np.fmax.reduce(rewards, -1, keepdims=True)
            differs = ~np.isclose(rewards, team, rtol=1e-6, atol=0) & ~np.isnan(rewards)
            self._refuse(
                differs.flat[self.slots],
                "has another team reward than its team; for agents' own, use data.columns.reward",
            )
            self._refuse((acted & np.isnan(team)).flat[self.slots], "has an empty team reward")
            rewards = team[..., 0]
        np.nan_to_num(rewards, copy=False)
        return np.negative(rewards, out=rewards) if self.paid == "cost" else rewards

    def _terminated(self, acted: np.ndarray, present: np.ndarray) -> np.ndarray | None:
        """An episode truly ends where all who act are flagged and no one acts again."""
        if self.rows.options.one_step:
            return acted[..., 0]
        if "terminated" not in self.rows.single:
            return None
        flagged = self._spread(self.rows.truths(self.rows.single["terminated"]), False) & present
        # A flag on a final observation belongs to the action before it.
        flagged[:, :-1] |= flagged[:, 1:] & ~acted[:, 1:]
        flagged &= acted
        after = np.logical_or.accumulate(flagged, 1) & ~flagged
        after[:, 1:] |= flagged[:, :-1]
        self._refuse((after & acted).flat[self.slots], "acts after it was marked as terminated")
        active = np.asarray(acted.any(-1))
        is_last = active[:, ::-1].cumsum(1)[:, ::-1] == 1
        return is_last & active & (flagged == acted).all(-1)

    def _who(self, row: int) -> str:
        if self.rows.options.one_step:
            return "it"
        agent, episode, step = (
            coded.labels[coded.codes[row]] for coded in (self.agents, self.episodes, self.stamps)
        )
        return f"agent {agent!r} at step {step!r}" + f" of episode {episode!r}" * bool(episode)

    def _refuse(self, bad: np.ndarray, fault: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            raise LogError(f"{self.rows.place(row)}: {self._who(row)} {fault}")


def _rows_names(ids: TextColumn | None, count: int) -> Names:
    codes, labels = ids.labelled() if ids else (np.full(count, EMPTY), [])
    return Names([], labels, [], codes[:, None], np.full((count, 1), EMPTY), np.arange(count))


def _origin(
    slots: np.ndarray,
    shape: tuple[int, int, int],
    number: Callable[[int], int],
    episode: int,
    step: int,
    agent: int | None,
) -> str:
    """The row of a move, or the first row of a team's step."""
    team = episode * shape[1] + step
    found = slots // shape[2] == team if agent is None else slots == team * shape[2] + agent
    return f"row {number(int(found.argmax()))}"


def _seats(episodes: Coded, agents: Coded) -> np.ndarray:
    """Each row's agent, numbered within its episode, as episodes may not share their ids."""
    if len(episodes.labels) == 1:
        return agents.codes
    keys = episodes.codes.astype(np.int64) * len(agents.labels) + agents.codes
    pairs, rows = ranked(keys)
    owners = pairs // len(agents.labels)
    seats = (np.arange(len(pairs)) - np.searchsorted(owners, owners)).astype(np.int32)
    return seats[rows]
