"""A PettingZoo task with agents that leave and action masks, and a kernel of a user's own."""

import numpy as np
from gpytorch.kernels import Kernel
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Miners(ParallelEnv):
    """Action 1 rests. Action 2 digs for 1, unless tired. Action 3 leaves for good."""

    def __init__(self, miners=4, mask_in_info=False, steps=6):
        self.metadata = {"name": "miners"}
        self.possible_agents = [f"miner_{index}" for index in range(miners)]
        self.mask_in_info, self.steps = mask_in_info, steps

    def observation_space(self, agent):
        if self.mask_in_info:
            return spaces.Discrete(2)
        return spaces.Dict(observation=spaces.Discrete(2), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self.agents, self.clock = list(self.possible_agents), 0
        draws = np.random.default_rng(seed).integers(2, size=len(self.agents))
        self.tired = dict(zip(self.agents, draws, strict=True))
        return self._views()

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert not any(self.tired[agent] and action == 2 for agent, action in actions.items())
        self.clock += 1
        self.tired = {agent: int(action == 2) for agent, action in actions.items()}
        left = {agent: action == 3 for agent, action in actions.items()}
        over = self.clock == self.steps
        self.agents = [agent for agent in self.agents if not left[agent] and not over]
        seen, infos = self._views()
        return seen, dict(self.tired), left, dict.fromkeys(actions, over), infos

    def _views(self):
        masks = {a: {"action_mask": np.int8([1, 1 - tired, 1])} for a, tired in self.tired.items()}
        if self.mask_in_info:
            return dict(self.tired), masks
        seen = {a: {"observation": tired, **masks[a]} for a, tired in self.tired.items()}
        return seen, {agent: {} for agent in seen}


class Shifts(ParallelEnv):
    """Only action 1 pays. After two steps a is truncated, and c joins with a bonus of 10."""

    closed = 0

    def __init__(self):
        self.metadata, self.possible_agents = {"name": "shifts"}, ["a", "b", "c"]

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self.agents, self.clock = ["a", "b"], 0
        return {agent: np.float32([0]) for agent in self.agents}, {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.clock += 1
        paid = {a: float(action == 1) for a, action in actions.items()}
        paid |= {"c": 10.0} if self.clock == 2 else {}
        cut = {a: self.clock == (2 if a == "a" else 4) for a in paid}
        self.agents = [agent for agent in paid if not cut[agent]]
        return (
            {a: np.float32([self.clock]) for a in paid},
            paid,
            dict.fromkeys(paid, False),
            cut,
            {},
        )

    def close(self):
        Shifts.closed += 1


class Cauchy(Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **params):
        scaled = x1 / self.lengthscale, x2 / self.lengthscale
        return 1 / (1 + self.covar_dist(*scaled, diag=diag, square_dist=True))


def always_first(observations, step):
    return 0 * observations[..., 0].long()
