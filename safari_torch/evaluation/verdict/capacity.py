"""Holding the judge's model of a policy to the policy's budget.

The model follows a rule for one agent. A rule that fills the budget in the logged states would use
more or less in those that it leads to, where the policy would move its threshold. So thresholds
are set for those states, and whatever difference the model still finds is paid at their price.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.evaluation.verdict.panel import group_sums
from safari_torch.evaluation.verdict.rationed import Rationed, Thresholds
from safari_torch.evaluation.verdict.sieve import SAMPLE, Sieve
from safari_torch.policies.rationing import clearing, reprice
from safari_torch.posteriors.flow import Flow

FEATURES, LONG_RUN = 32, 32


def thresholds(sieve: Sieve, rationed: Rationed) -> Thresholds:
    """By weighting the logged rows forwards under the policy, a step at a time."""
    panel, budget = sieve.panel, rationed.wishes.budget
    scores = rationed.by_slot(rationed.wishes.preference).flatten(0, 1)[panel.slot].T[None]
    states = sieve.states.flatten(0, 1)[panel.slot, :FEATURES].double()
    uses, rooms = budget.uses(scores), _rooms(sieve, rationed)
    heat = 3e-3 * scores[scores.isfinite()].std().clamp_min(1e-30)[None]
    steps = panel.rows.step * panel.is_episodic
    led, shown, found = torch.ones_like(panel.weights), torch.ones_like(panel.weights), []
    for step in range(int(steps.max()) + 1):
        rows = (steps == step).nonzero()[:, 0]
        if not len(rows):
            found.append(torch.stack([0 * rooms[0], 1 + 0 * rooms[0]]))
            continue
        flow, own = Flow(states[rows], panel.action[rows], len(uses.T)), scores[..., rows]
        few, room = slice(None, None, 1 + len(rows) // SAMPLE), rooms[rows].mean(0, True)
        for _ in range(1 if panel.is_episodic else LONG_RUN):
            weights = led[panel.before[rows]].where(panel.before[rows] >= 0, 1) + 1e-9
            shares = (weights[few] / weights[few].sum())[None]
            prices = clearing(own[..., few], shares, uses, room)
            chances = reprice(prices, own, weights[None], uses, room, heat)[1][0]
            shown[rows] = weights / weights.mean()
            led[rows] = flow.onwards((chances * shown[rows]) @ states[rows])
        stretch = (uses @ chances.mean(1) / room[0]).nan_to_num(1, 1)
        found.append(torch.stack([prices[0], stretch.where(prices[0] > 0, stretch.clamp_min(1))]))
    prices, stretch = torch.stack(found, 1)
    return Thresholds(prices, stretch, shown)


class Capacity(NamedTuple):
    """For each agent, in the panel's units. Tables by step have one row in an ongoing log."""

    by_feature: Tensor  # [D, K], the use that each feature stands for
    excess: Tensor  # [steps, K], in the logged states
    prices: Tensor  # [steps, K]

    @classmethod
    def of(cls, sieve: Sieve) -> Capacity | None:
        panel, rationed = sieve.panel, sieve.opinions.rationed
        if rationed is None or rationed.thresholds is None:
            return None
        budget, steps = rationed.wishes.budget, panel.rows.step * panel.is_episodic
        uses = budget.uses(panel.weights).T
        by_feature = (uses - uses[sieve.usual])[sieve.mains] * (sieve.mains >= 0)[:, None]
        # The constant counts the agents, with whom a share's room grows.
        shares = uses.new_tensor([limit.size * limit.is_share for limit in budget.limits])
        by_feature[0] = uses[sieve.usual] - shares
        used = sieve.opinions.chances.flatten(0, 1)[panel.slot].double() @ uses
        excess = group_sums(panel.weights[:, None] * (used - _rooms(sieve, rationed)), steps)
        return cls(by_feature, excess, rationed.thresholds.prices / panel.experience.unit)

    def charges(self, drift: Tensor) -> Tensor:
        """`[lags]`, where the states' features differ from the log's by `drift` `[lags, D]`."""
        at_once = pad(self.excess, (0, 0, 0, len(drift) - len(self.excess)))
        return ((drift @ self.by_feature + at_once) * self.prices).sum(1)


def _rooms(sieve: Sieve, rationed: Rationed) -> Tensor:
    """`[N, K]`: each row's share of its team's budget."""
    heads = sieve.panel.experience.acted.sum(-1).flatten()[sieve.panel.team]
    return rationed.wishes.budget.room_each(heads)
