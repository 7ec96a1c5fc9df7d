"""The agents of a PettingZoo task: their types, and their spaces padded to one size."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from safari_torch.envs.actors import Space
from safari_torch.runtime.errors import require

MASK = "action_mask"


class Roster:
    """Without `types`, agents with equal spaces are of one type, named like the first of them."""

    def __init__(self, env: ParallelEnv, types: Mapping[Any, Any] | None) -> None:
        self.slots = {agent: slot for slot, agent in enumerate(env.possible_agents)}
        self.states = {agent: _without_mask(env.observation_space(agent)) for agent in self.slots}
        self.choices: dict[Any, Any] = {agent: env.action_space(agent) for agent in self.slots}
        self.sizes = {agent: spaces.flatdim(space) for agent, space in self.states.items()}
        first = env.possible_agents[0]
        self.is_discrete = isinstance(self.choices[first], spaces.Discrete)
        for agent, choices in self.choices.items():
            require(
                isinstance(choices, spaces.Discrete | spaces.Box | spaces.MultiDiscrete),
                f"actions must be Discrete, Box or MultiDiscrete, but {agent} has {choices}",
            )
            require(
                isinstance(choices, spaces.Discrete) == self.is_discrete,
                f"labels and amounts do not mix, but {agent} has {choices}, "
                f"and {first} has {self.choices[first]}",
            )
            require(types is None or agent in types, f"types does not name the agent {agent}")
        self.amounts = {a: _space(x) for a, x in self.choices.items() if not self.is_discrete}
        self.counts = {a: spaces.flatdim(x) for a, x in self.choices.items()}
        self.counts |= {agent: len(space.low) for agent, space in self.amounts.items()}
        self.models: dict[str, Any] = {}  # One agent of each type
        names = [self._type(agent, types) for agent in self.slots]
        found = torch.tensor([[*map(list(self.models).index, names)]])
        self.types = found if len(self.models) > 1 else None

    @property
    def space(self) -> Space | None:
        """The amounts that any agent takes."""
        if self.is_discrete:
            return None
        lows, highs, whole = zip(*self.amounts.values(), strict=True)
        low, high = pad_sequence([*lows], False, np.inf), pad_sequence([*highs], False, -np.inf)
        return Space(low.amin(1), high.amax(1), all(whole))

    def lacks(self, features: list[str], amounts: list[str]) -> dict[str, list[str]] | None:
        """As `Labels.types`."""
        found = {
            name: features[self.sizes[agent] :] + amounts[self.counts[agent] :]
            for name, agent in self.models.items()
        }
        return None if self.types is None else found

    def played(self, agent: Any, chosen: Tensor) -> Any:
        """An action as the task takes it. Amounts that the agent lacks become NaN in `chosen`."""
        choices, count = self.choices[agent], self.counts[agent]
        if self.is_discrete:
            return int(chosen) + int(choices.start)
        amounts = self.amounts[agent].fitted(chosen[:count].nan_to_num())
        if self.types is not None:
            chosen[:count], chosen[count:] = amounts, torch.nan
        return amounts.numpy().astype(choices.dtype).reshape(choices.shape)

    def _type(self, agent: Any, given: Mapping[Any, Any] | None) -> str:
        def is_like(other: Any) -> bool:
            same_size = self.sizes[agent] == self.sizes[other]
            return same_size and self.choices[agent] == self.choices[other]

        if given is not None:
            name = str(given[agent])
        else:
            name = re.sub(r"_\d+$", "", str(agent))
            name = str(agent) if name in self.models else name
            name = next((known for known, x in self.models.items() if is_like(x)), name)
        model = self.models.setdefault(name, agent)
        require(is_like(model), f"{agent} and {model} are of one type, but their spaces differ")
        return name


def _space(choices: Any) -> Space:
    if isinstance(choices, spaces.Box):
        low, high = choices.low, choices.high
    else:
        low, high = choices.start, choices.start + choices.nvec - 1
    least, most = (torch.from_numpy(end.astype(np.float64).flatten()) for end in (low, high))
    return Space(least, most, whole=choices.dtype.kind != "f")


def _without_mask(space: spaces.Space[Any]) -> spaces.Space[Any]:
    if not isinstance(space, spaces.Dict):
        return space
    return spaces.Dict([(name, part) for name, part in space.spaces.items() if name != MASK])
