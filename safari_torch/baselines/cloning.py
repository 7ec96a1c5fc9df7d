"""Behaviour cloning."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from safari_torch.baselines.policy import NetworkPolicy
from safari_torch.baselines.training import fit_network
from safari_torch.data.trajectories import Trajectories
from safari_torch.learners.monitor import Monitor
from safari_torch.learners.settings import check_effort
from safari_torch.learners.team.batches import TeamBatch
from safari_torch.learners.team.study import study_log
from safari_torch.networks.layers import Network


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
        experience, surroundings = study.experience, study.findings.surroundings

        def loss(network: Network, _: Network, batch: TeamBatch) -> Tensor:
            moves = batch.moves
            logits = network(surroundings(moves.source), experience.teams.step[moves.team])
            logits = logits.where(experience.states.legal[moves.source], -1e4)
            return batch.mean(cross_entropy(logits, moves.action, reduction="none"))

        return fit_network(study, loss, self.effort, monitor, stop_early=True)
