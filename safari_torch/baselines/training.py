"""The fit that the baselines share: the default learner's inputs, trunk and schedule."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.encoder import Inputs
from safari_torch.learners.safari.batches import Batch, Batches
from safari_torch.learners.safari.study import Study, study_log
from safari_torch.learners.training.descent import train
from safari_torch.policies.network import NetworkPolicy
from safari_torch.policies.network_amounts import NetworkAmountPolicy, TwinCritic
from safari_torch.policies.policy import Policy
from safari_torch.runtime.monitor import Monitor


class ActionNetwork(nn.Module):
    """One output for each label, or those of a clone of amounts."""

    def __init__(self, study: Study, outputs: int | None = None) -> None:
        super().__init__()
        self.trunk = study.new_trunk()
        self.readout = study.new_clone() if outputs is None else study.new_readout(outputs)
        self.critic: TwinCritic | None = None

    def forward(self, inputs: Inputs, steps: Tensor) -> Tensor:
        return self.readout(self.trunk(inputs), steps, inputs.crowd[:, None])

    def best_values(self, inputs: Inputs, steps: Tensor, legal: Tensor) -> Tensor:
        return self(inputs, steps).where(legal, -torch.inf).amax(-1, keepdim=True)


def batches_for(learner: Any, log: Trajectories, monitor: Monitor) -> Batches:
    """Study `log` with a baseline's settings."""
    settings = {key: getattr(learner, key) for key in ("horizon", "effort", "seed", "device")}
    return Batches(study_log(log, monitor, **settings), learner.effort, monitor)


def fit_network(
    batches: Batches,
    loss: Callable[[ActionNetwork, ActionNetwork, Batch], Tensor],
    monitor: Monitor,
    level: float | None = None,
    network: ActionNetwork | None = None,
) -> Policy:
    """Minimise `loss(network, target network, batch)`.

    With a `level`, the outputs are values relative to it. Their targets move, so training runs to
    its end.
    """
    study, schedule = batches.study, batches.schedule
    unit = 1.0 if level is None else study.experience.unit

    def policy(network: ActionNetwork) -> Policy:
        kind: Any = NetworkPolicy
        if study.amounts is not None:
            kind = partial(NetworkAmountPolicy, scale=study.amounts.scale, critic=network.critic)
        return kind(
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
        network or ActionNetwork(study),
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
