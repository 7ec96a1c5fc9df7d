"""The price of each step's capacity, at which the policy's own population just fills it.

A policy leads its agents to other states than the log did, and so to another demand. A sample of
logged moves is therefore reweighted forwards under the policy, by a conditional mean embedding.
The same embedding, read backwards, gives what other prices would change in the plan's values.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.deep import CROWD_KIND
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.planners import LabelPlanner
from safari_torch.learners.safari.planning import Row
from safari_torch.learners.safari.study import SAMPLE, some
from safari_torch.policies.rationing import reprice
from safari_torch.posteriors.flow import Flow
from safari_torch.runtime.seeding import stream

MOST_SCORES = 20_000_000


class Market:
    """Its N states are where P sampled moves led, and then where agents enter."""

    def __init__(self, planner: LabelPlanner) -> None:
        experience, critic = planner.experience, planner.critic
        self.experience, generator = experience, stream(0, "market", critic.features.device)
        self.steps, count, acted = experience.horizon or 1, experience.n_actions, experience.acted
        size = min(2 * SAMPLE, max(SAMPLE // 8, MOST_SCORES // (self.steps * count)))
        actions, slots = experience.cells % count, experience.cells // count
        moves = torch.cat(
            [
                some((experience.known & (actions == a)).nonzero(), size // count, generator)
                for a in range(count)
            ]
        ).unbind(1)
        joins = acted & ~pad(acted, (0, 0, 0, 0, 1, -1))
        # An ongoing log has no start, so its agents enter in any logged state.
        entries = some(
            (joins if experience.horizon else acted).nonzero(), size // 4, generator
        ).unbind(1)
        width = experience.counts.shape[-1]
        self.goes_on = experience.targets[moves] < width
        led = moves[0] + 1, moves[1], experience.targets[moves].clamp_max(width - 1)
        self.places = tuple(
            torch.cat(both)[None, None]
            for both in zip(led, (*entries[:2], slots[entries]), strict=True)
        )
        own = critic.described.representation.features.kinds != CROWD_KIND
        self.features = critic.features[self.places][0, 0][:, own]  # [N, D]
        before = critic.features[(*moves[:2], slots[moves])][:, own]
        self.flow = Flow(before, actions[moves], count)

        heads, teams = acted.sum((1, 2)), experience.active.sum(1).clamp_min(1)
        self.heads, self.joining = heads / teams, joins.sum((1, 2)) / heads.clamp_min(1)
        self.entries = entries[0] * bool(experience.horizon)
        if experience.horizon is None:
            self.heads = self.heads.new_tensor([experience.head_count])
            # Errors would pile up for ever, so no agent is followed for longer than the log shows.
            self.joining = self.heads.new_tensor([1 / min(len(acted), CONSTANTS.backups // 4)])

    def prices(self, planner: LabelPlanner, plan: Row) -> Tensor:
        """`[steps, K]`, starting from those behind `planner`'s `plan`."""
        assert planner.budget is not None
        rows = (Row(*(column[step] for column in plan)) for step in range(self.steps))
        planned = torch.stack([planner.preferences(row, self.places).T for row in rows])[:, None]
        uses, before = planner.budget.uses(planned), planner.capacity_prices[:, None]
        room = planner.budget.room_each(self.heads).float()
        gaps = planned.amax(2, True) - planned
        spread = gaps.where(gaps.isfinite(), 0).amax(2).square().mean().sqrt() + 1e-12
        is_ongoing = self.experience.horizon is None
        discount = planner.discount * (1 - is_ongoing * self.joining[0])
        prices, scores = before.clone(), planned.clone()
        change = flow = self.features.new_zeros(len(self.features))
        sweeps = CONSTANTS.sweeps[is_ongoing]
        for heat in spread * torch.logspace(0, -2, sweeps, device=uses.device)[:, None]:
            change, flow = change * is_ongoing, flow * is_ongoing
            for step in reversed(range(self.steps)):
                scores[step] = planned[step] + discount * self._ahead(change)
                now, then = (
                    ((table[step, 0] - (charges[step] @ uses).T) / heat).logsumexp(0)
                    for table, charges in ((scores, prices), (planned, before))
                )
                change = heat * (now - then)
            for step in range(self.steps):
                weights = self._with_entries(flow, step)[None]
                prices[step], chances = reprice(
                    prices[step], scores[step], weights, uses, room[step], heat
                )
                flow = self._onwards(chances[0] * weights)
        return prices[:, 0]

    def _ahead(self, values: Tensor) -> Tensor:
        """`[N] -> [actions, N]`: the mean of `values` after each action."""
        return self.flow.ahead(values[: len(self.goes_on)] * self.goes_on) @ self.features.T

    def _onwards(self, shares: Tensor) -> Tensor:
        """`[actions, N] -> [N]`: where those `shares` lead. It is `_ahead` transposed."""
        found = self.flow.onwards(shares @ self.features) * self.goes_on
        return pad(found, (0, len(self.entries)))

    def _with_entries(self, flow: Tensor, step: int) -> Tensor:
        entering = pad((self.entries == step).float(), (len(self.goes_on), 0))
        joining = self.joining[step] + 1e-9
        stayed, entered = (x / x.sum().clamp_min(1e-30) for x in (flow, entering))
        mixed = stayed.lerp(entered, joining)
        return mixed / mixed.sum().clamp_min(1e-30)
