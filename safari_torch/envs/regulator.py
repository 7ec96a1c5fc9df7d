"""A linear-quadratic mean-field task, whose optimum two Riccati equations give."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.envs.actors import Actor, Space, View, jittered
from safari_torch.envs.task import Task

MOTION, PUSH = ((1.0, 0.4), (0.0, 0.9)), (0.0, 0.5)  # A and B
DRIFT = ((0.0, 0.0), (0.05, 0.05))  # Ā
STATE_COST, MEAN_COST, FORCE_COST = (1.0, 0.2), (1.0, 0.0), 1.0  # The diagonals of Q and Q̄, and R
# Of an agent's own draws, and of those that its whole population shares
START_SPREADS, NOISE_SPREADS = (1.0, 0.7), (0.15, 0.1)
MEDIOCRE_GAINS, LOG_NOISE, EXPERT_NOISE, STRONGEST = (0.25, 0.4), 1.0, 0.3, 8.0


class Solution(NamedTuple):
    """For the deviations from the mean, and for the mean."""

    gains: Tensor  # [steps, 2, features]: the best force is `-gain · x`.
    stiffness: Tensor  # [steps, 2], what a squared miss of that force costs
    value: float


class Regulator(Task[Tensor]):
    """Each agent pushes a mass back to 0. The population's mean drags all along, and costs extra.

    With x an agent's position and velocity, and x̄ the mean, a step is
    `x ← A·x + Ā·x̄ + B·u + noise`, and then the agent pays `x'Qx + x̄'Q̄x̄ + R·u²`. Some of the
    noise is common to all. The team's cost splits into one regulator for `x - x̄` and one for x̄,
    with `A + Ā` and `Q + Q̄`, exactly and for any number of agents.
    """

    n_actions, n_features = 1, 2

    def __init__(
        self, n_agents: int = 30, horizon: int = 10, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__(n_agents, horizon, device)
        self.motion, self.push, self.drift, self.costs, self.mean_costs, self.mediocre_gains = (
            torch.tensor(numbers, dtype=torch.float64, device=self.device)
            for numbers in (MOTION, PUSH, DRIFT, STATE_COST, MEAN_COST, MEDIOCRE_GAINS)
        )
        # Far beyond what a good policy needs. The task itself never clips a force.
        limit = self.push.new_full((1,), STRONGEST).float()
        self.space = Space(-limit, limit)

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        return self._noise(episodes, START_SPREADS, generator)

    def observe(self, state: Tensor) -> Tensor:
        return state.float()

    def step(
        self, state: Tensor, actions: Tensor, step: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        state = state @ self.motion.T + state.mean(1, True) @ self.drift.T + actions * self.push
        state = state + self._noise(len(state), NOISE_SPREADS, generator)
        costs = state.square() @ self.costs + state.mean(1, True).square() @ self.mean_costs
        return state, -(costs + FORCE_COST * actions[..., 0].square()).float()

    def reference(self) -> Actor:
        return lambda view, _: self._best(view.observations, view.step).float()

    def mediocre(self, view: View, generator: torch.Generator) -> Tensor:
        """A rule that pushes too gently, and ignores the crowd and the step."""
        return -view.observations @ self.mediocre_gains.float()[:, None]

    def logging_policy(self, quality: str) -> Actor:
        rules = {
            "medium": jittered(self.mediocre, LOG_NOISE),
            "expert": jittered(self.reference(), EXPERT_NOISE),
            "mixed": jittered(self.mediocre, 2 * LOG_NOISE, LOG_NOISE, EXPERT_NOISE),
        }
        return rules.get(quality) or super().logging_policy(quality)

    def optimal_return(self) -> float:
        return self._optimum.value

    def sampled_returns(self, played: Trajectories, occupancy: float = 1.0) -> Tensor:
        # V* minus the summed regrets has the return's mean and far less noise.
        regret = self.push.new_zeros(len(played))
        for step, stiffness in enumerate(self._optimum.stiffness):
            missed = (played.actions[:, step] - self._best(played.observations[:, step], step))[
                ..., 0
            ]
            parts = missed.var(1, correction=0), missed.mean(1).square()
            regret += torch.stack(parts, 1) @ stiffness
        return self.optimal_return() - regret

    def _best(self, states: Tensor, step: int) -> Tensor:
        (own, shared), mean = self._optimum.gains[step], states.double().mean(1, True)
        return -((states - mean) @ own + mean @ shared)[..., None]

    def _noise(
        self, episodes: int, spreads: tuple[float, float], generator: torch.Generator
    ) -> Tensor:
        draws = self.push.new_empty(episodes, self.n_agents + 1, 2).normal_(generator=generator)
        return spreads[0] * draws[:, 1:] + spreads[1] * draws[:, :1]

    @cached_property
    def _optimum(self) -> Solution:
        """Both Riccati equations, side by side."""
        motions = torch.stack([self.motion, self.motion + self.drift])
        costs = torch.stack([self.costs, self.costs + self.mean_costs]).diag_embed()

        def expected(values: Tensor, spreads: tuple[float, float]) -> float:
            (own, shared), share = (x**2 for x in spreads), 1 / self.n_agents
            traces = values.diagonal(dim1=1, dim2=2).sum(1)
            return float(traces[0] * own * (1 - share) + traces[1] * (shared + own * share))

        values, total, gains, stiffness = 0 * costs, 0.0, [], []
        for _ in range(self.horizon):
            values = values + costs
            total += expected(values, NOISE_SPREADS)
            pull, stiff = (
                (self.push @ values)[:, None] @ motions,
                FORCE_COST + self.push @ values @ self.push,
            )
            values = motions.mT @ values @ motions - pull.mT @ pull / stiff[:, None, None]
            gains.append(pull[:, 0] / stiff[:, None])
            stiffness.append(stiff)
        total += expected(values, START_SPREADS)
        return Solution(torch.stack(gains[::-1]), torch.stack(stiffness[::-1]), -total)
