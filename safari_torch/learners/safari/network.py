"""Training the trunk, whose last layers become the critic's features.

One network clones the logging policy, splits the reward among the agents, and predicts their
values. Cloning teaches it what the logging policy looked at, which scarce team rewards could not.
Only the clone and the features are kept: the policy's values are solved for in closed form.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from safari_torch.embeddings.deep import Trunk
from safari_torch.embeddings.layers import Dense, StepReadout
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.batches import Batch, Batches
from safari_torch.learners.training.descent import train
from safari_torch.runtime.monitor import Monitor


class Network(nn.Module):
    def __init__(self, batches: Batches, carry: Tensor) -> None:
        super().__init__()
        study, generator = batches.study, batches.generator
        steps, actions = study.experience.horizon or 1, study.experience.n_actions
        self.trunk, width = study.new_trunk(), CONSTANTS.width * 3 // 2
        self.clone = StepReadout.new(width, actions, steps, generator)
        # The team's gain and the agent's own reward, and a value for each
        self.rewards = Dense.new(width, 2 * (actions + 1), generator, gain=0.1)
        self.values = StepReadout.new(width, 2 * (actions + 1), steps, generator)
        self.carry = nn.Parameter(carry.clone())  # How much of a reward lasts into the next


class NetworkFit(nn.Module):
    """Holds each state's latest value, which stands in for a target network."""

    values: Tensor

    def __init__(self, batches: Batches, control_variate: bool) -> None:
        super().__init__()
        self.batches, self.experience = batches, batches.study.experience
        experience, acted = self.experience, self.experience.acted
        active, heads = acted.any(-1), acted.sum(-1).clamp_min(1)
        means = experience.rewards.sum(-1) / heads
        own = (experience.rewards - means[..., None]) * acted
        self.own_unit, self.own = (
            float(own[acted].square().mean().sqrt()),
            own.flatten(0, 1).float(),
        )
        self.has_own = self.own_unit > 1e-5

        now = (means - means[active].mean()) * active
        follows = active & pad(active, (0, 0, 1, -1)) & control_variate
        before = pad(now, (0, 0, 1, -1)) * follows
        self.carry = (
            ((now * before).sum() / before.square().sum()).nan_to_num(0).clamp(0, 1).float()
        )
        # A first step has no previous reward to subtract, so it is far noisier.
        weights = active * ((1 - self.carry) ** 2).where(~follows, 1)
        spread = float(
            ((weights * (now - self.carry * before).square()).sum() / weights.sum()).sqrt()
        )
        self.teams = (
            torch.stack([now / (spread or 1), before / (spread or 1), weights]).flatten(1).float()
        )
        # Unrelated agents average out, so each one's term is larger than the team's.
        taken = experience.by_cell(acted.float()).sum(2) / heads[..., None]
        shares = taken[active].mean(0)
        apart = (shares * (1 - shares)).sum() / taken[active].var(0, correction=0).sum()
        self.gain = float(apart.nan_to_num(1).clamp(1, experience.head_count).sqrt())

        self.discounts = now.new_tensor(CONSTANTS.discounts).float()
        self.spans = (1 / (1 - self.discounts)).clamp_max(experience.horizon or math.inf).sqrt()
        self.level = float(means[active].mean()) / max(self.own_unit, 1) * experience.agents_end
        self.register_buffer(
            "values", pad(experience.counts.flatten(0, 1), (0, 1))[..., None] * 0 * self.spans
        )

    def run(self, monitor: Monitor, on_check: Callable[[Network, int], None]) -> Network:
        batches, checked = self.batches, self.batches.checked
        network = train(
            Network(batches, self.carry),
            lambda network: self._loss(network, batches.draw(), True),
            # Without the values, whose targets move as training goes on.
            lambda network: float(self._loss(network, checked, False)),
            batches.schedule,
            monitor,
            on_check,
            batches.generator,
            self,
        )
        # A mean field that says nothing would add noise, and tie the policy to the log's crowds.
        chance = 1 + 0.5 / checked.counted.sum().sqrt()
        for without in (Trunk.without_crowd, Trunk.without_neighbours):
            trunk, errors = network.trunk, self._errors(network, checked, False)
            network.trunk = without(trunk, checked.inputs)
            if (self._errors(network, checked, False) > chance * errors).any():
                network.trunk = trunk
        return network

    def _loss(self, network: Network, batch: Batch, with_values: bool) -> Tensor:
        clone, team, own, values = self._errors(network, batch, with_values)
        # The logarithm gives cloning more weight the more predictable the log is, which is when
        # the policy leans on the clone.
        return CONSTANTS.cloning * (0.1 + clone).log() + team + CONSTANTS.valuing * (own + values)

    def _errors(self, network: Network, batch: Batch, with_values: bool) -> Tensor:
        """Of the clone, the team's reward, the agents' own rewards, and their values."""
        hidden = network.trunk(batch.inputs)
        log_prior = network.clone(hidden, batch.steps).where(batch.legal, -1e4).log_softmax(-1)
        clone = -batch.mean(batch.of_moves(log_prior))

        outputs = torch.stack([network.rewards(hidden), network.values(hidden, batch.steps)], -1)
        outputs = outputs.unflatten(2, (-1, 2)).mT.flatten(3)
        outputs = outputs[:, :, :1] + outputs[:, :, 1:] / 2
        taken = outputs.flatten(1, 2).gather(1, batch.cells[..., None].expand(-1, -1, 4))
        gains, own = taken[..., 0], taken[..., 1]
        now, before, weights = self.teams[:, batch.teams]
        errors = self.gain * batch.team_means(gains)[:, 0] + network.carry * before - now
        weights = weights * batch.teams_counted
        team = (weights * errors.square()).sum() / batch.teams_counted.sum().clamp_min(1)
        alone = torch.zeros_like(team)
        if self.has_own:
            errors = own - batch.team_means(own) - self.own[batch.teams] / self.own_unit
            alone = batch.mean(errors.square())
        if not with_values:
            return torch.stack([clone, team, alone, 0 * team])

        with torch.no_grad():
            likely = log_prior >= log_prior.amax(-1, keepdim=True) + math.log(CONSTANTS.support)
            best = outputs[..., 2:].where(likely[..., None], -torch.inf).amax(2)
            self.values[:, :-1][batch.teams, batch.window] = best
            after = batch.teams + self.experience.acted.shape[1]
            future = self.values[after[:, None], self.experience.targets.flatten(0, 1)[batch.teams]]
            paid = torch.stack([gains, own + self.level if self.has_own else gains], -1)
            targets = paid / self.spans + self.discounts * future
            known = self.experience.known.flatten(0, 1)[batch.teams]
        errors = (taken[..., 2:] - targets).square().sum(-1)
        return torch.stack([clone, team, alone, batch.mean(errors * known)])
