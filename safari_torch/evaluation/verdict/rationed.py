"""A policy's opinions under its budget, and under others."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.evaluation.verdict.opinions import teams_by_step
from safari_torch.evaluation.verdict.panel import Panel
from safari_torch.evaluation.verdict.populations import populations
from safari_torch.policies.budgets import Budget
from safari_torch.policies.policy import Policy
from safari_torch.policies.serving import Wishes


class Thresholds(NamedTuple):
    """They fill a budget in the states that the policy leads to."""

    prices: Tensor  # [steps or 1, K], in the log's units
    stretch: Tensor  # How many times the budget they fill in the logged states
    weights: Tensor  # [N], which give the rows the policy's distribution of states


class _Stretched(Budget):
    factors: Tensor  # [teams, K]

    def room(self, heads: Tensor) -> Tensor:
        return super().room(heads) * self.factors


class Rationed(NamedTuple):
    """What a policy wishes for in each of a panel's teams that has an agent."""

    panel: Panel
    teams: Tensor
    wishes: Wishes
    q: Tensor  # [teams, n, actions]
    thresholds: Thresholds | None = None

    @classmethod
    def of(cls, policy: Policy, panel: Panel) -> Rationed:
        assert policy.budget is not None
        log, answers = panel.log, []
        for step, teams in teams_by_step(policy, panel):
            place = teams % panel.episodes, teams // panel.episodes
            states, present, legal = populations(policy, log, place, log.present[place])
            advice, (_, preference, present, split) = policy.wish(
                states, step, present=present, legal=legal
            )
            answers.append((teams, advice.q, preference, present, split))
        *tables, splits = zip(*answers, strict=True)
        teams, q, preference, present = map(torch.cat, tables)
        split = None if splits[0] is None else torch.cat(splits)
        return cls(panel, teams, Wishes(policy.budget, preference, present, split), q)

    def within(self, policy: Policy, budget: Budget) -> Rationed:
        """Only a split needs asking again."""
        if self.wishes.split is not None:
            return Rationed.of(policy.but(budget=budget), self.panel)
        return self._replace(wishes=self.wishes._replace(budget=budget), thresholds=None)

    def chances_and_q(self) -> tuple[Tensor, Tensor]:
        """Each `[all teams, W, actions]`."""
        wishes = self.wishes
        if self.thresholds is not None:
            stretch = self.thresholds.stretch
            factors = stretch[(self.teams // self.panel.episodes).clamp_max(len(stretch) - 1)]
            wishes = wishes._replace(budget=_Stretched(rows=wishes.budget.rows, factors=factors))
        return self.by_slot(wishes.chances()), self.by_slot(self.q)

    def by_slot(self, table: Tensor) -> Tensor:
        """`[teams, n, actions] -> [all teams, W, actions]`."""
        experience = self.panel.experience
        found = table.new_zeros(experience.legal.flatten(0, 1).shape)
        agents = experience.agents.flatten(0, 1)[self.teams, :, None]
        table = table.reshape(len(agents), -1, table.shape[-1])
        found[self.teams] = table.take_along_dim(agents, 1)
        return found
