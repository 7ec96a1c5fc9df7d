"""How often the estimate from the log is right, on the exam's open pairs.

python benchmarks/estimates.py [NAME ...]
"""

import sys

import torch

from safari_torch import Safari, cross_fit

from exam.pairs import PAIRS
from exam.sitting import Sitting

SEEDS = (1, 2, 3)


def judged(sitting):
    """The estimate, and the policy's true gain over the log's own policy."""
    learner, log, task = Safari(seed=sitting.seed), sitting.log, sitting.task
    policy = learner.fit(log)
    gain = sitting.return_of(policy) - sitting.yardsticks["log"]
    # The exam divides by all the agents that a task has, and the estimate by the usual head count.
    scale = (
        log.n_agents / log.head_count
        if sitting.pair.is_table or not hasattr(task, "n_agents")
        else 1
    )
    return cross_fit(learner, log, policy), gain * scale


def main():
    torch.set_num_threads(1)
    print("| Pair | Runs | Intervals | Hold the true gain | Better | Wrongly so |")
    print("|---" * 6 + "|")
    for pair in PAIRS.values():
        if not pair.sealed and any(name in pair.name for name in sys.argv[1:] or [""]):
            runs = [judged(Sitting(pair, seed)) for seed in SEEDS]
            held = [e.gain_low <= gain <= e.gain_high for e, gain in runs if e.gain is not None]
            wrong = [gain <= 0 for found, gain in runs if found.verdict == "better"]
            cells = pair.name, len(runs), len(held), sum(held), len(wrong), sum(wrong)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
