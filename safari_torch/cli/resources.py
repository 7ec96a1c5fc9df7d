"""A job's share of the cores and the GPUs."""

import os
from typing import Any

import torch

from safari_torch.runtime.devices import resolve_device
from safari_torch.runtime.errors import require


def take_share(config: dict[str, Any], number: int, crowded: bool) -> torch.device:
    """Set the threads, and pick the device of a sweep's job `number` or of torchrun's process.

    joblib and torchrun divide the cores themselves. `crowded` says that the launcher starts all
    jobs at once, and does not.
    """
    threads = config["threads"]
    require(threads is None or threads >= 1, f"threads must be at least 1, not {threads}")
    if threads is None and "OMP_NUM_THREADS" not in os.environ:
        threads = 1 if crowded else int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
    if threads:
        torch.set_num_threads(threads)
    device = resolve_device(config["device"])
    if device.type != "cuda":
        return device
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    count = torch.cuda.device_count() if device.index is None else 1
    require(
        ranks <= count,
        f"torchrun started {ranks} processes here, but device={config['device']} has {count} "
        f"GPU{'s' * (count > 1)}, and NCCL needs one each; "
        f"use --nproc-per-node {count} or device=cpu",
    )
    turn = int(os.environ.get("LOCAL_RANK", number)) % count
    return torch.device("cuda", turn if device.index is None else device.index)
