"""A sweep as a table, figures and a page."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from safari_torch.data.table.writing import write_table
from safari_torch.reporting import charts
from safari_torch.reporting.figures import Figure
from safari_torch.reporting.pages import write_page
from safari_torch.reporting.sweep import Sweep
from safari_torch.reporting.text import printable
from safari_torch.runtime.files import atomic

HEIGHT = 4.2


def write_sweep_report(folder: Path, page: Path) -> str:
    """Write `page`, and `report.csv` and `report_*.png` into `folder`. Returns it as text."""
    sweep = Sweep(folder)
    rows, pictures, notes = sweep.table(), [], []
    if rows:
        write_table(pa.Table.from_pylist(rows), folder / "report.csv")
        figure = Figure(sweep)
        for name, draw in figure.panels().items():
            pictures.append((name, charts.chart(draw, height=HEIGHT)))
            with atomic(folder / f"report_{name}.png") as draft:
                draft.write_bytes(charts.render(draw, "png", height=HEIGHT))
        notes = [f"log-log slope of {name}: {slope:.2f}" for name, slope in figure.slopes.items()]
    cells = [
        list(next(iter(rows), ())),
        *([_cell(value) for value in row.values()] for row in rows),
    ]
    write_page(
        "sweep.html",
        page,
        title=folder.resolve().name,
        rows=cells,
        pictures=pictures,
        failed=sweep.failed,
    )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells]
    notes += [f"failed: {name}: {why.strip()}" for name, why in sweep.failed]
    return "\n".join(map(printable, lines + notes))


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
