"""The fit that the baselines share: the default learner's inputs, trunk and schedule."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from safari_torch.embeddings.encoder import Inputs
from safari_torch.learners.safari.batches import Batch, Batches
from safari_torch.learners.safari.study import Study
from safari_torch.learners.training.descent import train
from safari_torch.policies.network import NetworkPolicy
from safari_torch.runtime.monitor import Monitor


class ActionNetwork(nn.Module):
    """One output for each action."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        self.trunk = study.new_trunk()
        self.readout = study.new_readout(study.experience.n_actions)

    def forward(self, inputs: Inputs, steps: Tensor) -> Tensor:
        return self.readout(self.trunk(inputs), steps, inputs.crowd[:, None])

    def best_values(self, inputs: Inputs, steps: Tensor, legal: Tensor) -> Tensor:
        return self(inputs, steps).where(legal, -torch.inf).amax(-1, keepdim=True)


def fit_network(
    batches: Batches,
    loss: Callable[[ActionNetwork, ActionNetwork, Batch], Tensor],
    monitor: Monitor,
    level: float | None = None,
) -> NetworkPolicy:
    """Minimise `loss(network, target network, batch)`.

    With a `level`, the outputs are values relative to it. Their targets move, so training runs to
    its end.
    """
    study, schedule = batches.study, batches.schedule
    unit = 1.0 if level is None else study.experience.unit

    def policy(network: ActionNetwork) -> NetworkPolicy:
        return NetworkPolicy(
            **study.fields,
            encoder=study.encoder,
            trunk=network.trunk,
            readout=network.readout,
            offset=unit * (level or 0.0),
            unit=unit,
        )

    def preview(network: ActionNetwork, updates: int) -> None:
        monitor.preview(partial(policy, network), updates, updates / schedule.updates)

    trained = train(
        ActionNetwork(study),
        lambda network, target: loss(network, target, batches.draw()),
        lambda network: float(loss(network, network, batches.checked)),
        schedule if level is None else replace(schedule, at_least=schedule.updates),
        monitor,
        study.generator,
        preview,
    )
    fitted = policy(trained)
    fitted.check()
    return fitted
