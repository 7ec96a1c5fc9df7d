"""A small mean-field MDP that is linear in the mean embedding, with exact optimal values."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.data.trajectories import Trajectories
from safari_torch.envs.actors import Actor, View
from safari_torch.envs.epidemic import binomial
from safari_torch.envs.task import Task
from safari_torch.runtime.errors import require
from safari_torch.runtime.seeding import draw

SITES, MOODS = 3, 2
# A state is one number, whose digits are the mood, the site and then each trait.
CELLS, TRAIT_LEVELS, MOST_TRAITS = SITES * MOODS, 1 << 14, 4
# The weather, drawn afresh for the whole crowd at each step, sets each agent's chance of mood 1.
WEATHERS = (0.1, 0.5, 0.9)
# PAY[site][action][mood of the agent met]. Actions: work, climb, trade.
PAY = (
    ((0.3, 0.3), (0.1, 0.1), (0.0, 0.7)),
    ((0.5, 0.4), (0.2, 0.2), (0.1, 0.8)),
    ((1.0, 0.7), (0.3, 0.3), (0.5, 1.0)),
)
# The small unit keeps the reward's Hilbert norm under 1, as Assumption 3 asks.
PAY_UNIT = 0.25
# SHIFT[action][mood of the agent met] = chances of moving down a site, staying, moving up.
SHIFT = (
    ((0.1, 0.9, 0.0), (0.3, 0.7, 0.0)),
    ((0.0, 0.1, 0.9), (0.1, 0.5, 0.4)),
    ((0.5, 0.5, 0.0), (0.2, 0.8, 0.0)),
)


class Linear(Task[Tensor]):
    """Agents on a ladder of three sites, whose pay and moves depend on the crowd's mood.

    A state is a site and a mood, observed one-hot. With `d` the others' distribution of moods,
    `r = Σ_y d(y)·pay[site, a, y]` and `p(site') = Σ_y d(y)·moves[site, a, y, site']`: both are
    linear in the mean embedding of `kernel=linear`, which is the paper's equation 4. Moods come
    from common noise, so the part of the mean field that matters does not depend on the policy.

    Args:
        traits: Further columns, uniform and drawn afresh at each step, that affect nothing. They
            make the states continuous, so that a kernel's spectrum need not be finite.
    """

    n_actions = len(SHIFT)

    def __init__(
        self,
        n_agents: int = 10,
        horizon: int = 8,
        device: torch.device | str = "cpu",
        traits: int = 0,
    ) -> None:
        super().__init__(n_agents, horizon, device)
        require(n_agents >= 2, f"the linear task needs at least 2 agents, not {n_agents}")
        require(0 <= traits <= MOST_TRAITS, f"traits must be from 0 to {MOST_TRAITS}, not {traits}")
        self.traits, self.n_features = traits, CELLS + traits
        self.weathers = torch.tensor(WEATHERS, dtype=torch.float64, device=self.device)
        self.pay = PAY_UNIT * self.weathers.new_tensor(PAY)
        sites = torch.arange(SITES, device=self.device)
        landing = one_hot((sites[:, None] + sites - 1).clamp(0, SITES - 1), SITES).double()
        self.moves = torch.einsum("ayk,skt->sayt", self.weathers.new_tensor(SHIFT), landing)

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        sites = (SITES * self.uniform(generator, episodes, self.n_agents)).long()
        return self._with_moods(sites, generator)

    def observe(self, state: Tensor) -> Tensor:
        units = CELLS * TRAIT_LEVELS ** torch.arange(self.traits, device=self.device)
        traits = state[..., None] // units % TRAIT_LEVELS / TRAIT_LEVELS
        return torch.cat([one_hot(state % CELLS, CELLS), traits], -1).float()

    def step(
        self, state: Tensor, actions: Tensor, step: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        sites, crowd = state % CELLS // MOODS, self.crowd(state)
        rewards = (self.pay[sites, actions] * crowd).sum(-1)
        chances = (self.moves[sites, actions] * crowd[..., None]).sum(-2)
        return self._with_moods(draw(chances, generator), generator), rewards

    def optimal_q(self, state: Tensor, step: int) -> Tensor:
        """Q* of every agent: `[..., agents] -> [..., agents, actions]`."""
        table = self._optimum[0][step]
        return (table[state % CELLS // MOODS] * self.crowd(state)[..., None, :]).sum(-1)

    def optimal_return(self) -> float:
        return self._optimum[1]

    def reference(self) -> Actor:
        def act(view: View, generator: torch.Generator) -> Tensor:
            return self.optimal_q(view.state, view.step).argmax(-1)

        return act

    def sampled_returns(self, played: Trajectories, occupancy: float = 1.0) -> Tensor:
        # V* minus the summed regrets has the return's mean and far less noise.
        states, regret = (
            played.observations[..., :CELLS].argmax(-1),
            self.pay.new_zeros(len(played)),
        )
        for step in range(self.horizon):
            q = self.optimal_q(states[:, step], step)
            taken = q.gather(-1, played.actions[:, step, :, None])[..., 0]
            regret += (q.amax(-1) - taken).mean(-1)
        return self.optimal_return() - regret

    @cached_property
    def _optimum(self) -> tuple[Tensor, float]:
        """Q* as `[step, site, action, mood of the agent met]`, and the best return."""
        others = self.n_agents - 1
        shares = torch.linspace(0, 1, others + 1, dtype=torch.float64, device=self.device)
        crowds = torch.stack([1 - shares, shares])
        chances = binomial(shares.new_tensor(others), self.weathers, others).mean(0)
        values, tables = shares.new_zeros(SITES), []
        for _ in range(self.horizon):
            tables.append(self.pay + self.moves @ values)
            values = (tables[-1] @ crowds).amax(1) @ chances
        return torch.stack(tables[::-1]), float(values.mean())

    def crowd(self, state: Tensor) -> Tensor:
        """The others' shares of each mood: `[..., agents] -> [..., agents, moods]`."""
        moods = one_hot(state % MOODS, MOODS).double()
        return (moods.sum(-2, keepdim=True) - moods) / (self.n_agents - 1)

    def _with_moods(self, sites: Tensor, generator: torch.Generator) -> Tensor:
        weather = self.weathers[(len(WEATHERS) * self.uniform(generator, len(sites), 1)).long()]
        state = MOODS * sites + (self.uniform(generator, *sites.shape) < weather)
        for trait in range(self.traits):
            levels = (TRAIT_LEVELS * self.uniform(generator, *sites.shape)).long()
            state += CELLS * TRAIT_LEVELS**trait * levels
        return state
