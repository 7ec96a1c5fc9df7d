"""A table of links, with a row for each pair of agents."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safari_torch.data.checks import check_size
from safari_torch.data.naming import named_errors
from safari_torch.data.table.options import TableOptions
from safari_torch.data.table.roles import Header, listed
from safari_torch.data.table.rows import arrow_errors
from safari_torch.data.table.sources import open_table
from safari_torch.data.table.text import EMPTY, Coded, TextColumn, fold, tidy
from safari_torch.runtime.errors import LogError

ENDS = ("from", "to")


class Edges:
    """A link holds both ways. It holds in all episodes and steps, unless a column names one."""

    def __init__(self, options: TableOptions) -> None:
        self.given = options.links
        with self._named() as table, arrow_errors():
            self.source = source = open_table(table, ENDS, replace(options, sheet=None))
            header = Header(source.names)
            places = {end: header.need(end, "links need 'from' and 'to'") for end in ENDS}
            for role in ("episode", "step"):
                names = listed(getattr(options.columns, role))
                for name in (role, *names * (len(names) == 1)):
                    if (at := header.find(name)) is not None:
                        places[role] = at
            self.columns = {role: TextColumn(header.names[at]) for role, at in places.items()}
            for batch in source.batches:
                for role, column in self.columns.items():
                    column.chunks.append(column.encode(batch[places[role]]))
            if not self.columns["to"].chunks:
                raise LogError("it has no rows of data")

    @property
    def change(self) -> bool:
        return "step" in self.columns

    def padded(
        self, keys: Mapping[str, Coded], teams: np.ndarray, seats: np.ndarray, count: int
    ) -> np.ndarray:
        """`[count, n, k]`, from each agent's `keys` by role, and its place among `count` teams."""
        with self._named():
            edges = self._matched(keys)
        shared, agents = [role for role in self.columns if role not in ENDS], int(seats.max()) + 1
        places = {role: keys[role].codes.astype(np.int32) for role in ("agent", *shared)}
        seated = pa.table(places | {"team": teams, "seat": seats})
        seated = seated.group_by(seated.column_names).aggregate([])
        others = seated.select(["team", "agent", "seat"]).rename_columns(["team", "to", "other"])
        others = others.group_by(others.column_names).aggregate([])
        found = edges.join(seated, ["from", *shared], ["agent", *shared], "inner")
        found = found.join(others, ["team", "to"], join_type="inner")
        team, first, second = (
            found[name].to_numpy().astype(np.int64) for name in ("team", "seat", "other")
        )
        both = [(team * agents + x) * agents + y for x, y in ((first, second), (second, first))]
        rows, linked = np.divmod(np.unique(np.stack(both)[:, first != second]), agents)
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        most = int(ranks.max(initial=0)) + 1
        check_size(4 * count * agents * most, f"links, of which one agent has {most},")
        links = np.full((count * agents, most), EMPTY, np.int32)
        links[rows, ranks] = linked
        return links.reshape(count, agents, most)

    def _named(self) -> AbstractContextManager[Any]:
        return named_errors(self.given, "the table of links")

    def _matched(self, keys: Mapping[str, Coded]) -> pa.Table:
        """Each row that is not empty, in the codes of `keys`."""
        spelt = {role: column.raw() for role, column in self.columns.items()}
        is_used, found = np.logical_or.reduce([x.codes != EMPTY for x in spelt.values()]), {}
        for role, (codes, spellings) in spelt.items():
            kind, name = "agent" if role in ENDS else role, self.columns[role].name
            if kind not in keys:
                raise LogError(f"it has the column {name!r}, but the agents have no {kind} column")
            numbers = _places(spellings, keys[kind].labels, tidy)
            if (numbers == EMPTY).any():
                numbers = np.where(
                    numbers < 0, _places(spellings, keys[kind].labels, fold), numbers
                )
            found[role] = np.append(numbers, np.int32(EMPTY))[codes]
            if (unknown := is_used & (found[role] == EMPTY)).any():
                row = int(unknown.argmax())
                fault = (
                    "it is empty"
                    if codes[row] < 0
                    else f"there is no {kind} {spellings[codes[row]]!r}"
                )
                raise LogError(f"column {name!r}, row {self.source.row_number(row)}: {fault}")
        return pa.table(found).filter(is_used)


def numbered_links(options: TableOptions, shape: tuple[int, ...]) -> np.ndarray:
    """The links of a log of arrays, whose episodes, frames and agents are counted from 0."""
    edges, (episodes, frames, agents) = Edges(options), shape
    shape = episodes, frames if edges.change else 1, agents
    episode, frame, seat = np.indices(shape, np.int32).reshape(3, -1)
    roles = {"episode": episode, "step": frame, "agent": seat}
    keys = {role: Coded(x, [*map(str, range(x[-1] + 1))]) for role, x in roles.items()}
    links = edges.padded(keys, episode * shape[1] + frame, seat, episodes * shape[1])
    return links.reshape(*shape, -1) if edges.change else links


def _places(spellings: list[str], labels: list[str], key: Any) -> np.ndarray:
    wanted, known = (pa.array([*map(key, texts)], pa.string()) for texts in (spellings, labels))
    return pc.index_in(wanted, known).fill_null(EMPTY).to_numpy()
