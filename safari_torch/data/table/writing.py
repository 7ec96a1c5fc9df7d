"""Writing tables in which users' text stays text."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from safari_torch.data.table.sources import PARQUET, WORKBOOKS
from safari_torch.runtime.errors import require
from safari_torch.runtime.files import atomic

FORMULA, SIGNED_NUMBER = r"^\s*[=+\-@]|^[\t\r]", r"^[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def write_table(table: pa.Table, path: Path) -> None:
    """Write Parquet, TSV or CSV by the suffix, atomically."""
    suffix = path.suffix.lower()
    require(suffix not in WORKBOOKS, f"{path}: write a .csv, .tsv or .parquet file, not a workbook")
    with atomic(path) as draft:
        if suffix in PARQUET:
            pa.parquet.write_table(table, draft)
            return
        names = _inert(pa.array(table.column_names)).to_pylist()
        safe = pa.table([_inert(column) for column in table.columns], names)
        separator = "\t" if suffix == ".tsv" else ","
        pa.csv.write_csv(safe, draft, pa.csv.WriteOptions(delimiter=separator))


def _inert(cells: pa.Array) -> pa.Array:
    """An apostrophe before text that a spreadsheet would run as a formula."""
    if not pa.types.is_string(cells.type):
        return cells
    risky = pc.and_not(*(pc.match_substring_regex(cells, p) for p in (FORMULA, SIGNED_NUMBER)))
    return pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)
