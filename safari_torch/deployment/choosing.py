"""One population's actions, with any trial and any exploring."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safari_torch.deployment.exploring import charges, detours, mixed, within_budget
from safari_torch.embeddings.amounts import AmountScale
from safari_torch.policies.amounts import AmountPolicy
from safari_torch.policies.head import at_actions
from safari_torch.policies.policy import Advice, Policy
from safari_torch.policies.queries import read_query
from safari_torch.policies.team import TeamPlan
from safari_torch.runtime.errors import require
from safari_torch.runtime.seeding import allocate as allocate_shares
from safari_torch.runtime.seeding import draw

NUDGES = (0.15, 0.4)  # Of half an amount's logged range


class Chosen(NamedTuple):
    """Each is `[n]`, or `[n, k]` for amounts. The last two come with a budget."""

    action: Tensor
    probability: Tensor
    q: Tensor
    uncertainty: Tensor
    unfamiliar: Tensor
    priority: Tensor | None = None
    rank: Tensor | None = None


class Chooser:
    def __init__(
        self, policy: Policy, generator: torch.Generator, allocate: bool, explore: float
    ) -> None:
        require(0 <= explore <= 1, f"explore is a share from 0 to 1, such as 0.1, not {explore:g}")
        require(
            not explore or isinstance(policy, TeamPlan),
            "only a policy of algo=safari knows which alternatives are worth exploring",
        )
        self.policy, self.generator, self.explore = policy, generator, explore
        self.draw = allocate_shares if allocate else draw

    def __call__(
        self, states: Tensor, step: int | None, seen: dict[str, Any], ours: Tensor
    ) -> Chosen:
        """All agents are seen. Those that are `ours` `[n]` share their part of any budget."""
        policy, ours = self.policy, ours.to(self.policy.device)
        states = states.to(policy.device)
        if isinstance(policy, AmountPolicy):
            return self._amounts(policy, states, step, seen, ours)
        places, usual = [], partial(_usual, policy, states, step, seen)
        if policy.budget is None:
            advice = policy.advise(states, step, **seen)
            chances = advice.probabilities
            chances = (
                mixed(chances, self._detours(advice, usual(), ours)) if self.explore else chances
            )
            actions = self.draw(chances, self.generator)
            chance = at_actions(chances, actions)
        else:
            advice, wishes = policy.wish(states, step, **seen)
            if not ours.all():
                wishes = wishes._replace(
                    budget=wishes.budget.as_shares(len(ours)), present=ours[None]
                )
            actions, *places = (part[0] for part in wishes.queue(self.generator))
            chances = wishes.chances(actions[None])[0]
            chance = at_actions(chances, actions.clamp_min(0))
            if self.explore and ours.any():
                priced = advice._replace(probabilities=chances, q=advice.q - charges(wishes))
                actions, chance = within_budget(
                    wishes, chances, self._detours(priced, usual(), ours), self.generator
                )
        actions = actions.clamp_min(0)
        q, doubt = (at_actions(x, actions) for x in (advice.q, advice.uncertainty))
        return Chosen(actions, chance, q, doubt, advice.unfamiliar, *places)

    def _detours(self, advice: Advice, usual: Tensor, ours: Tensor) -> Tensor:
        assert isinstance(self.policy, TeamPlan)
        found, own = torch.zeros_like(advice.q), Advice(*(part[ours] for part in advice))
        found[ours] = detours(own, usual[ours], self.explore, self.policy.unit)
        return found

    def _amounts(
        self,
        policy: AmountPolicy,
        states: Tensor,
        step: int | None,
        seen: dict[str, Any],
        ours: Tensor,
    ) -> Chosen:
        """The alternatives are a little more or less of one amount."""
        own = policy.advise(states, step, **seen)
        if not self.explore:
            return Chosen(
                own.actions, torch.ones_like(own.q), own.q, own.uncertainty, own.unfamiliar
            )
        radius = next(x for x in policy.modules() if isinstance(x, AmountScale)).radius
        nudges = torch.cat([sign * size * radius.diag() for size in NUDGES for sign in (1, -1)])
        others = (own.actions + nudges[:, None]).clamp(*own.q.new_tensor(policy.labels.bounds).T)
        tried = [own, *(policy.advise(states, step, actions=x, **seen) for x in others)]
        amounts = torch.cat([own.actions[None], others]).transpose(0, 1)
        q, doubt = (torch.stack([x[at] for x in tried], 1) for at in (1, 2))
        chances, is_new = torch.zeros_like(q), (amounts != amounts[:, :1]).any(-1)
        chances[:, 0] = is_new[:, 0] = True
        advice = Advice(chances, q.where(is_new, -torch.inf), doubt, own.unfamiliar)
        chances = mixed(chances, self._detours(advice, 0 * chances, ours))
        picks = self.draw(chances, self.generator)
        chance, q, doubt = (at_actions(x, picks) for x in (chances, q, doubt))
        return Chosen(
            amounts.take_along_dim(picks[:, None, None], 1)[:, 0], chance, q, doubt, own.unfamiliar
        )


@torch.no_grad()
def _usual(policy: Any, states: Tensor, step: int | None, seen: Any) -> Tensor:
    """`[n, actions]`: the chances of today's rule, as the policy cloned it."""
    states, present, legal = (part[None] for part in read_query(policy, states, seen))
    inputs = policy.representation.encoder(states, present)[0]
    return policy.representation(inputs, policy.row(step or 0)[0], legal)[1][0].exp().double()
