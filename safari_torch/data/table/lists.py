"""State columns whose cells are lists of numbers, as one column for each place."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safari_torch.data.table.options import Columns
from safari_torch.data.table.roles import SINGLE, listed
from safari_torch.data.table.sources import Source
from safari_torch.data.table.text import as_text, is_list, name_key, tidy, unquoted
from safari_torch.runtime.errors import LogError

# As Python and NumPy print them
LIST_OF_NUMBERS = r"(?s)^(array\()?\[[\[\s]*(np\.\w+\()?([+-]?\.?\d|nan).*\](,\s*dtype=\w+\)|\))?$"
PUNCTUATION = r"np\.\w+|array|dtype=\w+|[\[\](),]"


def spread_lists(source: Source, columns: Columns) -> tuple[Source, Columns]:
    """The table with a state `x` of k numbers as `x_0` to `x_{k-1}`, and the roles to match."""
    batches = (batch for batch in source.batches if len(batch))
    if (first := next(batches, None)) is None:
        return replace(source, batches=()), columns
    state = set(map(name_key, listed(columns.state)))
    others = [*SINGLE, *(n for k, v in vars(columns).items() if k != "state" for n in listed(v))]
    wide: dict[int, list[str]] = {}
    for at, name in enumerate(map(tidy, source.names)):
        is_state = state & {name_key(name), name_key(f"{name}_0")} or columns.state is None
        if is_state and name_key(name) not in map(name_key, others) and _holds_lists(first[at]):
            lengths = _lengths(_items(first[at]))
            wide[at] = [f"{name}_{place}" for place in range(lengths[lengths > 0][0])]
    names = [new for at, name in enumerate(source.names) for new in wide.get(at, [name])]

    def spread() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in chain([first], batches):
            parts = [
                _places(cells, len(wide[at]), source, at, start) if at in wide else [cells]
                for at, cells in enumerate(batch.columns)
            ]
            yield pa.record_batch(list(chain(*parts)), names)
            start += len(batch)

    if columns.state is not None:
        by_key = {name_key(source.names[at]): new for at, new in wide.items()}
        named = [
            new for name in listed(columns.state) for new in by_key.get(name_key(name), [name])
        ]
        columns = replace(columns, state=named)
    return replace(source, names=names, batches=spread()), columns


def _holds_lists(cells: pa.Array) -> bool:
    kind = cells.type
    while is_list(kind):
        kind = kind.value_type
    if is_list(cells.type):
        return bool(pa.types.is_primitive(kind) and len(_items(cells).flatten()))
    # One cell is enough to rule out most columns.
    return all(map(_are_lists, (cells[:1], cells))) and bool(_lengths(_items(cells)).any())


def _are_lists(cells: pa.Array) -> bool:
    text = unquoted(as_text(cells))
    fits = pc.or_(pc.match_substring_regex(text, LIST_OF_NUMBERS), pc.equal(text, ""))
    return bool(fits.false_count == 0)


def _items(cells: pa.Array) -> pa.Array:
    """One flat list for each cell; null where it is empty."""
    if not is_list(cells.type):
        text = pc.replace_substring_regex(unquoted(as_text(cells)), PUNCTUATION, " ")
        text = pc.utf8_trim_whitespace(text)
        return pc.utf8_split_whitespace(pc.if_else(pc.equal(text, ""), None, text))
    while is_list(cells.type.value_type):
        inner, ends = cells.flatten(), np.cumsum([0, *_lengths(cells)])
        cells = pa.LargeListArray.from_arrays(
            np.cumsum([0, *_lengths(inner)])[ends], inner.flatten()
        )
    return cells


def _lengths(items: pa.Array) -> np.ndarray:
    return pc.list_value_length(items).fill_null(0).to_numpy()


def _places(cells: pa.Array, width: int, source: Source, at: int, start: int) -> list[pa.Array]:
    items, name = _items(cells), source.names[at]
    lengths = _lengths(items)
    if (wrong := (lengths != width) & (lengths > 0)).any():
        raise LogError(
            f"column {name!r}, row {source.row_number(start + int(wrong.argmax()))} lists "
            f"{lengths[wrong][0]} numbers, and others {width}; data.columns.ignore may name it"
        )
    try:
        numbers = items.flatten().cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid as error:
        raise LogError(f"column {name!r} lists something that is no number: {error}") from error
    values = np.full((width, len(cells)), np.nan)
    values[:, lengths > 0] = numbers.reshape(-1, width).T
    return list(map(pa.array, values))
