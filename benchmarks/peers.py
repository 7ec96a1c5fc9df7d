"""The peers' tuning: each learner's grid is scored on the simulator, for each log."""

from cases import Case

TUNING_SEED, TUNING_SECONDS = 100, 20
# At least the default learner's own time, by task and number of agents.
SECONDS = {
    ("navigation", 15): 70,
    ("navigation", 30): 90,
    ("navigation", 100): 120,
    ("epidemic", 30): 30,
    ("epidemic", 100): 30,
    ("fleet line 6", 100): 45,
}
GRIDS = {
    "navigation": {
        "d3rlpy-bc": [{"learning_rate": 1e-3}],
        "d3rlpy-cql": [
            {"alpha": 0.03},
            {"alpha": 0.3},
            {"alpha": 1.0},
            {"alpha": 3.0},
            {"alpha": 0.1, "gamma": 0.7},
        ],
        "d3rlpy-bcq": [
            {"action_flexibility": 0.3},
            {"action_flexibility": 0.7},
            {"action_flexibility": 0.5, "gamma": 0.7},
        ],
    },
    "epidemic": {
        "d3rlpy-bc": [{"learning_rate": 1e-3, "crowd": True}],
        "d3rlpy-cql": [
            {"alpha": alpha, "gamma": gamma, "crowd": True}
            for alpha, gamma in [(0.03, 0.9), (0.03, 0.98), (0.3, 0.98)]
        ],
        "d3rlpy-bcq": [
            {"action_flexibility": 0.1, "gamma": gamma, "crowd": True} for gamma in (0.9, 0.98)
        ],
    },
    "fleet line 6": {
        "d3rlpy-bc": [{"learning_rate": 1e-3, "crowd": True, "clock": True}],
        "d3rlpy-cql": [{"alpha": alpha, "crowd": True, "clock": True} for alpha in (0.03, 1.0)],
        "d3rlpy-bcq": [
            {"action_flexibility": share, "crowd": True, "clock": True} for share in (0.1, 0.7)
        ],
    },
}


def tuned(learner, task, agents, quality):
    """The settings of the grid's best trial, with the full time budget."""

    def trial_return(settings):
        short = {**settings, "seconds": TUNING_SECONDS}
        return Case(learner, task, agents, quality, 500, TUNING_SEED, short).result()["return"]

    grid = GRIDS[task][learner]
    return {
        **(max(grid, key=trial_return) if len(grid) > 1 else grid[0]),
        "seconds": SECONDS[task, agents],
    }
