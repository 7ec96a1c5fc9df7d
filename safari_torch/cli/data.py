"""`safari-data`: say what a log holds and how it was read, and convert it."""

import argparse
from pathlib import Path

from safari_torch.cli import words
from safari_torch.runtime.errors import require


@words.command
def main() -> None:
    parser = argparse.ArgumentParser(
        "safari-data",
        description="Say what a log holds and how it was read.",
        epilog=words.TABLE_HELP,
    )
    parser.add_argument("path", type=Path, help="a log in any format")
    parser.add_argument("--plots", type=Path, metavar="PAGE.html", help="write a page with plots")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="LOG.npz",
        help="convert it; without .npz, to a folder of arrays",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that exist")
    arguments, settings = words.parse(parser)
    options = words.reader_options(settings)
    words.check_exists(arguments.path)
    outputs = list(filter(None, (arguments.out, arguments.plots)))
    require(len(set(outputs)) == len(outputs), "--out and --plots name the same file")
    inputs = arguments.path, *words.named_files(options)
    for output in outputs:
        words.check_free(output, arguments.overwrite, *inputs, products=(".html", ".npz"))

    from safari_torch.data.load import load_trajectories  # Loads torch, which takes seconds.
    from safari_torch.reporting.overview import Overview

    log = load_trajectories(arguments.path, **options)
    overview = Overview(log)
    print(overview.text())
    if arguments.out:
        log.save(arguments.out)
    if arguments.plots:
        from safari_torch.reporting.pages import write_log_page

        write_log_page(overview, arguments.path.name, arguments.plots)
    print(
        "\n"
        + ("\n".join(f"wrote {output}" for output in outputs) or "For plots, add --plots PAGE.html")
    )
