"""Run the default learner, our baselines and d3rlpy on the same logs, and print the tables.

    python benchmarks/compare.py [TABLE ...] [--jobs 2] [--stored]

Each case runs on one thread and is kept under runs/benchmarks, so a rerun does only what is
missing; empty that folder after changing a learner. d3rlpy is installed on first use.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from cases import Case, install_peer
from peers import GRIDS, tuned

SEEDS, FEWER_SEEDS = (1, 2, 3, 4, 5), (1, 2, 3)
LOGS = {quality: {"quality": quality} for quality in ("random", "medium", "expert")}
EPIDEMICS = {f"{agents} agents": {"task": "epidemic", "agents": agents} for agents in (30, 100)}
OURS = {"safari": Case("safari")}
ESTIMATED = {"safari": Case("safari", settings={"estimate": True})}
BASELINES = {
    "our BC": Case("bc"),
    "our CQL, team": Case("cql"),
    "our CQL, independent": Case("cql", settings={"team": False}),
}
PEERS = {name: Case(name) for name in GRIDS["navigation"]}
ABLATIONS = {
    "nothing removed": {},
    "no Γ": {"beta": 0.0},
    "no prior": {"prior_weight": 0.0},
    "no Γ, no prior": {"beta": 0.0, "prior_weight": 0.0},
    "no mean field": {"mean_field": False},
    "fixed kernel": {"kernel": "rbf"},
    "no control variate": {"control_variate": False},
}
FLEETS = {
    f"{layout}, {agents} vehicles": {"task": f"fleet {layout}", "agents": agents}
    for layout, agents in [("line 6", 100), ("ring 8", 1000), ("grid 25", 100), ("grid 25", 1000)]
}
FURTHER = {
    "orchard": {"task": "orchard", "agents": 20},
    "charging": {"task": "charging", "agents": 40, "quality": "random"},
}


def variants(**settings):
    return {name: Case("safari", settings=changes) for name, changes in settings.items()}


# Each table is rows of learners, columns of logs, and seeds.
TABLES = {
    "navigation": (ESTIMATED | PEERS, LOGS, SEEDS),
    "baselines": (BASELINES, LOGS, (1, 2)),
    "agents": (OURS, {f"{agents} agents": {"agents": agents} for agents in (30, 100)}, SEEDS),
    "epidemic": (ESTIMATED, EPIDEMICS, SEEDS),
    "epidemic-peers": (BASELINES | PEERS, EPIDEMICS, (1, 3)),
    "fleet": (OURS, FLEETS, SEEDS),
    "herding": (
        {name: BASELINES[name] for name in list(BASELINES)[:2]} | PEERS,
        dict([next(iter(FLEETS.items()))]),
        (1, 2),
    ),
    "data": (
        {"100 episodes": Case("safari", episodes=100)},
        {q: LOGS[q] for q in ("random", "medium")},
        SEEDS,
    ),
    "time": (variants(quick={"effort": 0.15}), LOGS, SEEDS),
    "linear": (
        {
            f"β = {beta}": Case("paper", "linear", 10, settings={"kernel": "linear", "beta": beta})
            for beta in (1.0, 0.0)
        },
        {f"medium, {count}": {"episodes": count} for count in (30, 100, 1000)}
        | {"expert, 100": {"quality": "expert", "episodes": 100}},
        FEWER_SEEDS,
    ),
    "pessimism": (
        variants(**{name: ABLATIONS[name] for name in list(ABLATIONS)[:4]}),
        {
            "linear, 10 expert episodes": {
                "task": "linear",
                "agents": 10,
                "quality": "expert",
                "episodes": 10,
            },
            "epidemic, 50 expert episodes": {
                "task": "epidemic",
                "agents": 30,
                "quality": "expert",
                "episodes": 50,
            },
        },
        FEWER_SEEDS,
    ),
    "further": (OURS | variants(disguised={"disguised": True}), FURTHER, (1, 2)),
    "ablation": (
        variants(**{name: {"effort": 0.2, **changes} for name, changes in ABLATIONS.items()}),
        LOGS,
        FEWER_SEEDS,
    ),
}


def cell_cases(row, column, seeds):
    case = replace(row, **column)
    if case.learner in PEERS:
        case = replace(case, settings=tuned(case.learner, case.task, case.agents, case.quality))
    return [replace(case, seed=seed) for seed in seeds]


def summary(cases):
    """Mean ± standard deviation of the score or the exact sub-optimality, and the fit's time."""
    results = [case.result() for case in cases if case.path.exists()]
    if len(results) < 2:
        return "not run"
    exact = results[0]["reference"] == "optimal"
    key, digits = ("suboptimality", 3) if exact else ("score", 1)

    def spread(name):
        values = [result[name] for result in results]
        return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"

    text = f"{spread(key)} ({statistics.mean(r['fit_seconds'] for r in results):.0f} s)"
    if len(results) < len(cases):
        text += f", {len(results)} seeds"
    if "score_with_100" in results[0]:
        text += f"; played with 100 agents, {spread('score_with_100')}"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--stored", action="store_true", help="run only the peers' tuning")
    options = parser.parse_args()
    install_peer()
    for name in options.tables or TABLES:
        rows, columns, seeds = TABLES[name]
        print(f"\n| {name} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
        for label, row in rows.items():
            cells = [cell_cases(row, column, seeds) for column in columns.values()]
            if not options.stored:
                with ThreadPoolExecutor(options.jobs) as pool:
                    list(pool.map(Case.result, [case for cell in cells for case in cell]))
            print(f"| {label} | {' | '.join(map(summary, cells))} |", flush=True)


if __name__ == "__main__":
    main()
