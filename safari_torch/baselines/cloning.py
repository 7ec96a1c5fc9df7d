"""Behaviour cloning."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from safari_torch.baselines.training import ActionNetwork, fit_network
from safari_torch.data.trajectories import Trajectories
from safari_torch.learners.safari.batches import Batch, Batches
from safari_torch.learners.safari.study import study_log
from safari_torch.learners.settings import check_effort
from safari_torch.policies.network import NetworkPolicy
from safari_torch.runtime.monitor import Monitor


@dataclass(frozen=True)
class Cloning:
    """Takes the action that the log makes most likely. Its `q_values` are logits, not values."""

    horizon: int | None = None
    effort: float = 1.0
    seed: int = 0
    device: str | torch.device = "auto"

    def __post_init__(self) -> None:
        check_effort(self.effort)

    @torch.no_grad()
    def fit(self, log: Trajectories, monitor: Monitor | None = None) -> NetworkPolicy:
        """Minimise the cross-entropy of the logged actions."""
        monitor = monitor or Monitor()
        study = study_log(log, monitor, **asdict(self))

        def loss(network: ActionNetwork, _: ActionNetwork, batch: Batch) -> Tensor:
            return batch.surprise(network(batch.inputs, batch.steps))

        return fit_network(Batches(study, self.effort, monitor), loss, monitor)
