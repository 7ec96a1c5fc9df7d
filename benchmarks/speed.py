"""Time each feature through the command, Python and the export, and print one table for each.

    python benchmarks/speed.py [SECTION ...]

Run it on an idle machine. All sections take about an hour, and 7 GB of temporary files.
"""

import argparse
import tempfile
from pathlib import Path

import exact_fit
import read_table
import speed_acting
import speed_commands
import speed_fits
import speed_simulator

SECTIONS = {
    "agents": speed_fits.by_agents,
    "episodes": speed_fits.by_episodes,
    "mapped": speed_fits.mapped,
    "peer": speed_fits.against_peer,
    "exact": exact_fit.against_gpytorch,
    "features": exact_fit.feature_errors,
    "acting": speed_acting.acting,
    "ranking": speed_acting.ranking,
    "simulator": speed_simulator.simulators,
    "tables": read_table.reading,
    "commands": speed_commands.commands,
    "sweeps": speed_commands.sweeps,
    "errors": speed_commands.errors,
    "refusals": speed_commands.refusals,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    names = parser.parse_args().sections or SECTIONS
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            rows = SECTIONS[name](Path(scratch))
            header = next(rows)
            print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
            for row in rows:
                cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
