"""Behaviour cloning."""

from dataclasses import dataclass

import torch
from torch import Tensor

from safari_torch.baselines.training import ActionNetwork, batches_for, fit_network
from safari_torch.data.trajectories import Trajectories
from safari_torch.learners.safari.batches import Batch
from safari_torch.learners.safari.choices import choices_of
from safari_torch.learners.settings import check_effort
from safari_torch.policies.policy import Policy
from safari_torch.runtime.monitor import Monitor


@dataclass(frozen=True)
class Cloning:
    """Takes the action that the log makes most likely. Its `q_values` are logits, not values.

    Amounts are cloned as a mixture of Gaussians, of which it takes the likeliest mode.
    """

    horizon: int | None = None
    effort: float = 1.0
    seed: int = 0
    device: str | torch.device = "auto"

    def __post_init__(self) -> None:
        check_effort(self.effort)

    @torch.no_grad()
    def fit(self, log: Trajectories, monitor: Monitor | None = None) -> Policy:
        """Minimise the cross-entropy of the logged actions."""
        monitor = monitor or Monitor()
        batches = batches_for(self, log, monitor)
        choices = choices_of(batches.study)

        def loss(network: ActionNetwork, _: ActionNetwork, batch: Batch) -> Tensor:
            return choices.surprise(batch, network(batch.inputs, batch.steps))

        return fit_network(batches, loss, monitor)
