"""`safari-report`: a run or a sweep as one HTML page."""

import argparse
from pathlib import Path

from safari_torch.cli import words
from safari_torch.runtime.runs import read_json, run_folder


@words.command
def main() -> None:
    parser = argparse.ArgumentParser("safari-report", description="Report on a run or a sweep.")
    parser.add_argument("folder", type=Path, help="a run or a sweep")
    parser.add_argument(
        "--out", type=Path, metavar="PAGE.html", help="by default FOLDER/report.html"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a file given as --out")
    arguments = parser.parse_args()
    folder = arguments.folder
    words.check_exists(folder)
    if arguments.out:
        words.check_free(
            arguments.out, arguments.overwrite, run_folder(folder), products=(".html",)
        )
    page = arguments.out or folder / "report.html"

    from safari_torch.reporting.pages import write_run_page
    from safari_torch.reporting.sweep_report import write_sweep_report

    metrics, comparison = (read_json(folder, name) for name in ("metrics.json", "comparison.json"))
    if metrics and comparison:
        write_run_page(metrics, comparison, folder.resolve().name, page)
    else:
        print(write_sweep_report(folder, page))
    print(f"wrote {page}")
