"""What a policy prefers, and what a budget lets it do of that."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safari_torch.policies.budgets import Budget
from safari_torch.policies.head import at_actions
from safari_torch.policies.rationing import ration, shared_out
from safari_torch.runtime.errors import BudgetError
from safari_torch.runtime.seeding import stream

LEAST_CHANCE = 1e-12


class Queue(NamedTuple):
    """Whom a policy serves within its budget. Each field is `[..., agents]`."""

    actions: Any
    priority: Any  # In the log's reward units, for each unit of any purse
    rank: Any  # From 1, in each population


class Wishes(NamedTuple):
    """Of populations `[teams, n]`."""

    budget: Budget
    preference: Tensor  # [teams, n, actions], -inf where illegal
    present: Tensor
    split: Tensor | None  # The chances of a policy that splits like agents

    def served(self, luck: Tensor) -> Tensor:
        """`[teams, n]`: actions within the budget, for uniform `luck` `[teams, n, actions]`."""
        scores = self.preference
        if self.split is not None:
            # Gumbel's noise makes the best score a draw from the split, which is then trimmed.
            gumbel = -(-luck.double().clamp(LEAST_CHANCE, 1 - LEAST_CHANCE).log()).log()
            drawn = (self.split + LEAST_CHANCE).log() + gumbel
            scores = drawn.where(scores > -torch.inf, scores)
        return ration(scores, self.present, self.budget, luck[..., 0])

    def draw(self, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """As `served`, with the luck that it drew, or an error where the budget cannot be met."""
        shape, device = self.preference.shape, self.preference.device
        source = device if generator is None else generator.device
        luck = torch.rand(shape, generator=generator, dtype=torch.float64, device=source).to(device)
        actions = self.served(luck)
        if (left := ((actions < 0) & self.present).sum(1)).any():
            heads = self.present[left.argmax()].sum()
            raise BudgetError(
                f"the budget, {self.budget.words}, cannot be met: it leaves {int(left.max())} of "
                f"{int(heads)} agents no legal action"
            )
        return actions, luck

    def queue(self, generator: torch.Generator | None) -> Queue:
        actions, luck = self.draw(generator)
        priority = self._priorities(actions)
        return Queue(actions, priority, self._ranks(actions, priority, luck))

    def chances(self, actions: Tensor | None = None) -> Tensor:
        """`[teams, n, actions]`. Any `actions` that were drawn already spare another draw."""
        actions = self.draw(stream(0, "ties"))[0] if actions is None else actions
        if self.split is None:
            return shared_out(actions, self.preference, self.present)
        split, uses = self.split * self.present[..., None], self.budget.uses(self.split)
        # What the ascent leaves over a limit goes to each agent's best free action.
        kept = self.budget.room(self.present.sum(1)) / (split.sum(1) @ uses.T).clamp_min(1e-30)
        kept = kept.clamp_max(1)[..., None].where(uses > 0, 1).amin(1, True)
        best, free = self.preference.where(uses.sum(0) == 0, -torch.inf).max(-1, True)
        trimmed = (split * kept).scatter_add(-1, free, (split * (1 - kept)).sum(-1, True))
        return trimmed.where(best > -torch.inf, split)

    def _priorities(self, actions: Tensor) -> Tensor:
        """`[teams, n]`: what each agent gains over its best free action, for each unit of a purse.

        That is by its own action if that is a limited one, and else by its best limited one.
        """
        uses, last = self.budget.uses(self.preference), self.budget.limits[-1]
        is_free = uses.sum(0) == 0
        gains = self.preference - self.preference.where(is_free, -torch.inf).amax(-1, True)
        gains = gains.where(~is_free & (self.preference > -torch.inf), -torch.inf)
        if last.action is None:
            gains = gains / uses[-1].where(uses[-1] > 0, 1)
        actions = actions.clamp_min(0)
        return gains.amax(-1).where(is_free[actions], at_actions(gains, actions))

    def _ranks(self, actions: Tensor, priorities: Tensor, luck: Tensor) -> Tensor:
        """`[teams, n]`, from 1: those who are served, and then the others, each by priority."""
        is_served = self.budget.uses(priorities).sum(0)[actions] * (actions >= 0) > 0
        order = luck[..., 0].argsort(1, descending=True)
        for key in (priorities, is_served):
            order = order.gather(
                1, key.gather(1, order).argsort(dim=1, descending=True, stable=True)
            )
        return torch.empty_like(order).scatter_(1, order, torch.ones_like(order).cumsum(1))
