"""Health outreach: whom to call each week, with calls for only a few."""

import torch
from torch import Tensor

from safari_torch.data.labels import Labels
from safari_torch.envs.actors import Actor
from safari_torch.envs.arms import Arms, Model
from safari_torch.policies.budgets import read_budget
from safari_torch.runtime.errors import require


class Outreach(Arms):
    """Each person is left alone (0) or called (1), and earns 1 for being engaged the next week.

    People observe whether they are engaged, and four traits. *Habit* makes either stage last,
    *ease* brings the lapsed back by themselves, *reach* sets what a call does, and the last means
    nothing. The reference is Whittle's index on the true model.

    Args:
        calls: A week's capacity: a count, or a share below 1.
    """

    n_actions, n_features, n_stages = 2, 5, 2

    def __init__(
        self,
        n_agents: int = 200,
        horizon: int = 20,
        calls: float = 0.1,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(n_agents, horizon, device)
        budget = read_budget(Labels.numbered(0, self.n_actions), {1: calls})
        require(budget is not None, "calls must be finite")
        assert budget is not None
        self.budget = budget

    def model(self, traits: Tensor) -> Model:
        habit, ease, reach, _ = traits.unbind(-1)
        lapses = 0.04 + 0.5 * (1 - habit) ** 2
        returns = 0.03 + 0.3 * ease * (1.2 - habit)
        heard = torch.sigmoid(6 * (reach - 0.5))
        called = returns + (0.1 + 0.5 * heard) * (1 - returns), 1 - lapses * (1 - 0.8 * heard)
        engaged = torch.stack([returns, called[0], 1 - lapses, called[1]], -1).unflatten(-1, (2, 2))
        moves = torch.stack([1 - engaged, engaged], -1)
        return Model(moves, moves.new_tensor([0, 1]).expand_as(moves))

    def reference(self) -> Actor:
        return self.by_whittle(lambda people: people.model)
