"""An SIS epidemic, whose optimum and policy values follow from dynamic programming."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.fft import irfft, rfft

from safari_torch.envs.actors import Actor, Playable, View
from safari_torch.envs.task import Task

FIRST_INFECTED, CONTAGION, RECOVERY = 0.6, 0.81, 0.3
DISTANCING_COST = 0.5
DISTANCING_GRID = 21
# Dynamic programming takes time and memory that grow with the square of the agents. Above the
# first limit a policy's return is sampled, and above the second there is no reference.
MOST_EXACT, MOST_SOLVED = 300, 2000


def binomial(trials: Tensor, chance: Tensor, most: int) -> Tensor:
    """`[..., most + 1]`: the chance of 0 to `most` successes; the arguments broadcast."""
    trials, chance = trials[..., None], chance[..., None]
    wins = torch.arange(most + 1, dtype=chance.dtype, device=chance.device)
    losses = (trials - wins).clamp_min(0)
    ways = (trials + 1).lgamma() - (wins + 1).lgamma() - (losses + 1).lgamma()
    return (ways + wins.xlogy(chance) + losses.xlogy(1 - chance)).exp() * (wins <= trials)


class Epidemic(Task[Tensor]):
    """Each agent goes out (0) or keeps its distance (1), and observes whether it is infected.

    Going out infects a susceptible agent with chance `0.81 · infected share`, and the infected
    recover with chance 0.3. A step costs an agent 1 if infected, plus 0.5 if distancing. The
    infected count is a sufficient state, so values are exact; the optimum is the best shared
    policy whose chance of distancing lies on a grid of 21.
    """

    n_actions, n_features = 2, 1

    def __init__(
        self, n_agents: int = 30, horizon: int = 50, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__(n_agents, horizon, device)

    @cached_property
    def counts(self) -> Tensor:
        return torch.arange(self.n_agents + 1, dtype=torch.float64, device=self.device)

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        return self.uniform(generator, episodes, self.n_agents) < FIRST_INFECTED

    def observe(self, state: Tensor) -> Tensor:
        return state.float()[..., None]

    def step(
        self, state: Tensor, actions: Tensor, step: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        infected = state.float()
        risk = CONTAGION * infected.mean(-1, keepdim=True) * (actions == 0)
        chance = torch.where(state, 1 - RECOVERY, risk)
        return self.uniform(generator, *state.shape) < chance, -infected - DISTANCING_COST * actions

    def reference(self) -> Actor | None:
        def act(view: View, generator: torch.Generator) -> Tensor:
            chance = self._optimum[1][view.step, view.state.sum(-1, keepdim=True)]
            return (~view.state & (self.uniform(generator, *view.state.shape) < chance)).long()

        return act if self.n_agents <= MOST_SOLVED else None

    def logging_policy(self, quality: str) -> Actor:
        return DistancingHabit(self) if quality == "medium" else super().logging_policy(quality)

    def optimal_return(self) -> float | None:
        return self._optimum[0] if self.n_agents <= MOST_SOLVED else None

    def exact_return(self, policy: Playable) -> float | None:
        if self.n_agents > MOST_EXACT:
            return None
        # In population k the first k agents are infected, so the last agent stands for the
        # susceptible and the first for the infected.
        populations = self.observe(self.counts[:-1] < self.counts[:, None])
        values = torch.zeros_like(self.counts)
        for step in self.track(range(self.horizon)[::-1], "evaluating exactly"):
            chances = policy.probabilities(populations, step=step)
            distancing = torch.as_tensor(chances).to(self.counts)[..., 1]
            values = self._backup(distancing[:, -1], distancing[:, 0])(values)
        return self._at_start(values)

    @cached_property
    def _optimum(self) -> tuple[float, Tensor]:
        """The best return, and the susceptible's chance of distancing `[step, count]`."""
        grid = torch.linspace(0, 1, DISTANCING_GRID, dtype=torch.float64, device=self.device)
        values, plan = torch.zeros_like(self.counts), []
        backups = [self._backup(chance, grid[0]) for chance in grid]
        for _ in range(self.horizon):
            values, best = torch.stack([backup(values) for backup in backups]).max(0)
            plan.append(grid[best])
        return self._at_start(values), torch.stack(plan[::-1])

    def _backup(self, healthy_away: Tensor, infected_away: Tensor) -> Callable[[Tensor], Tensor]:
        """The Bellman step over infected counts, given each group's chance of distancing."""
        size, share = self.n_agents, self.counts / self.n_agents
        cost = share + DISTANCING_COST * ((1 - share) * healthy_away + share * infected_away)
        remain = binomial(self.counts, self.counts.new_tensor(1 - RECOVERY), size)
        caught = binomial(size - self.counts, CONTAGION * share * (1 - healthy_away), size)
        # The next count is their sum, which never passes the size, so nothing wraps around.
        moves = irfft(rfft(remain) * rfft(caught), size + 1)
        return lambda values: moves @ values - cost

    def _at_start(self, values: Tensor) -> float:
        start = binomial(self.counts[-1], self.counts.new_tensor(FIRST_INFECTED), self.n_agents)
        return float(start @ values)


class DistancingHabit:
    """Everyone keeps their distance with one chance, drawn uniformly for each episode."""

    def __init__(self, task: Epidemic) -> None:
        self.task = task

    def __call__(self, view: View, generator: torch.Generator) -> Tensor:
        if view.step == 0:
            self.habit = self.task.uniform(generator, len(view.present), 1)
        return (self.task.uniform(generator, *view.present.shape) < self.habit).long()
