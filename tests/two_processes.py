"""One of two processes: run a job, and keep the weights that it arrives at."""

import os
import sys
from functools import partial

import torch
from torch import distributed

from safari_torch import Safari
from safari_torch.cli.train import main

fit = Safari.fit


def fit_and_keep(learner, log, monitor):
    policy = fit(learner, log, monitor)
    torch.save(policy.weights, f"weights-{monitor.pool.rank}.pt")
    return policy


if __name__ == "__main__":
    place = {"init_method": f"file://{sys.argv.pop(1)}", "rank": int(os.environ["RANK"])}
    distributed.init_process_group = partial(distributed.init_process_group, world_size=2, **place)
    Safari.fit = fit_and_keep
    main()
