"""One of two processes: run a job, and solve its head both together and alone."""

import os
import sys
from functools import partial

import torch
from torch import distributed

from safari_torch import Safari
from safari_torch.cli.train import main
from safari_torch.learners.monitor import Monitor

solve = Safari._solve


def solve_both_ways(learner, study, fit, model, monitor):
    shared = solve(learner, study, fit, model, monitor)
    if monitor.pool.size > 1 and monitor.pool.rank == 0:
        alone = solve(learner, study, fit, model, Monitor())
        torch.save([found.policy.weights for found in (shared, alone)], "heads.pt")
    return shared


if __name__ == "__main__":
    place = {"init_method": f"file://{sys.argv.pop(1)}", "rank": int(os.environ["RANK"])}
    distributed.init_process_group = partial(distributed.init_process_group, world_size=2, **place)
    Safari._solve = solve_both_ways
    main()
