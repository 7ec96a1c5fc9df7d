"""A batched task, played one episode at a time as a PettingZoo `ParallelEnv`."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

if TYPE_CHECKING:
    from safari_torch.envs.task import Task


def _action_space(task: Task[Any]) -> Box | Discrete[np.int64]:
    if task.space is None:
        return Discrete(task.n_actions)
    return Box(task.space.low.cpu().numpy(), task.space.high.cpu().numpy())


class TaskEnv(ParallelEnv):
    """Each agent is paid its own reward, or the team's; episodes are truncated at the horizon."""

    def __init__(self, task: Task[Any]) -> None:
        self.task = task
        self.metadata = {"name": f"safari_{type(task).__name__.lower()}_v0", "render_modes": []}
        self.render_mode = None
        self.possible_agents = [f"agent_{index}" for index in range(task.n_agents)]
        self.agents: list[str] = []
        self.observation_spaces = {
            agent: Box(-np.inf, np.inf, (task.n_features,), np.float32)
            for agent in self.possible_agents
        }
        self.action_spaces = {agent: _action_space(task) for agent in self.possible_agents}
        self.generator = torch.Generator(task.device)
        self.generator.seed()

    def observation_space(self, agent: str) -> Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Box | Discrete[np.int64]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        self.world = self.task.reset(1, self.generator)
        return self._observations(), self._infos()

    def step(self, actions: dict[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        agents = self.agents
        if not agents:
            return {}, {}, {}, {}, {}
        given = np.array([[actions[a] for a in agents]], self.action_spaces[agents[0]].dtype)
        chosen = torch.as_tensor(given, device=self.task.device)
        self.world, rewards = self.task.step(self.world, chosen, self.steps, self.generator)
        self.steps += 1
        over = self.steps >= self.task.horizon
        self.agents = [] if over else agents
        return (
            self._observations(),
            dict(zip(agents, rewards[0].expand(len(agents)).tolist(), strict=True)),
            dict.fromkeys(agents, False),
            dict.fromkeys(agents, over),
            self._infos(),
        )

    def _observations(self) -> dict[str, np.ndarray]:
        states = self.task.observe(self.world)[0].cpu().numpy()
        return dict(zip(self.possible_agents, states, strict=True))

    def _infos(self) -> dict[str, dict[str, Any]]:
        names, task = self.possible_agents, self.task
        columns: dict[str, Any] = {}
        if (legal := task.legal(self.world)) is not None:
            columns["action_mask"] = legal[0].to("cpu", torch.int8).numpy()
        if (links := task.links(self.world)) is not None:
            columns["links"] = [[names[x] for x in row if x >= 0] for row in links[0].tolist()]
        return {name: {key: x[at] for key, x in columns.items()} for at, name in enumerate(names)}
