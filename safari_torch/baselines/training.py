"""The fit that the baselines share: the default learner's inputs, trunk and schedule."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from safari_torch.embeddings.encoder import Inputs
from safari_torch.embeddings.layers import StepReadout
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.batches import Batch, Batches
from safari_torch.learners.safari.study import Study
from safari_torch.learners.training.descent import train
from safari_torch.policies.network import NetworkPolicy
from safari_torch.runtime.monitor import Monitor


class ActionNetwork(nn.Module):
    """One output for each action."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        sizes = CONSTANTS.width * 3 // 2, study.experience.n_actions, study.experience.horizon or 1
        self.trunk = study.new_trunk()
        self.readout = StepReadout.new(*sizes, study.generator)

    def forward(self, inputs: Inputs, steps: Tensor) -> Tensor:
        return self.readout(self.trunk(inputs), steps)


def fit_network(
    study: Study,
    network: ActionNetwork,
    loss: Callable[[ActionNetwork, Batch], Tensor],
    effort: float,
    monitor: Monitor,
    target: ActionNetwork | None = None,
    offset: float = 0.0,
) -> NetworkPolicy:
    """Minimise `loss`. A `target` network trails the other, and training then runs to its end."""
    batches = Batches(study, effort, monitor.pool)
    schedule, unit = batches.schedule, 1.0 if target is None else study.experience.unit

    def policy(network: ActionNetwork) -> NetworkPolicy:
        return NetworkPolicy(
            **study.fields,
            encoder=study.encoder,
            trunk=network.trunk,
            readout=network.readout,
            offset=unit * offset,
            unit=unit,
        )

    def batch_loss(network: ActionNetwork) -> Tensor:
        if target is not None:
            for old, new in zip(target.parameters(), network.parameters(), strict=True):
                old.lerp_(new.detach(), 0.05)
        return loss(network, batches.draw())

    def preview(network: ActionNetwork, updates: int) -> None:
        monitor.preview(partial(policy, network), updates, updates / schedule.updates)

    trained = train(
        network,
        batch_loss,
        lambda network: float(loss(network, batches.checked)),
        schedule if target is None else replace(schedule, at_least=schedule.updates),
        monitor,
        preview,
        study.generator,
        target,
    )
    fitted = policy(trained)
    fitted.check()
    return fitted
