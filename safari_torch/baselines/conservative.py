"""Discrete conservative Q-learning (Kumar et al., 2020)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from safari_torch.baselines.policy import NetworkPolicy
from safari_torch.baselines.training import fit_network
from safari_torch.data.trajectories import Trajectories
from safari_torch.errors import require
from safari_torch.learners.monitor import Monitor
from safari_torch.learners.settings import check_effort
from safari_torch.learners.team.batches import TeamBatch
from safari_torch.learners.team.experience import GONE
from safari_torch.learners.team.study import study_log
from safari_torch.networks.layers import Network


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
        experience, surroundings = study.experience, study.findings.surroundings
        teams, legal = experience.teams, experience.states.legal

        def loss(network: Network, target: Network, batch: TeamBatch) -> Tensor:
            moves, steps = batch.moves, teams.step[batch.moves.team]
            last, rows = steps == (experience.horizon or 0) - 1, moves.target.clamp_min(0)
            q = network(surroundings(moves.source), steps)
            with torch.no_grad():
                after = target(surroundings(rows), (steps + 1).clamp_max(experience.n_steps - 1))
                future = (
                    after.where(legal[rows], -torch.inf).amax(1) * (moves.target != GONE) * ~last
                )
            implied = q.gather(1, moves.action[:, None])[:, 0] - self.discount * future
            usable = moves.known | last
            if self.team:
                sums = batch.sums(torch.stack([implied, (~usable).float()], 1))
                errors = (sums[:, 0] - teams.reward[batch.teams]) * (sums[:, 1] == 0)
                error = experience.head_count * errors.square().mean()
            else:
                rewards = moves.reward if experience.own_rewards else teams.reward[moves.team]
                error = batch.mean((implied - rewards).square() * usable)
            gaps = cross_entropy(q.where(legal[moves.source], -1e4), moves.action, reduction="none")
            return error + self.alpha * batch.mean(gaps)

        steps = min(1 / max(1 - self.discount, 1e-9), experience.horizon or math.inf)
        offset, unit = steps * experience.reward_centre, experience.reward_unit
        return fit_network(study, loss, self.effort, monitor, False, offset, unit)
