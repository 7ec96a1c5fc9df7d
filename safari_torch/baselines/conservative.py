"""Discrete conservative Q-learning (Kumar et al., 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from safari_torch.baselines.targets import Targets
from safari_torch.baselines.training import ActionNetwork, batches_for, fit_network
from safari_torch.data.trajectories import Trajectories
from safari_torch.learners.safari.batches import Batch
from safari_torch.learners.settings import check_effort, check_weight
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import require
from safari_torch.runtime.monitor import Monitor


@dataclass(frozen=True)
class ConservativeQ:
    """Minimises `TD error² + alpha · (logsumexp_a Q - Q(logged action))`, one network for all.

    Args:
        team: Take the TD error of the agents' mean Q against the team's reward. Otherwise each
            agent learns alone, from its own reward if that is logged and else from the team's.
    """

    team: bool = True
    alpha: float = 0.3
    discount: float = 0.9
    horizon: int | None = None
    effort: float = 1.0
    seed: int = 0
    device: str | torch.device = "auto"

    def __post_init__(self) -> None:
        check_effort(self.effort, self.discount)
        check_weight("alpha", self.alpha)

    @torch.no_grad()
    def fit(self, log: Trajectories, monitor: Monitor | None = None) -> Policy:
        """Learn a policy from `log`."""
        monitor = monitor or Monitor()
        require(not log.has_amounts, "algo=cql takes labels; for amounts, use algo=td3bc")
        batches = batches_for(self, log, monitor)
        targets = Targets(batches, self.discount)

        def loss(network: ActionNetwork, target: ActionNetwork, batch: Batch) -> Tensor:
            q = network(batch.inputs, batch.steps)
            errors = targets.errors(batch, batch.of_moves(q)[..., None], target.best_values)[..., 0]
            if self.team:
                errors = batch.team_means(errors) * batch.acted.sum(1, keepdim=True).sqrt()
            return batch.mean(errors.square()) + self.alpha * batch.surprise(q)

        return fit_network(batches, loss, monitor, targets.level)
