"""How often the estimate from a log is right: `python benchmarks/estimates`."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path[0] = str(Path(__file__).parents[1])

from estimates.kinds import KINDS  # noqa: E402
from estimates.tally import tables  # noqa: E402
from estimates.trial import trial  # noqa: E402


def main():
    parser = argparse.ArgumentParser("estimates", description=__doc__)
    parser.add_argument("names", nargs="*", help="only the kinds whose names hold one of these")
    parser.add_argument("--sealed", action="store_true", help="add them, once the judge is frozen")
    parser.add_argument("--first-seed", type=int, default=1, help="tune on 100 and up")
    parser.add_argument("--rivals", type=int, default=2, help="runs of each pair that they judge")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    wanted = parser.parse_args()
    with ProcessPoolExecutor(wanted.jobs) as pool:
        jobs = {
            at: [
                pool.submit(trial, at, pair, wanted.first_seed + run, run < wanted.rivals)
                for pair in range(len(kind.pairs))
                for run in range(kind.runs)
            ]
            for at, kind in enumerate(KINDS)
            if (wanted.sealed or not kind.pairs[0].sealed)
            and any(name in kind.name for name in wanted.names or [""])
        }
        print(tables([(KINDS[at], [job.result() for job in some]) for at, some in jobs.items()]))


if __name__ == "__main__":
    main()
