"""One pass over a table, which keeps each used column in compact form."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safari_torch.data.agent_types import MAX_TYPES
from safari_torch.data.checks import MAX_ACTIONS
from safari_torch.data.labels import Labels
from safari_torch.data.table.keys import KeyColumn
from safari_torch.data.table.lists import spread_lists
from safari_torch.data.table.numbers import Notation, NumberColumn, looks_numeric
from safari_torch.data.table.options import TableOptions
from safari_torch.data.table.roles import PAY, Header, Roles, listed, wanted_names, with_ends
from safari_torch.data.table.sources import Source, open_table
from safari_torch.data.table.text import EMPTY, TRUTHS, Coded, TextColumn, as_text, fold
from safari_torch.runtime.errors import LogError

MAX_CATEGORIES = 500
Column = TextColumn | NumberColumn


@contextmanager
def arrow_errors() -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise LogError(f"it cannot be read as a table: {error}") from error


class Rows:
    """A table's rows, less the empty ones and those that `missing=gap` drops.

    Args:
        needed: The roles that must have a column.
        known: A policy's labels, whose state columns are then the ones read.
        roles: The roles to read; by default all.
    """

    @arrow_errors()
    def __init__(
        self,
        table: Any,
        options: TableOptions,
        needed: tuple[str, ...],
        known: Labels | None = None,
        roles: tuple[str, ...] | None = None,
    ) -> None:
        source = open_table(table, wanted_names(options.columns), options)
        self.source, columns = spread_lists(source, options.columns)
        self.header, self.known, self.is_log = Header(self.source.names), known, roles is None
        self.options = options = replace(options, columns=with_ends(self.header, columns))
        self.roles = Roles.of(self.header, options.columns, needed, only_needed=roles is not None)
        self.single = {r: at for r, at in self.roles.single.items() if roles is None or r in roles}
        self.notation = Notation(options.decimal, self.source.points_are_safe)
        self.columns: dict[int, Column] = {}
        self.unfilled: list[int] = []
        self.left_out: list[np.ndarray] = []
        self.dropped = self.count = start = 0
        for batch in self.source.batches:
            self._take(batch, start)
            start += len(batch)
        self.types: Coded | None = None
        self.lacks: dict[str, list[str]] | None = None
        if "type" in self.single and self.count:
            self._settle_types()
        if not self.count:
            reason = "every row has an empty value" if self.dropped else "it has no rows of data"
            raise LogError(reason)

    def text(self, role: str) -> TextColumn:
        parts = self.parts(role)
        return parts[0] if len(parts) == 1 else KeyColumn(parts)

    def parts(self, role: str) -> list[TextColumn]:
        """The one column that plays a role, or those of a key."""
        return [cast("TextColumn", self.columns[at]) for at in self._places(role)]

    def _places(self, role: str) -> list[int]:
        return self.roles.keys.get(role, [self.single[role]])

    def place(self, index: int, column: str | None = None) -> str:
        """Where the kept row `index` stands in the table."""
        return self._place(0, column, _among_all(np.concatenate(self.left_out), index))

    def numbering(self) -> Callable[[int], int]:
        """From a kept row's index to its number in the table, without holding on to the table."""
        return partial(
            _number, np.concatenate(self.left_out), replace(self.source, batches=iter(()))
        )

    def matched(self, column: TextColumn, labels: list[str], kind: str) -> np.ndarray:
        """The column as indices of the given `labels`."""
        codes, found = column.labelled()
        places = {fold(label): at for at, label in enumerate(labels)}
        for at, label in enumerate(found):
            if fold(label) not in places:
                raise LogError(
                    f"{self.place(int((codes == at).argmax()), column.name)}: the {kind} "
                    f"{label!r} is not in the policy's log, which has {', '.join(labels[:20])}"
                )
        return np.array([*(places[fold(label)] for label in found), EMPTY], np.int16)[codes]

    def truths(self, at: int) -> np.ndarray:
        """A true-or-false column; an empty cell is false."""
        column = self.columns[at]
        assert isinstance(column, TextColumn)
        codes, labels = column.labelled()
        for code, label in enumerate(labels):
            if fold(label) not in TRUTHS:
                place = self.place(int((codes == code).argmax()), column.name)
                raise LogError(f"{place}: {label!r} is neither true nor false")
        return np.array([*(TRUTHS[fold(label)] for label in labels), False])[codes]

    def state_columns(self) -> tuple[dict[str, list[str] | None], dict[int, Coded]]:
        """The state's labels, and the codes of its categorical columns by place."""
        names = list(self.known.state) if self.known else None
        state: dict[str, list[str] | None] = {}
        coded = {}
        for order, at in enumerate(self.roles.state):
            column = self.columns[at]
            name = names[order] if names else column.name
            if isinstance(column, TextColumn):
                labels = self.known.state[name] if self.known else None
                coded[at] = (
                    Coded(self.matched(column, labels, "category"), labels)
                    if labels
                    else column.labelled()
                )
            state[name] = coded[at].labels if at in coded else None
        return state, coded

    def fill_states(self, features: np.ndarray, slots: np.ndarray, coded: dict[int, Coded]) -> None:
        """Write each row's features into zeroed `features[slots]`, and free the columns."""
        first = 0
        for at in self.roles.state:
            if at in coded:
                codes = coded[at].codes.astype(np.int32)
                features[slots, codes.clip(0) + first] = codes != EMPTY
            else:
                self.drain(at, features[:, first], slots)
            first += len(coded[at].labels) if at in coded else 1

    def drain(self, at: int, values: np.ndarray, slots: np.ndarray) -> None:
        """Move a column of numbers into `values[slots]`, a batch at a time."""
        chunks, end = self.columns[at].chunks, len(slots)
        while chunks:
            chunk = chunks.pop()
            values[slots[end - len(chunk) : end]] = chunk
            end -= len(chunk)
        pa.default_memory_pool().release_unused()

    def _place(self, start: int, column: str | None, index: int) -> str:
        row = f"row {self.source.row_number(start + index)}"
        return row if column is None else f"column {column!r}, {row}"

    def _take(self, batch: pa.RecordBatch, start: int) -> None:
        if not len(batch):
            return
        if not self.columns:
            self._set_aside_empty_columns(batch)
            self.columns = self._choose_columns(batch)
        for at in self.unfilled:
            if not _is_blank(batch[at]).all():
                raise LogError(
                    f"column {self.header.names[at]!r} is empty in the first rows; fill it, or "
                    "leave it out with data.columns.ignore"
                )
        for at, column in self.columns.items():
            if isinstance(column, NumberColumn):
                self.notation.learn(batch[at])
        values = {
            at: column.encode(batch[at])
            if isinstance(column, TextColumn)
            else self.notation.parse(
                batch[at], partial(self._place, start, column.name), column.hint
            )
            for at, column in self.columns.items()
        }
        empty = {at: self.columns[at].is_empty(found) for at, found in values.items()}
        keep = ~self._blank(batch, np.logical_and.reduce(list(empty.values())))
        faults = self._faults(empty, keep)
        for at, fault in faults.items():
            self._refuse_empty(at, fault, partial(self._place, start, self.columns[at].name))
            self.dropped += int((keep & fault).sum())
            keep &= ~fault
        for at, found in values.items():
            self.columns[at].chunks.append(found if keep.all() else found[keep])
        self.left_out.append(start + (~keep).nonzero()[0])
        self.count += int(keep.sum())

    def _refuse_empty(self, at: int, fault: np.ndarray, place: Callable[[int], str]) -> None:
        if fault.any() and self.options.missing == "error":
            ignoring = ", or data.columns.ignore the column" * (at in self.roles.state)
            advice = f"; data.missing=gap drops such rows{ignoring}" * self.is_log
            raise LogError(f"{place(int(fault.argmax()))} is empty or NaN{advice}")

    @property
    def _amounts(self) -> list[int]:
        return self._places("action") if self.roles.has_amounts and "action" in self.single else []

    def _settle_types(self) -> None:
        """A type lacks the columns that are empty in all of its rows. Others must be filled."""
        known, column = self.known, self.text("type")
        if known is None or known.types is None:
            codes, names = column.labelled()
        else:
            names = list(known.types)
            codes = self.matched(column, names, "type")
        if len(names) > MAX_TYPES:
            raise LogError(
                f"column {column.name!r} has {len(names)} types; the limit is {MAX_TYPES}"
            )
        places, keep = self.roles.state + self._amounts, np.ones(self.count, bool)
        empty = {
            at: self.columns[at].is_empty(np.concatenate(self.columns[at].chunks)) for at in places
        }
        acts = ~np.logical_and.reduce([keep, *(empty[at] for at in self._amounts)])
        labels = [*known.state, *known.actions] if known else [self.header.names[x] for x in places]
        self.lacks = known.types if known and known.types else {name: [] for name in names}
        for at, label in zip(places, labels, strict=False):
            needed = acts if at in self._amounts else np.ones_like(acts)
            if not (known and known.types):
                for code in np.setdiff1d(codes, codes[~empty[at]]):
                    self.lacks[names[code]].append(label)
            fault = empty[at] & needed & ~np.array([label in self.lacks[x] for x in names])[codes]
            self._refuse_empty(at, fault, partial(self.place, column=self.columns[at].name))
            keep &= ~fault
        if not keep.all():
            self._drop(keep)
        self.types = Coded(codes[keep], names)

    def _drop(self, keep: np.ndarray) -> None:
        for column in self.columns.values():
            column.chunks = [np.concatenate(column.chunks)[keep]]
        before = np.concatenate(self.left_out)
        numbers = np.delete(np.arange(self.count + len(before)), before)
        self.left_out = [np.union1d(before, numbers[~keep])]
        self.dropped, self.count = self.dropped + int((~keep).sum()), int(keep.sum())

    def _set_aside_empty_columns(self, batch: pa.RecordBatch) -> None:
        if self.options.columns.state is None and "type" not in self.single:
            self.unfilled = [at for at in self.roles.state if _is_blank(batch[at]).all()]
            state = [at for at in self.roles.state if at not in self.unfilled]
            self.roles = replace(self.roles, state=state)

    @staticmethod
    def _blank(batch: pa.RecordBatch, unused: np.ndarray) -> np.ndarray:
        """The rows with nothing in any column, of those with nothing in the used ones."""
        for cells in batch.columns if unused.any() else ():
            unused &= _is_blank(cells)
        return unused

    def _faults(self, empty: dict[int, np.ndarray], kept: np.ndarray) -> dict[int, np.ndarray]:
        """By column, the empty cells that should not be. A final observation needs no action."""
        optional = self.single.get("terminated"), self.single.get("propensity")
        needed: dict[int, Any] = {at: kept for at in empty if at not in optional}
        if "action" in self.single:
            (paid,) = (role for role in PAY if role in self.single)
            actions, pay = self._places("action"), self.single[paid]
            acts = kept & ~np.logical_and.reduce([empty[at] for at in actions])
            needed |= dict.fromkeys(self.roles.legal, acts)
            needed |= dict.fromkeys(actions, acts | (kept & ~empty[pay])) | {pay: acts}
            if paid == "team_reward":  # One row of a step may carry it for all.
                del needed[pay]
        if "type" in self.single:  # Which columns a type lacks is known only at the end.
            needed |= dict.fromkeys(self.roles.state, np.False_)
            if amounts := self._amounts:
                needed |= dict.fromkeys(amounts, ~acts & kept & ~empty[pay])
        return {at: empty[at] & rows for at, rows in needed.items()}

    def _choose_columns(self, batch: pa.RecordBatch) -> dict[int, Column]:
        names, columns, has_amounts = self.header.names, {}, self.roles.has_amounts
        for role in self.single:
            is_number = role in (*PAY, "propensity") or (role == "action" and has_amounts)
            for at in self._places(role):
                columns[at] = self._numbers(at, "") if is_number else self._texts(at)
        if "action" in self.single and not has_amounts:
            at = self.single["action"]
            columns[at] = TextColumn(names[at], 4 * MAX_ACTIONS, too_many_actions(names[at]))
        columns |= {at: self._texts(at) for at in self.roles.legal}
        declared = [self.header.find(name) for name in listed(self.options.columns.categories)]
        known = list(self.known.state.values()) if self.known else None
        for order, at in enumerate(self.roles.state):
            if known[order] is None if known else at not in declared and looks_numeric(batch[at]):
                advice = "; data.columns.categories or data.columns.ignore may name the column"
                columns[at] = self._numbers(at, "" if known else advice)
            else:
                too_many = (
                    f"column {names[at]!r} is text with over {MAX_CATEGORIES} values, too many "
                    "for a category; leave it out with data.columns.ignore"
                )
                columns[at] = TextColumn(names[at], MAX_CATEGORIES, too_many)
        return columns

    def _texts(self, at: int) -> Column:
        return TextColumn(self.header.names[at])

    def _numbers(self, at: int, hint: str) -> Column:
        return NumberColumn(self.header.names[at], self.notation, hint)


def _is_blank(cells: pa.Array) -> np.ndarray:
    return pc.equal(pc.utf8_trim_whitespace(as_text(cells)), "").to_numpy(zero_copy_only=False)


def too_many_actions(column: str) -> str:
    return (
        f"column {column!r} has too many different values to be labels. If they are amounts, such "
        f"as prices or doses, set data.columns.amounts=[{column}]"
    )


def _among_all(left_out: np.ndarray, index: int) -> int:
    return index + int((left_out - np.arange(len(left_out)) <= index).sum())


def _number(left_out: np.ndarray, source: Source, index: int) -> int:
    return source.row_number(_among_all(left_out, index))
