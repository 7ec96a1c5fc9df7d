"""Files and frames as batches of Arrow columns."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from safari_torch.data.table.options import TableOptions
from safari_torch.data.table.text import name_key
from safari_torch.runtime.errors import LogError, import_extra

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SEPARATORS = ",;\t|"
ROWS_ABOVE_HEADER, HEAD_CHARACTERS = 100, 1 << 20
BYTES_PER_BATCH, ROWS_PER_BATCH = 1 << 21, 1 << 16


@dataclass
class Source:
    """A table's header, and its rows in batches. `first_row` is as the user would count it."""

    names: list[str]
    batches: Iterable[pa.RecordBatch]
    first_row: int = 1
    # Beside semicolons, 1.234 may well mean more than a thousand.
    points_are_safe: bool = True
    skipped: list[int] = field(default_factory=list)

    def row_number(self, index: int) -> int:
        number = self.first_row + index
        for skipped in self.skipped:
            number += skipped <= number
        return number


def open_table(table: Any, wanted: Sequence[str], options: TableOptions) -> Source:
    """Open a path or a frame. The header is the row that holds most of the `wanted` names."""
    keys = set(map(name_key, wanted))
    if not isinstance(table, Path):
        return _open_frame(table)
    if table.is_dir():
        return _open_parts(table)
    if table.suffix.lower() in WORKBOOKS:
        return _open_workbook(table, keys, options.sheet)
    if table.suffix.lower() in PARQUET:
        file = pa.parquet.ParquetFile(table, pre_buffer=False, buffer_size=BYTES_PER_BATCH)
        return Source(file.schema_arrow.names, file.iter_batches(ROWS_PER_BATCH))
    return _open_text(table, keys, options.encoding)


def _open_parts(folder: Path) -> Source:
    """Folders named like `year=2024` give a column, as Spark and pandas write them."""
    from pyarrow import dataset

    parts = dataset.dataset(folder, format="parquet", partitioning="hive")
    schemas = [part.physical_schema for part in parts.get_fragments()]
    for file, schema in zip(parts.files, schemas, strict=True):
        if odd := set(schema.names) ^ set(schemas[0].names):
            raise LogError(f"only one of {parts.files[0]} and {file} has the column {min(odd)!r}")
    schema = pa.unify_schemas([parts.schema, *schemas], promote_options="permissive")
    batches = dataset.dataset(folder, schema, "parquet", partitioning="hive").to_batches(
        batch_size=ROWS_PER_BATCH, use_threads=False
    )
    return Source(schema.names, batches)


def _merit(cells: Sequence[Any], keys: set[str]) -> tuple[int, int]:
    return len(keys & {name_key(cell) for cell in cells}), sum(cell != "" for cell in cells)


def _open_frame(frame: Any) -> Source:
    if type(frame).__module__.startswith("pandas"):
        frame = frame.reset_index(drop=not any(frame.index.names) or frame.index.name in frame)
        mixed = {
            name: "string"
            for name, cells in frame.items()
            if cells.dtype == "object" and not _starts_with_array(cells)
        }
        frame = pa.Table.from_pandas(frame.astype(mixed), preserve_index=False)
    table = pa.table(frame)
    return Source(table.column_names, table.to_batches(ROWS_PER_BATCH))


def _starts_with_array(cells: Any) -> bool:
    return any(isinstance(cell, np.ndarray) and cell.ndim == 1 for cell in cells.dropna()[:1])


def _open_text(file: Path, keys: set[str], encoding: str) -> Source:
    try:
        # Arrow undoes any compression that the name shows.
        with io.TextIOWrapper(pa.input_stream(file), encoding, newline="") as handle:
            head = handle.read(HEAD_CHARACTERS).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise LogError(
            f"it is not {encoding} text ({error}); set data.encoding, as in cp1252 or utf-16"
        ) from error
    lines = list(islice(io.StringIO(head, newline=""), ROWS_ABOVE_HEADER))
    if not head.strip():
        raise LogError("it is empty")

    def header(at: int, separator: str) -> tuple[list[str], int, str]:
        """The cells of the row that starts on a line, and the line on which it ends."""
        reader = csv.reader(lines[at:], delimiter=separator, skipinitialspace=True, strict=True)
        try:
            return next(reader), at + reader.line_num, separator
        except csv.Error:  # A stray quote, which must not swallow the lines below
            reader = csv.reader([lines[at]], delimiter=separator, skipinitialspace=True)
            return next(reader), at + 1, separator

    candidates = [header(at, separator) for at in range(len(lines)) for separator in SEPARATORS]
    names, end, separator = max(candidates, key=lambda found: _merit(found[0], keys))
    source = Source(names, (), end + 1, points_are_safe=separator != ";")
    source.batches = _text_batches(file, source, separator, encoding)
    return source


def _text_batches(
    file: Path, source: Source, separator: str, encoding: str
) -> Iterator[pa.RecordBatch]:
    places, faults = [str(at) for at in range(len(source.names))], []

    def on_ragged(row: Any) -> str:
        if row.text.strip(f" \t{separator}"):
            faults.append(row)
            return "error"
        source.skipped.append(row.number)
        return "skip"

    try:
        yield from pa.csv.open_csv(
            file,
            pa.csv.ReadOptions(
                use_threads=False,
                block_size=BYTES_PER_BATCH,
                skip_rows=source.first_row - 1,
                column_names=places,
                encoding=encoding,
            ),
            pa.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if faults:
            raise LogError(
                f"row {faults[0].number} has {faults[0].actual_columns} values, but the header "
                f"has {len(places)}: {faults[0].text[:80]!r}"
            ) from error
        if "UTF8" in str(error):
            raise LogError(f"it is not {encoding} text ({error}); set data.encoding") from error
        if "Empty CSV" not in str(error) and "skip initial" not in str(error):
            raise


def _open_workbook(file: Path, keys: set[str], sheet: str | None) -> Source:
    calamine = import_extra("python_calamine", "excel")
    try:
        with file.open("rb") as handle:
            book = calamine.CalamineWorkbook.from_filelike(handle)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for name in book.sheet_names
            if sheet is None or name_key(name) == name_key(sheet)
        }
    except calamine.CalamineError as error:
        raise LogError(f"it is damaged or not a workbook ({error})") from error
    headers = {
        name: max(
            ((_merit(row, keys), -at) for at, row in enumerate(rows[:ROWS_ABOVE_HEADER])),
        )
        for name, rows in sheets.items()
        if rows
    }
    most = max((merit[0] for merit, _ in headers.values()), default=0)
    fitting = [name for name, (merit, _) in headers.items() if merit[0] == most]
    if not fitting or (len(fitting) > 1 and most):
        raise LogError(f"set data.sheet to the one with the log, of {', '.join(book.sheet_names)}")
    rows, at = sheets[fitting[0]], -headers[fitting[0]][1]
    columns = [pa.array(map(str, cells), pa.string()) for cells in zip(*rows[at:], strict=True)]
    names = [column[0].as_py() for column in columns]
    return Source(names, [pa.record_batch([column[1:] for column in columns], names)], at + 2)
