"""The fit that the baselines share: the default learner's inputs, network and schedule."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from safari_torch.baselines.policy import NetworkPolicy
from safari_torch.learners.monitor import Monitor
from safari_torch.learners.team.batches import TeamBatch
from safari_torch.learners.team.representation import WIDTHS, main_batches, main_schedule
from safari_torch.learners.team.study import Study
from safari_torch.networks.layers import Network
from safari_torch.networks.training import train

Loss = Callable[[Network, Network, TeamBatch], Tensor]


def fit_network(
    study: Study,
    loss: Loss,
    effort: float,
    monitor: Monitor,
    stop_early: bool,
    offset: float = 0.0,
    unit: float = 1.0,
) -> NetworkPolicy:
    """Minimise `loss(network, target network, batch)`, with one output for each action."""
    experience, findings = study.experience, study.findings
    batches = main_batches(experience, study.generator)
    schedule = main_schedule(batches, effort)
    network = Network.new(
        findings.surroundings(batches.fitted[:0]),
        WIDTHS,
        experience.n_actions,
        experience.n_steps,
        study.generator,
    )
    checked = batches.draw_checked(schedule.updates)
    batches.shard(monitor.pool)

    def policy(network: Network) -> NetworkPolicy:
        return NetworkPolicy(**study.policy_fields(), network=network, offset=offset, unit=unit)

    def preview(network: Network, updates: int) -> None:
        monitor.preview(partial(policy, network), updates, updates / schedule.updates)

    return policy(
        train(
            network,
            lambda network, target: loss(network, target, batches.draw()),
            lambda network: float(loss(network, network, checked)),
            schedule if stop_early else replace(schedule, at_least=schedule.updates),
            monitor,
            preview,
            study.generator,
        )
    )
