"""A policy's opinions under its budget, and under others."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.evaluation.verdict.opinions import teams_by_step
from safari_torch.evaluation.verdict.panel import Panel, group_sums
from safari_torch.evaluation.verdict.populations import populations
from safari_torch.policies.budgets import Budget
from safari_torch.policies.policy import Policy
from safari_torch.policies.rationing import clearing
from safari_torch.policies.serving import Wishes

PRICED = 100_000  # Agents who stand for all in the prices


class Rationed(NamedTuple):
    """What a policy wishes for in each of a panel's teams that has an agent."""

    panel: Panel
    teams: Tensor
    wishes: Wishes
    q: Tensor  # [teams, n, actions]

    @classmethod
    def of(cls, policy: Policy, panel: Panel) -> Rationed:
        assert policy.budget is not None
        log, answers = panel.log, []
        for step, teams in teams_by_step(policy, panel):
            place = teams % panel.episodes, teams // panel.episodes
            states, present, legal = populations(policy, log, place, log.present[place])
            advice, (_, preference, present, split) = policy.wish(states, step, present, legal)
            answers.append((teams, advice.q, preference, present, split))
        teams, q, preference, present, split = (
            None if parts[0] is None else torch.cat(parts) for parts in zip(*answers, strict=True)
        )
        return cls(panel, teams, Wishes(policy.budget, preference, present, split), q)  # type: ignore[arg-type]

    def within(self, policy: Policy, budget: Budget) -> Rationed:
        """Only a split needs asking again."""
        if self.wishes.split is not None:
            return Rationed.of(policy.but(budget=budget), self.panel)
        return self._replace(wishes=self.wishes._replace(budget=budget))

    def chances_and_q(self) -> Tensor:
        """`[2, all teams, W, actions]`."""
        experience = self.panel.experience
        found = self.q.new_zeros(2, *experience.legal.flatten(0, 1).shape)
        agents = experience.agents.flatten(0, 1)[self.teams, :, None]
        for at, table in enumerate((self.wishes.chances(), self.q)):
            table = table.reshape(len(agents), -1, table.shape[-1])
            found[at, self.teams] = table.take_along_dim(agents, 1)
        return found

    def prices(self) -> Tensor:
        """`[steps or 1, K]`: what the last agent to be served gains, in the log's units."""
        budget, preference, present, _ = self.wishes
        panel, seats = self.panel, slice(None, None, 1 + present.numel() // PRICED)
        seats = seats if present.shape[1] > 16 * seats.step else slice(None)
        weights = present[:, seats].double()
        room = budget.room(present.sum(1)) * (weights.sum(1) / present.sum(1))[:, None]
        scores = preference[:, seats].where(present[:, seats, None], 0).mT.contiguous()
        prices = clearing(scores, weights, budget.uses(scores), room)
        steps = self.teams[: len(prices)] // panel.episodes * panel.is_episodic
        return group_sums(prices, steps) / steps.bincount().clamp_min(1)[:, None]
