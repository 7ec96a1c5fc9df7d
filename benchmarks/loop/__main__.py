"""From a log round to a better log: `python benchmarks/loop trials`, `exploring` or `rules`."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path[0] = str(Path(__file__).parents[1])

from loop import exploring, rules, trials  # noqa: E402

PARTS = {"trials": trials, "exploring": exploring, "rules": rules}


def main():
    parser = argparse.ArgumentParser("loop", description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("names", nargs="*", help="only the pairs whose names hold one of these")
    parser.add_argument("--seeds", type=int, nargs="+", help="tune on 100 and up")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    wanted = parser.parse_args()
    part = PARTS[wanted.part]
    with ProcessPoolExecutor(wanted.jobs) as pool:
        jobs = {
            name: [pool.submit(part.run, name, seed) for seed in wanted.seeds or part.SEEDS]
            for name in part.PAIRS
            if any(word in name for word in wanted.names or [""])
        }
        header, *rows = part.table({name: [job.result() for job in x] for name, x in jobs.items()})
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
