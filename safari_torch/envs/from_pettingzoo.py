"""Any PettingZoo `ParallelEnv` with like agents, as a simulator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from safari_torch.data.labels import Labels
from safari_torch.data.trajectories import Trajectories
from safari_torch.envs.actors import Actor, Space, View
from safari_torch.envs.task import Simulator
from safari_torch.runtime.errors import require
from safari_torch.runtime.seeding import derive_seed, stream

MASK = "action_mask"
MAX_STEPS = 100_000


class PettingZoo(Simulator):
    """Plays a `ParallelEnv`. Agents may join and leave, and observations are flattened.

    `Box` actions are amounts, and `MultiDiscrete` ones are whole amounts.
    An action mask is read from the observation's `action_mask` entry, or else from the info's.
    An episode has a true end when its last agents are terminated, not truncated.

    Args:
        horizon: Stop each episode after this many steps; by default it runs to its end.
    """

    def __init__(self, env: ParallelEnv, horizon: int | None = None) -> None:
        require(
            isinstance(env, ParallelEnv),
            f"a task must be built in or a PettingZoo ParallelEnv, not {type(env).__name__}",
        )
        require(horizon is None or horizon >= 1, f"horizon must be at least 1, not {horizon}")
        self.env, self.horizon = env, horizon
        self.slots = {agent: slot for slot, agent in enumerate(env.possible_agents)}
        self.state_spaces = {
            agent: _without_mask(env.observation_space(agent)) for agent in self.slots
        }
        first = env.possible_agents[0]
        choices, self.n_features = env.action_space(first), spaces.flatdim(self.state_spaces[first])
        require(
            isinstance(choices, spaces.Discrete | spaces.Box | spaces.MultiDiscrete),
            f"actions must be Discrete, Box or MultiDiscrete, but {first} has {choices}",
        )
        for agent, space in self.state_spaces.items():
            require(
                env.action_space(agent) == choices and spaces.flatdim(space) == self.n_features,
                f"agents must be alike, but {agent} has {spaces.flatdim(space)} features and "
                f"{env.action_space(agent)}, and {first} has {self.n_features} and {choices}",
            )
        self.choices = choices
        if isinstance(choices, spaces.Discrete):
            self.n_actions, self.first_action = int(choices.n), int(choices.start)
        else:
            self.space = _space(choices)
            self.n_actions = len(self.space.low)

    def rollout(self, actor: Actor, episodes: int, seed: int) -> Trajectories:
        generator = stream(seed, "actor")
        played = [
            self._play(actor, derive_seed(seed, f"episode {index}"), generator)
            for index in self.track(range(episodes), "playing episodes")
        ]
        arrays: dict[str, Any] = {
            name: pad_sequence(
                [episode[name] for episode in played],
                batch_first=True,
                padding_value=self._no_action if name == "actions" else name == "legal",
            )
            for name in played[0]
        }
        if self.space is not None:
            return Trajectories(**arrays, bounds=self.bounds)
        labels = replace(Labels.numbered(self.n_features, 0), actions=self.action_labels)
        return Trajectories(**arrays, n_actions=self.n_actions, labels=labels)

    def close(self) -> None:
        self.env.close()

    def sampled_returns(self, played: Trajectories, occupancy: float = 1.0) -> Tensor:
        # The log's head count, not this policy's, or keeping agents alive would count for nothing.
        return played.returns() * played.head_count / (occupancy * played.n_agents)

    @property
    def _no_action(self) -> float:
        return -1 if self.space is None else torch.nan

    def _as_played(self, chosen: Tensor) -> Any:
        """Each slot's action, as the task takes it."""
        if self.space is None:
            return (chosen + self.first_action).tolist()
        amounts = self.space.fitted(chosen.nan_to_num()).numpy().astype(self.choices.dtype)
        return amounts.reshape(-1, *self.choices.shape)

    def _play(self, actor: Actor, seed: int, generator: torch.Generator) -> dict[str, Tensor]:
        env = self.env
        seen, infos = env.reset(seed=seed)
        views = [self._view(seen, infos, env.agents, 0)]
        actions: list[Tensor] = []
        rewards, ends, owed = [], [], np.zeros(len(self.slots))
        while env.agents and len(actions) != self.horizon:
            require(
                len(actions) < MAX_STEPS,
                f"an episode ran for {MAX_STEPS} steps without ending; set env.horizon",
            )
            acting = list(env.agents)
            acts = np.isin(np.arange(len(self.slots)), [self.slots[agent] for agent in acting])
            chosen = actor(views[-1], generator)[0].clone()
            chosen[torch.from_numpy(~acts)] = self._no_action
            picks = self._as_played(chosen)
            seen, paid, terminated, _, infos = env.step({a: picks[self.slots[a]] for a in acting})
            actions.append(chosen)
            # What an agent is paid as it joins goes with its first action.
            owed += [float(paid.get(agent, 0.0)) for agent in self.slots]
            rewards.append(torch.from_numpy(owed * acts))
            owed *= ~acts
            ends.append(not env.agents and all(terminated.get(agent, False) for agent in acting))
            # Agents that are merely timed out still have a final observation to bootstrap from.
            remaining = [*env.agents, *(a for a in acting if a in seen and not terminated.get(a))]
            views.append(self._view(seen, infos, list(dict.fromkeys(remaining)), len(actions)))
        require(bool(actions), "the task has no agents after reset")
        return {
            "observations": torch.cat([view.observations for view in views]),
            "present": torch.cat([view.present for view in views]),
            "legal": torch.cat([view.legal for view in views]),
            "actions": torch.stack(actions),
            "rewards": torch.stack(rewards),
            "terminated": torch.tensor(ends),
        }

    def _view(self, seen: Any, infos: Any, agents: list[Any], step: int) -> View:
        rows = {a: spaces.flatten(self.state_spaces[a], seen[a]) for a in agents}
        dtype = np.result_type(np.float32, *{np.asarray(row).dtype for row in rows.values()})
        states = np.zeros((1, len(self.slots), self.n_features), dtype)
        present = np.zeros(states.shape[:2], bool)
        legal = np.ones((*present.shape, self.n_actions), bool)
        for agent, row in rows.items():
            slot = self.slots[agent]
            states[0, slot], present[0, slot] = row, True
            in_observation = isinstance(seen[agent], Mapping) and MASK in seen[agent]
            mask = (seen[agent] if in_observation else infos.get(agent, {})).get(MASK)
            # A finished agent's mask is often all zeros, which says nothing about its state.
            if mask is not None and self.space is not None:
                require(_allows_all(mask), "an action mask needs Discrete actions")
            elif mask is not None and np.any(mask):
                legal[0, slot] = mask
        seen, there, allowed = map(torch.from_numpy, (states, present, legal))
        return View(seen, step, there, allowed, space=self.space)


def _space(choices: Any) -> Space:
    if isinstance(choices, spaces.Box):
        low, high = choices.low, choices.high
    else:
        low, high = choices.start, choices.start + choices.nvec - 1
    least, most = (torch.from_numpy(end.astype(np.float64).flatten()) for end in (low, high))
    return Space(least, most, whole=choices.dtype.kind != "f")


def _allows_all(mask: Any) -> bool:
    return all(np.all(part) for part in mask)


def _without_mask(space: spaces.Space[Any]) -> spaces.Space[Any]:
    if not isinstance(space, spaces.Dict):
        return space
    return spaces.Dict([(name, part) for name, part in space.spaces.items() if name != MASK])
