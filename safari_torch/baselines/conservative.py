"""Discrete conservative Q-learning (Kumar et al., 2020)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from safari_torch.baselines.training import ActionNetwork, fit_network
from safari_torch.data.trajectories import Trajectories
from safari_torch.learners.safari.batches import Batch, Batches
from safari_torch.learners.safari.study import study_log
from safari_torch.learners.settings import check_effort
from safari_torch.policies.network import NetworkPolicy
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
        require(0 <= self.alpha < math.inf, f"alpha must be 0 or more, not {self.alpha}")

    @torch.no_grad()
    def fit(self, log: Trajectories, monitor: Monitor | None = None) -> NetworkPolicy:
        """Learn a policy from `log`."""
        monitor = monitor or Monitor()
        study = study_log(
            log,
            monitor,
            horizon=self.horizon,
            effort=self.effort,
            seed=self.seed,
            device=self.device,
        )
        experience, batches = study.experience, Batches(study, self.effort, monitor)
        # A shift would pay agents for staying or for leaving.
        centre = float(experience.rewards[experience.acted].mean()) * (not experience.agents_end)
        rewards = (experience.rewards - centre).flatten(0, 1).float()

        def loss(network: ActionNetwork, target: ActionNetwork, batch: Batch) -> Tensor:
            q = network(batch.inputs, batch.steps)
            last = (batch.steps == (experience.horizon or 0) - 1) & (not study.fields["open_ended"])
            future, known = batches.next_values(batch, target.best_values)
            errors = batch.of_moves(q) - self.discount * future[..., 0] * ~last
            errors = (errors - rewards[batch.teams]) * (known | last)
            if self.team:
                errors = batch.team_means(errors) * batch.acted.sum(1, keepdim=True).sqrt()
            return batch.mean(errors.square()) + self.alpha * batch.surprise(q)

        steps = min(1 / max(1 - self.discount, 1e-9), experience.horizon or math.inf)
        return fit_network(batches, loss, monitor, steps * centre)
