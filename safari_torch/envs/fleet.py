"""A fleet on a graph of zones, whose best plan splits like vehicles."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import linprog
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from safari_torch.envs.actors import Actor, View
from safari_torch.envs.task import RANDOM_ACTION_CHANCES, Task
from safari_torch.runtime.errors import require
from safari_torch.runtime.seeding import draw

LAYOUTS = ("line", "ring", "grid")
TOTAL_DEMAND, PEAK_WIDTH, BACKGROUND = 0.8, 0.22, 0.08
SHORT_TRIPS, TRIP_REACH = 0.5, 1.5


class Fleet(Task[Tensor]):
    """Each vehicle stays (0) or moves to a neighbouring zone, and observes its zone, one-hot.

    With `x` the shares after moving, the team earns `Σ_z min(x_z, demand_z) - move_cost · moved`.
    The vehicles that served demand then end up wherever their trips go.

    Args:
        layout: `line` or `ring` (1 back, 2 on), or a square `grid` (west, east, north, south).
        zones: By default 6, or 25 for a grid.
        varying: The peak of demand travels once around the map in an episode.
        barred: Pairs of zones between which no vehicle may move.
    """

    def __init__(
        self,
        n_agents: int = 100,
        horizon: int = 12,
        layout: str = "line",
        zones: int | None = None,
        move_cost: float = 0.05,
        varying: bool = True,
        barred: Sequence[Sequence[int]] = (),
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(n_agents, horizon, device)
        require(layout in LAYOUTS, f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
        zones = (25 if layout == "grid" else 6) if zones is None else zones
        require(zones >= 3, f"a fleet needs at least 3 zones, not {zones}")
        require(layout != "grid" or math.isqrt(zones) ** 2 == zones, "a grid's zones are a square")
        self.layout, self.move_cost = layout, move_cost
        self.places, self.leads_to = _graph(layout, zones, self.device)
        self.n_features, self.n_actions = self.leads_to.shape
        self.allowed = self.leads_to != torch.arange(zones, device=self.device)[:, None]
        for pair in barred:
            inside = len(pair) == 2 and all(0 <= zone < zones for zone in pair)
            require(inside and pair[1] in self.leads_to[pair[0], 1:], f"barred: {pair} is no edge")
            for start, end in (pair, pair[::-1]):
                self.allowed[start] &= self.leads_to[start] != end
        self.allowed[:, 0] = True

        turns = torch.arange(horizon, dtype=torch.float64, device=self.device) / horizon
        angles = 2 * math.pi * (turns * varying + 0.125)
        peaks = 0.5 + 0.4 * torch.stack([angles.cos(), angles.sin()], 1)
        peaks[:, 1] = 0.5 if layout == "line" else peaks[:, 1]
        bumps = (-torch.cdist(peaks, self.places).square() / (2 * PEAK_WIDTH**2)).exp()
        self.demand = TOTAL_DEMAND * normalize(bumps + BACKGROUND, p=1)
        hops = torch.cdist(self.places, self.places) / torch.pdist(self.places).min()
        far = normalize((-hops / TRIP_REACH).exp().fill_diagonal_(0), p=1)
        self.trips = (
            SHORT_TRIPS * torch.eye(zones, dtype=far.dtype, device=far.device)
            + (1 - SHORT_TRIPS) * far
        )

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        return (self.n_features * self.uniform(generator, episodes, self.n_agents)).long()

    def observe(self, state: Tensor) -> Tensor:
        return one_hot(state, self.n_features).float()

    def legal(self, state: Tensor) -> Tensor:
        return self.allowed[state]

    def step(
        self, state: Tensor, actions: Tensor, step: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        zones = self.leads_to[state, actions].where(self.allowed[state, actions], state)
        shares = self.shares(zones)
        served = shares.minimum(self.demand[step])
        hired = self.uniform(generator, *zones.shape) < (served / shares).gather(1, zones)
        after = draw(self.trips.float()[zones], generator).where(hired, zones)
        return after, served.sum(1) - self.move_cost * (zones != state).double().mean(1)

    def shares(self, zones: Tensor) -> Tensor:
        """`[episodes, agents] -> [episodes, zones]`."""
        totals = self.demand.new_zeros(len(zones), self.n_features)
        return totals.scatter_add_(1, zones, totals.new_ones(zones.shape)) / self.n_agents

    def upper_bound(self) -> float:
        return self._optimum[0]

    def reference(self) -> Actor:
        return lambda view, generator: draw(self._optimum[1][view.step][view.state], generator)

    def logging_policy(self, quality: str) -> Actor:
        strays = {"random": (1.0,), **RANDOM_ACTION_CHANCES}.get(quality)
        return _Habits(self, strays) if strays else super().logging_policy(quality)

    @cached_property
    def _optimum(self) -> tuple[float, Tensor]:
        """The infinite fleet's linear programme: its value, and its plan `[steps, zones, actions]`.

        It may decline trips, and `min` is concave, so no policy for any fleet expects more.
        """
        zones, actions, steps = self.n_features, self.n_actions, self.horizon
        same = np.eye(zones)
        leaving = np.repeat(same, actions, 1)
        arriving = same[self.leads_to.flatten().cpu().numpy()].T
        # Each step's variables are the shares by zone and action, then the demand served.
        holding = np.hstack([leaving, 0 * same])
        after = np.hstack([arriving, self.trips.cpu().numpy().T - same])
        flows = sparse.kron(sparse.eye(steps), holding) - sparse.kron(
            sparse.eye(steps, k=-1), after
        )
        limits = torch.cat([self.allowed.flatten().expand(steps, -1), self.demand[:steps]], 1)
        costs = np.append(
            self.move_cost * (np.arange(zones * actions) % actions > 0), -np.ones(zones)
        )
        solved = linprog(
            np.tile(costs, steps),
            sparse.kron(sparse.eye(steps), np.hstack([-arriving, same])),
            np.zeros(steps * zones),
            flows,
            (np.arange(steps * zones) < zones) / zones,
            [(0, most) for most in limits.flatten().tolist()],
        )
        plan = self.demand.new_tensor(solved.x).view(steps, -1)[:, :-zones].clamp_min(0)
        plan = plan.view(steps, zones, actions) * self.allowed
        plan[..., 0] += 1e-9  # Vehicles stay in a zone that the plan leaves empty.
        return -float(solved.fun), normalize(plan, p=1, dim=-1)


class _Habits:
    """The plan, blended with a habit that is drawn afresh for each episode and zone."""

    def __init__(self, task: Fleet, strays: tuple[float, ...]) -> None:
        self.task, self.strays = task, task.demand.new_tensor(strays)

    def __call__(self, view: View, generator: torch.Generator) -> Tensor:
        task, episodes = self.task, torch.arange(len(view.state), device=view.state.device)
        if view.step == 0:
            draws = -(1 - task.uniform(generator, len(episodes), *task.allowed.shape)).log()
            self.habits = normalize((draws + 1e-9) * task.allowed, p=1, dim=-1)
        stray = self.strays[episodes % len(self.strays), None, None]
        chances = stray * self.habits + (1 - stray) * task._optimum[1][view.step]
        return draw(chances[episodes[:, None], view.state], generator)


def _graph(layout: str, zones: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each zone's place in the unit square, and where each action leads; off the map, nowhere."""
    numbers = torch.arange(zones, device=device)
    if layout == "ring":
        angles = 2 * math.pi * numbers.double() / zones
        places = 0.5 + 0.4 * torch.stack([angles.cos(), angles.sin()], 1)
        return places, (numbers[:, None] + numbers.new_tensor([0, -1, 1])) % zones
    width = math.isqrt(zones) if layout == "grid" else zones
    sizes, cells = (
        numbers.new_tensor([width, zones // width]),
        torch.stack([numbers % width, numbers // width], 1),
    )
    moves = numbers.new_tensor([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])[
        : 5 if layout == "grid" else 3
    ]
    reached = (cells[:, None] + moves).clamp_min(0).minimum(sizes - 1)
    return (cells.double() + 0.5) / sizes, reached[..., 0] + width * reached[..., 1]
