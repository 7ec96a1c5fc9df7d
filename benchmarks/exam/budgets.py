"""Tasks under a budget. Each is a restless bandit, whose linear programme gives a bound."""

from typing import ClassVar

import torch

from safari_torch.data.labels import Labels
from safari_torch.envs import Outreach
from safari_torch.envs.arms import Arms, Model
from safari_torch.policies.budgets import read_budget


def settings(task):
    """What a user tells the learner of a task's budget."""
    if not isinstance(task, Arms):
        return {}
    return getattr(task, "limits", None) or {"budget": {1: task.budget.limits[0].size}}


def outreach_year(seed, people):
    return Outreach(people, 52)


class Limited(Arms):
    """`rules` gives `{(stage, action): (reward, {next stage: chance})}`; the rest stay put.

    An action without a rule for a stage does as action 0 does, but for its `fees`.
    """

    n_actions, fees = 2, (0, 0, 0)

    def __init__(self, n_agents, horizon):
        super().__init__(n_agents, horizon)
        self.budget = read_budget(Labels.numbered(0, self.n_actions), **self.limits)

    def model(self, traits):
        rules, count = self.rules(*traits.unbind(-1)), self.n_stages
        moves, rewards = traits.new_zeros(2, *traits.shape[:-1], count, self.n_actions, count)
        for stage in range(count):
            for action in range(self.n_actions):
                paid, chances = rules.get((stage, action), rules[stage, 0])
                rewards[..., stage, action, :] = torch.as_tensor(paid - self.fees[action])[
                    ..., None
                ]
                for other, chance in chances.items():
                    moves[..., stage, action, other] = chance
                moves[..., stage, action, stage] += 1 - sum(chances.values())
        return Model(moves, rewards)


class Coaching(Limited):
    """A coach's hour starts or finishes a course, which pays later, or helps with a job now.

    So the best order of the stages changes as the end nears.
    """

    n_features, n_stages, limits = 1, 4, {"budget": {1: 0.2}}

    def rules(self):
        idle, pupil, skilled, hired = range(4)
        return {
            (idle, 0): (0.0, {hired: 0.15}),
            (idle, 1): (-1.5, {pupil: 0.9}),
            (pupil, 0): (0.0, {idle: 0.3}),
            (pupil, 1): (-1.5, {skilled: 0.8}),
            (skilled, 0): (1.0, {idle: 0.03}),
            (hired, 0): (0.0, {idle: 0.15}),
            (hired, 1): (1.2, {idle: 0.15}),
        }


class Mechanics(Limited):
    """Machines wear out at their own pace, and differ in worth. A new one cannot be serviced."""

    n_features, n_stages, limits = 3, 5, {"budget": {1: 8}}

    def rules(self, pace, worth):
        wear, output, rules = 0.05 + 0.3 * pace**2, (1.0, 0.95, 0.8, 0.5, 0.0), {}
        for stage, share in enumerate(output):
            rules[stage, 0] = (0.5 + worth) * share, {stage + 1: wear} if stage < 4 else {}
            rules[stage, 1] = -0.1 * stage, {0: 0.95 - 0.1 * stage} if stage else {}
        return rules

    def legal(self, state):
        return torch.stack([state.stages >= 0, state.stages > 0], -1)


class Clinic(Limited):
    """One purse pays for texts, which keep the well on course, and for visits to the unwell."""

    n_actions, n_features, n_stages = 3, 4, 3
    limits: ClassVar = {"prices": {1: 1, 2: 5}, "spend": 120}

    def rules(self, age, phone, distance):
        slips, reads = 0.08 + 0.25 * age, (1.3 * phone - 0.2).clamp(0, 1)
        return {
            (0, 0): (1.0, {1: slips}),
            (0, 1): (1.0, {1: slips * (1 - 0.5 * reads)}),
            (0, 2): (1.0, {1: slips / 3}),
            (1, 0): (0.6, {0: 0.15, 2: slips}),
            (1, 1): (0.6, {0: 0.15 + 0.2 * reads, 2: slips}),
            (1, 2): (0.6, {0: 0.8 - 0.3 * distance}),
            (2, 0): (0.0, {1: 0.06}),
            (2, 2): (0.0, {0: 0.5 - 0.3 * distance, 1: 0.3}),
        }


def clinic_year(seed):
    return Clinic(300, 52)


class Crews(Limited):
    """Patching crews and paving crews each have a cap. Busy roads matter more, and wear faster."""

    n_actions, n_features, n_stages, fees = 3, 3, 4, (0, 0.05, 0.3)
    limits: ClassVar = {"budget": {1: 0.12, 2: 0.03}}

    def rules(self, traffic, drainage):
        wear, rules = 0.04 + 0.15 * traffic + 0.15 * (drainage < 0.3), {}
        for stage in range(4):
            paid = -(0.2 + traffic) * (stage / 3) ** 2
            rules[stage, 0] = paid, {stage + 1: wear} if stage < 3 else {}
            rules[stage, 1] = paid, {stage - 1: 0.9 - 0.25 * stage} if stage else {}
            rules[stage, 2] = paid, {0: 0.95} if stage else {}
        return rules


class Donors(Limited):
    """A letter brings a gift, and tires the donor for a while. The log is one long record."""

    n_features, n_stages, limits = 4, 3, {"budget": {1: 0.15}}

    def __init__(self, seed):
        super().__init__(500, 60)

    def rules(self, wealth, patience, _):
        gift, rests = (2 * wealth).exp() / 4, 0.05 + 0.4 * patience
        return {
            (0, 0): (0.1 * gift, {}),
            (0, 1): (gift, {1: 0.8}),
            (1, 0): (0.0, {0: rests}),
            (1, 1): (0.5 * gift, {2: 0.7}),
            (2, 0): (0.0, {1: rests / 2}),
            (2, 1): (0.15 * gift, {}),
        }
