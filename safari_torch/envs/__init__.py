"""Simulators: the batched tasks, and the PettingZoo bridge in both directions."""

from safari_torch.envs.epidemic import Epidemic
from safari_torch.envs.fleet import Fleet
from safari_torch.envs.linear import Linear
from safari_torch.envs.navigation import Navigation
from safari_torch.envs.outreach import Outreach
from safari_torch.envs.regulator import Regulator
from safari_torch.envs.task import Simulator, Task

__all__ = [
    "Epidemic",
    "Fleet",
    "Linear",
    "Navigation",
    "Outreach",
    "Regulator",
    "Simulator",
    "Task",
]
