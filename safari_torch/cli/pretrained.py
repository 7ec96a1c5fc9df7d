"""Online learners' policies, trained once and then kept."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from safari_torch.baselines.online.learners import Online
from safari_torch.baselines.online.policy import ReactivePolicy
from safari_torch.cli.identity import identity
from safari_torch.envs import Simulator
from safari_torch.learners.monitor import Monitor
from safari_torch.storage import load_policy


def trained(
    learner: Online, task: Simulator, config: dict[str, Any], monitor: Monitor, reuse: bool
) -> ReactivePolicy:
    """The policy that `learner` gets on `task`, which is `config`'s with its own head count.

    Jobs that need the same policy wait for whichever trains it.
    """
    device = getattr(task, "device", "cpu")
    env = config["env"] | {"n_agents": getattr(task, "n_agents", None), "horizon": task.horizon}
    folder = Path(config["cache"], identity({"env": env, "device": device, **asdict(learner)}))
    with FileLock(folder.with_suffix(".lock")):
        if reuse and folder.exists():
            policy = load_policy(folder, device=device)
            assert isinstance(policy, ReactivePolicy)
            return policy
        policy = learner.fit(task, monitor)
        policy.save(folder, overwrite=True)
        return policy
