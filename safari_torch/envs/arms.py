"""Restless bandits: agents that move alone, and are tied only by a budget."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.envs.actors import Actor, View
from safari_torch.envs.task import Task
from safari_torch.policies.budgets import Budget
from safari_torch.policies.rationing import ration
from safari_torch.runtime.seeding import draw

PEOPLE = 2048  # Who stand for all in the bound
HEATS = (0.1, 0.01, 0.001)
DISCOUNT = 0.99  # Of Whittle's index


class Model(NamedTuple):
    moves: Tensor  # [..., stages, actions, stages]
    rewards: Tensor  # [..., stages, actions, stages], of each move


class People(NamedTuple):
    stages: Tensor  # [episodes, agents]
    traits: Tensor  # [episodes, agents, ·], uniform from 0 to 1
    model: Model


def at_stage(table: Tensor, stages: Tensor) -> Tensor:
    """`[episodes, agents, stages, ...]` at `[episodes, agents]`."""
    episodes, agents = (torch.arange(size, device=stages.device) for size in stages.shape)
    return table[episodes[:, None], agents, stages]


def whittle(model: Model, action: int = 1) -> Tensor:
    """`[..., stages]`: the price at which `action` is as good as action 0.

    Stages are made passive one by one, the cheapest first, which is exact for an indexable arm.
    """
    moves = model.moves[..., [0, action], :].double()
    rewards = (moves * model.rewards[..., [0, action], :]).sum(-1)
    paid = torch.stack([rewards, rewards.new_tensor([0, 1]).expand_as(rewards)], -1)
    active, index = torch.ones_like(paid[..., 0, :1], dtype=torch.bool), 0 * rewards[..., :1]
    identity = torch.eye(moves.shape[-1], device=moves.device)
    for _ in identity:
        ahead, now = (x[..., 1, :].where(active, x[..., 0, :]) for x in (moves, paid))
        values = torch.linalg.solve(identity - DISCOUNT * ahead, now)
        changes = paid.diff(dim=-2)[..., 0, :] + DISCOUNT * moves.diff(dim=-2)[..., 0, :] @ values
        prices = (changes[..., :1] / changes[..., 1:].clamp_min(1e-9)).where(active, torch.inf)
        is_next = one_hot(prices[..., 0].argmin(-1), len(identity))[..., None] > 0
        index, active = prices.where(is_next, index), active & ~is_next
    return index[..., 0]


class Arms(Task[People]):
    """Each agent observes its stage and its traits. All start in random stages.

    Action 0 is free. Where more is asked than `budget` allows, a random part gets it instead.
    """

    budget: Budget
    n_stages: int

    @abstractmethod
    def model(self, traits: Tensor) -> Model:
        """For `traits` `[..., n_features - 1]`."""

    def reset(self, episodes: int, generator: torch.Generator) -> People:
        luck = self.uniform(generator, episodes, self.n_agents, self.n_features)
        return People(
            (self.n_stages * luck[..., 0]).long(), luck[..., 1:], self.model(luck[..., 1:])
        )

    def observe(self, state: People) -> Tensor:
        return torch.cat([state.stages[..., None].float(), state.traits], -1)

    def step(
        self, state: People, actions: Tensor, step: int, generator: torch.Generator
    ) -> tuple[People, Tensor]:
        asked = one_hot(actions, self.n_actions) * self.budget.uses(state.traits).sum(0).clamp_min(
            1
        )
        asked = asked.where(asked > 0, -torch.inf)
        asked[..., 0] = 0
        served = self.serve(asked, generator)
        moves, rewards = (at_stage(at_stage(x, state.stages), served) for x in state.model)
        stages = draw(moves, generator)
        return state._replace(stages=stages), at_stage(rewards, stages)

    def serve(self, scores: Tensor, generator: torch.Generator) -> Tensor:
        """The best actions within the budget, for `scores` `[episodes, agents, actions]`."""
        luck = self.uniform(generator, *scores.shape[:2])
        return ration(scores, luck >= 0, self.budget, luck)

    def by_table(self, table: Callable[[People], Tensor]) -> Actor:
        """Serves by scores `[steps or 1, episodes, agents, stages, actions]`, worked out once."""
        scores: list[Tensor] = []

        def act(view: View, generator: torch.Generator) -> Tensor:
            if view.step == 0:
                scores[:] = table(view.state)
            now = at_stage(scores[min(view.step, len(scores) - 1)], view.state.stages)
            return self.serve(now.where(view.legal, -torch.inf), generator)

        return act

    def by_whittle(self, model: Callable[[People], Model]) -> Actor:
        def indices(people: People) -> Tensor:
            known = model(people)
            found = [whittle(known, action) for action in range(1, self.n_actions)]
            return torch.stack([0 * found[0], *found], -1)[None]

        return self.by_table(indices)

    def reference(self) -> Actor:
        """Serves by the Q of the bound's prices."""
        return self.by_table(lambda people: self._values(people.model, self._optimum[1], 0)[1])

    def logging_policy(self, quality: str) -> Actor:
        """The whole budget is used: at random, or with a share of it as the reference does."""
        wishes = super().logging_policy(quality)

        def act(view: View, generator: torch.Generator) -> Tensor:
            luck = self.uniform(generator, *view.legal.shape) + 0.01
            scores = luck + 0.1 * one_hot(wishes(view, generator), self.n_actions)
            scores = scores * self.budget.uses(luck).sum(0)
            return self.serve(scores.where(view.legal, -torch.inf), generator)

        return act

    def upper_bound(self) -> float:
        return self._optimum[0]

    @cached_property
    def _optimum(self) -> tuple[float, Tensor]:
        """The linear programme that keeps to the budget on average, by its dual, and its prices.

        Any prices `[steps, K]` give a bound, `E[V_0] + Σ prices · room`. These give the least.
        """
        traits = torch.quasirandom.SobolEngine(self.n_features, True, 0).draw(PEOPLE)
        traits = traits[: PEOPLE if self.n_features > 1 else 1, 1:].to(self.device, torch.float64)
        model, heads = self.model(traits), traits.new_tensor(self.n_agents)
        room = self.budget.room(heads) / heads

        @torch.enable_grad()
        def bound(flat: np.ndarray, heat: float) -> tuple[float, np.ndarray]:
            prices = traits.new_tensor(flat).view(self.horizon, -1).requires_grad_()
            value = self._values(model, prices, heat)[0].mean() + (prices @ room).sum()
            return value.item(), torch.autograd.grad(value, prices)[0].flatten().cpu().numpy()

        flat = np.zeros(self.horizon * len(room))
        for heat in HEATS:
            ends, options = [(0, None)] * len(flat), {"maxfun": 40}
            flat = minimize(bound, flat, (heat,), jac=True, bounds=ends, options=options).x
        return bound(flat, 0)[0], traits.new_tensor(flat).view(self.horizon, -1)

    def _values(self, model: Model, prices: Tensor, heat: float) -> tuple[Tensor, Tensor]:
        """`V_0` `[..., stages]` and each step's Q. With `heat`, the maximum is soft."""
        rewards = (model.moves * model.rewards).sum(-1)
        values, tables = 0 * rewards[..., 0], []
        for charges in (prices @ self.budget.uses(prices)).to(rewards).flip(0):
            tables.append(rewards + (model.moves * values[..., None, None, :]).sum(-1))
            net = tables[-1] - charges
            values = heat * (net / heat).logsumexp(-1) if heat else net.amax(-1)
        return values, torch.stack(tables[::-1])
