"""Measure the estimate from the log against the simulator, and print the tables.

    python benchmarks/estimates.py [--jobs 2]

The navigation and epidemic runs are those of `compare.py`, and are kept in the same way.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import mean

from cases import Case
from compare import FEWER_SEEDS, SEEDS


def cases(task, agents, qualities, episodes, seeds, **settings):
    base = Case("safari", task, agents, episodes=episodes, settings={"estimate": True, **settings})
    return [replace(base, quality=q, seed=seed) for q in qualities.split() for seed in seeds]


GROUPS = {
    "navigation": cases("navigation", 15, "random medium expert", 500, SEEDS),
    "epidemic": [
        *cases("epidemic", 30, "medium", 500, SEEDS),
        *cases("epidemic", 100, "medium", 500, SEEDS),
        *cases("epidemic", 30, "random expert mixed", 100, FEWER_SEEDS),
    ],
    "linear": cases("linear", 10, "random medium expert mixed", 200, FEWER_SEEDS),
    "fleet": cases("fleet line 6", 100, "random medium", 300, (1, 2)),
    "ongoing": [
        *cases("linear", 10, "random medium", 200, (1, 2), ongoing=True),
        *cases("epidemic", 30, "random medium", 100, (1, 2), ongoing=True),
    ],
}
RANKED = [
    Case("ranking", *task, episodes=300)
    for task in [("linear", 10), ("epidemic", 30), ("navigation", 15)]
]


def row(name, group):
    results = [case.result() | {"quality": case.quality} for case in group]
    given = [result for result in results if result["estimate"]["low"] is not None]
    for result in results:
        result["gain"] = result["return"] - result["behaviour_return"]
    holds = [r["estimate"]["low"] <= r["return"] <= r["estimate"]["high"] for r in given]
    wrong = [r["gain"] <= 0 for r in given if r["estimate"]["verdict"] == "better"]
    useful = [
        found["verdict"] == "better" and found["high"] - found["low"] < r["gain"]
        for r in results
        if r["quality"] in ("random", "medium") and r["gain"] > 0 and (found := r["estimate"])
    ]
    counts = " | ".join(f"{sum(flags)} of {len(flags)}" for flags in (holds, wrong, useful))
    seconds = mean(result["estimate_seconds"] for result in results)
    return f"| {name} | {len(results)} | {len(results) - len(given)} | {counts} | {seconds:.0f} s |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=2)
    everything = [case for group in GROUPS.values() for case in group]
    ranked = [[replace(case, seed=seed) for seed in (1, 2)] for case in RANKED]
    with ThreadPoolExecutor(parser.parse_args().jobs) as pool:
        list(pool.map(Case.result, [*everything, *(case for pair in ranked for case in pair)]))
    print("| Task | Runs | No interval | Holds | Wrong better | Better and narrow | Time |")
    for name, group in {**GROUPS, "all": everything}.items():
        print(row(name, group))
    for pair in ranked:
        print(pair[0].task, "Spearman", *(f"{case.result()['spearman']:.2f}" for case in pair))


if __name__ == "__main__":
    main()
