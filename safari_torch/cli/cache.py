"""Logs and online learners' policies, made once and then kept. Jobs wait for whoever makes one."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from safari_torch.baselines.online.learners import Online
from safari_torch.data.native import read_native
from safari_torch.data.trajectories import Trajectories
from safari_torch.envs import Simulator
from safari_torch.policies.loading import load_policy
from safari_torch.policies.reactive import ReactivePolicy
from safari_torch.runtime.errors import LogError
from safari_torch.runtime.identity import identity
from safari_torch.runtime.monitor import Monitor


def trained(
    learner: Online, task: Simulator, config: dict[str, Any], monitor: Monitor, reuse: bool
) -> ReactivePolicy:
    """The policy that `learner` gets on `task`, which is `config`'s with its own head count."""
    device = torch.device(getattr(task, "device", "cpu"))
    env = config["env"] | {"n_agents": getattr(task, "n_agents", None), "horizon": task.horizon}
    folder = Path(config["cache"], identity({"env": env, "device": device.type, **asdict(learner)}))
    with FileLock(folder.with_suffix(".lock")):
        if reuse and folder.exists():
            policy = load_policy(folder, device=device)
            assert isinstance(policy, ReactivePolicy)
            return policy
        policy = learner.fit(task, monitor)
        policy.save(folder, overwrite=True)
        return policy


def logged(
    collect: Callable[[], Trajectories], config: dict[str, Any], device: str
) -> Trajectories:
    """The log that `collect` generates for `config`."""
    seed = config["seed"] if config["data"]["seed"] is None else config["data"]["seed"]
    key = {"env": config["env"], "data": config["data"] | {"seed": seed}, "device": device}
    file = Path(config["cache"], f"{identity(key)}.npz")
    with FileLock(file.with_suffix(".lock")):
        with suppress(FileNotFoundError, LogError):
            return read_native(file)
        log = collect()
        log.save(file)
        return log
