"""Training the trunk, whose last layers become the critic's features.

One network clones the logging policy, splits the reward among the agents, and predicts their
values. Cloning teaches it what the logging policy looked at, which scarce team rewards could not.
Only the clone and the features are kept: the policy's values are solved for in closed form.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from safari_torch.embeddings.encoder import NOISE, Inputs
from safari_torch.embeddings.layers import Dense
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.batches import Batch, Batches
from safari_torch.learners.safari.choices import choices_of
from safari_torch.learners.safari.experience import likeness
from safari_torch.learners.safari.study import Study
from safari_torch.learners.training.descent import train
from safari_torch.runtime.monitor import Monitor


class Network(nn.Module):
    def __init__(self, study: Study, carry: Tensor, has_own: bool) -> None:
        super().__init__()
        self.choices = choices_of(study)
        actions, generator = self.choices.terms, study.generator
        self.trunk, self.clone = study.new_trunk(), study.new_clone()
        # The team's gain and any reward of the agent's own, and a value for each
        self.rewards = Dense.new(study.width, (1 + has_own) * actions, generator, gain=0.1)
        self.values = study.new_readout(2 * actions, sees_crowd=study.amounts is None)
        self.carry = nn.Parameter(carry.clone())  # How much of a reward lasts into the next

    def best_values(self, inputs: Inputs, steps: Tensor, legal: Tensor) -> Tensor:
        """`[B, w, 2]`, of the best action that the log makes likely."""
        seen = self.trunk(inputs), steps, inputs.crowd[:, None]
        return self.choices.best(self.values(*seen), self.clone(*seen), legal)


class NetworkFit:
    """Targets are in units of their spread: the team's mean reward, and each agent's beyond it."""

    def __init__(self, batches: Batches, control_variate: bool) -> None:
        self.batches, self.experience = batches, batches.study.experience
        experience, acted, active = self.experience, self.experience.acted, self.experience.active
        heads = acted.sum(-1).clamp_min(1)
        means = experience.rewards.sum(-1) / heads
        own = (experience.rewards - means[..., None]) * acted
        own_unit = float(own[acted].square().mean().sqrt())
        # With amounts, a head for the agents' own rewards only draws the trunk from the values.
        has_own = own_unit > NOISE and experience.amounts is None
        self.own = (own / own_unit).flatten(0, 1).float() if has_own else None

        now = (means - means[active].mean()) * active
        follows = active & pad(active, (0, 0, 1, -1)) & control_variate
        before = pad(now, (0, 0, 1, -1)) * follows
        self.carry = likeness(now, before)
        # A first step has no previous reward to subtract, so it is far noisier.
        weights = active * ((1 - self.carry) ** 2).where(~follows, 1)
        unit = float((weights * (now - self.carry * before).square()).sum() / weights.sum()) ** 0.5
        self.teams = (
            torch.stack([now / (unit or 1), before / (unit or 1), weights]).flatten(1).float()
        )
        # Unrelated agents average out, so each one's term is larger than the team's.
        shares, _, overall = experience.variation
        apart = overall / shares[active].var(0, correction=0).sum()
        self.gain = float(apart.nan_to_num(1).clamp(1, experience.head_count).sqrt())

        # The best amount follows a value's slope, which errors soon bend. So for amounts the
        # values look less far ahead, and are paid the logged rewards and not the network's.
        self.logged, discounts = None, CONSTANTS.discounts
        if experience.amounts is not None:
            centre = means[active].mean() * (not experience.agents_end)
            self.logged = (experience.rewards - centre).flatten(0, 1).float()[..., None]
            discounts = CONSTANTS.near_discounts
        self.discounts = now.new_tensor(discounts).float()
        self.spans = (1 / (1 - self.discounts)).clamp_max(experience.horizon or math.inf).sqrt()
        # Where agents can end, what they are paid for staying matters.
        level = float(means[active].mean()) / max(own_unit, 1) * experience.agents_end
        self.levels = self.spans.new_tensor([0, level * (self.own is not None)])

    def run(self, monitor: Monitor, on_check: Callable[[Network, int], None]) -> Network:
        batches, checked = self.batches, self.batches.checked
        network = train(
            Network(batches.study, self.carry, self.own is not None),
            lambda network, target: self._loss(network, batches.draw(), target),
            # Without the values, whose targets move as training goes on.
            lambda network: float(self._loss(network, checked)),
            batches.schedule,
            monitor,
            batches.generator,
            on_check,
        )
        # A mean field that says nothing would add noise, and tie the policy to the log's crowds.
        chance = 1 + checked.shares.max().sqrt() / 2
        plainer = {
            "clone": network.clone.without_crowd(),
            "trunk": network.trunk.without_neighbours(checked.inputs),
        }
        for name, part in plainer.items():
            whole, errors = getattr(network, name), self._errors(network, checked)
            setattr(network, name, part)
            if (self._errors(network, checked) > chance * errors).any():
                setattr(network, name, whole)
        return network

    def _loss(self, network: Network, batch: Batch, target: Network | None = None) -> Tensor:
        clone, team, *others = self._errors(network, batch, target)
        # The logarithm gives cloning more weight the more predictable the log is, which is when
        # the policy leans on the clone.
        return CONSTANTS.cloning * (0.1 + clone).log() + team + CONSTANTS.valuing * sum(others)

    def _errors(self, network: Network, batch: Batch, target: Network | None = None) -> Tensor:
        """Of the clone, the team's reward, any rewards of single agents, and their values."""
        hidden = network.trunk(batch.inputs)
        seen, choices = (hidden, batch.steps, batch.inputs.crowd[:, None]), network.choices
        cloned, taken = network.clone(*seen), partial(choices.taken, batch)
        errors = [choices.surprise(batch, cloned)]
        paid = taken(network.rewards(hidden))
        gains, own = paid[..., 0], paid[..., -1]
        now, before, weights = self.teams[:, batch.teams]
        missed = self.gain * batch.team_means(gains)[:, 0] + network.carry * before - now
        errors += [(weights * missed.square()) @ batch.team_shares]
        if self.own is not None:
            missed = own - batch.team_means(own) - self.own[batch.teams]
            errors += [batch.mean(missed.square())]
        if target is not None:
            # Cloning coin flips would only shake the trunk, so it counts as far as it succeeds.
            shown = choices.variety(cloned.detach())
            errors[0] = errors[0].detach().lerp(errors[0], (10 * shown).clamp(0.1, 1))
            future, known = self.batches.next_values(batch, target.best_values)
            future *= (batch.steps + 1 < (self.experience.horizon or math.inf))[..., None]
            paid = paid.detach() + self.levels if self.logged is None else self.logged[batch.teams]
            missed = taken(network.values(*seen)) - paid / self.spans - self.discounts * future
            errors += [batch.mean(missed.square().sum(-1) * known)]
        return torch.stack(errors)
