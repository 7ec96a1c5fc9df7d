"""Play every learner on every pair, and print one table: `python benchmarks/exam`."""

import argparse
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path[0] = str(Path(__file__).parents[1])

from exam import senseless  # noqa: E402
from exam.marking import COLUMNS, RANKINGS, mark, table  # noqa: E402
from exam.pairs import PAIRS  # noqa: E402

OWN_COLUMNS = {
    "budgets": ("default", "log", *RANKINGS[:3]),
    "senses": ("default", "log", "without"),
}


def main():
    parser = argparse.ArgumentParser("exam", description=__doc__)
    parser.add_argument("names", nargs="*", help="only the pairs whose names hold one of these")
    parser.add_argument("--quick", action="store_true", help="a few open pairs, with one seed")
    parser.add_argument("--sealed", action="store_true", help="add them, once defaults are frozen")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default 1 2 3; tune on 100 and up")
    parser.add_argument(
        "--columns", nargs="+", choices=[*COLUMNS, *RANKINGS, *senseless.COLUMNS, "bound"]
    )
    parser.add_argument("--settings", type=json.loads, default={}, help="""as '{"beta": 0}'""")
    parser.add_argument("--device", default="cpu", help="for our fits; all play is on the CPU")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    wanted = parser.parse_args()
    # Other learners know nothing of budgets or senses, so those pairs have tables of their own.
    kinds = {name.partition(":")[0] for name in wanted.names}
    kind = kinds.pop() if len(kinds) == 1 and kinds <= OWN_COLUMNS.keys() else None
    columns = wanted.columns or OWN_COLUMNS.get(kind, COLUMNS)
    pairs = [
        pair
        for pair in PAIRS.values()
        if (pair.quick or not wanted.quick)
        and (kind is not None or not pair.name.startswith(tuple(OWN_COLUMNS)))
        and (wanted.sealed or not pair.sealed)
        and any(name in pair.name for name in wanted.names or [""])
    ]
    seeds = wanted.seeds or ([100] if wanted.quick else [1, 2, 3])
    with ProcessPoolExecutor(wanted.jobs) as pool:
        marks = {
            pair.name: [
                pool.submit(mark, pair.name, seed, columns, wanted.settings, wanted.device)
                for seed in seeds
            ]
            for pair in pairs
        }
        print(table({name: [job.result() for job in jobs] for name, jobs in marks.items()}))


if __name__ == "__main__":
    main()
