"""TD3+BC (Fujimoto and Gu, 2021), for amounts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from safari_torch.baselines.targets import Targets
from safari_torch.baselines.training import ActionNetwork, batches_for, fit_network
from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.encoder import Inputs
from safari_torch.embeddings.layers import Dense
from safari_torch.learners.safari.batches import Batch
from safari_torch.learners.safari.study import Study
from safari_torch.learners.settings import check_effort, check_weight
from safari_torch.policies.network_amounts import TwinCritic
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import require
from safari_torch.runtime.monitor import Monitor

SMOOTHING, MOST_SMOOTHING = 0.2, 0.5  # Noise on the next scaled amounts


@dataclass(frozen=True)
class TD3BC:
    """The actor minimises `(π - a)² - alpha · Q(π) / mean |Q|`. Each agent learns alone.

    It climbs the critic's running average, which stands for the paper's delayed updates.
    """

    alpha: float = 10.0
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
        require(log.has_amounts, "algo=td3bc takes amounts; for labels, use algo=cql")
        batches = batches_for(self, log, monitor)
        targets = Targets(batches, self.discount)

        def loss(network: ActionNetwork, target: ActionNetwork, batch: Batch) -> Tensor:
            critic, average, seen = network.critic, target.critic, (batch.inputs, batch.steps)
            assert critic and average and batch.amounts is not None  # noqa: PT018

            def next_value(inputs: Inputs, steps: Tensor, _: Tensor) -> Tensor:
                amounts = target(inputs, steps).tanh()
                noise = torch.empty_like(amounts).normal_(0, SMOOTHING, generator=batches.generator)
                amounts = (amounts + noise.clamp(-MOST_SMOOTHING, MOST_SMOOTHING)).clamp(-1, 1)
                return average(inputs, steps, amounts).amin(-1, True)

            q = critic(*seen, batch.amounts).take_along_dim(batch.cells[..., None], 1)
            errors = targets.errors(batch, q, next_value).square().sum(-1)
            chosen = network(*seen).tanh()
            worth = batch.of_moves(average(*seen, chosen)[..., :1])
            apart = batch.of_moves((chosen - batch.amounts).square().mean(-1, True))
            weight = self.alpha / batch.mean(worth.detach().abs()).clamp_min(0.1)
            return batch.mean(errors + (apart - weight * worth) / (1 + self.alpha))

        return fit_network(batches, loss, monitor, targets.level, _network(batches.study))


def _network(study: Study) -> ActionNetwork:
    count, width = study.log.n_actions, study.width
    network = ActionNetwork(study, count)
    network.critic = TwinCritic(
        trunk=study.new_trunk(),
        layers=[Dense.new(width + count, width, study.generator) for _ in range(2)],
        readouts=[study.new_readout(1) for _ in range(2)],
    )
    return network
