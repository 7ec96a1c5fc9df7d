"""Any PettingZoo `ParallelEnv`, as a simulator."""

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
from safari_torch.envs.actors import Actor, View
from safari_torch.envs.roster import MASK, Roster
from safari_torch.envs.task import Simulator
from safari_torch.runtime.errors import require
from safari_torch.runtime.seeding import derive_seed, stream

MAX_STEPS = 100_000


class PettingZoo(Simulator):
    """Plays a `ParallelEnv`. Agents may join and leave, and observations are flattened.

    `Box` actions are amounts, and `MultiDiscrete` ones are whole amounts.
    An action mask is read from the observation's `action_mask` entry, or else from the info's.
    An episode has a true end when its last agents are terminated, not truncated.
    An info's `links` entry lists the agents that its own is linked to, until another replaces it.

    Args:
        horizon: Stop each episode after this many steps; by default it runs to its end.
        types: Each agent's type. By default those with equal spaces are of one.
    """

    def __init__(
        self, env: ParallelEnv, horizon: int | None = None, types: Mapping[Any, Any] | None = None
    ) -> None:
        require(
            isinstance(env, ParallelEnv),
            f"a task must be built in or a PettingZoo ParallelEnv, not {type(env).__name__}",
        )
        require(horizon is None or horizon >= 1, f"horizon must be at least 1, not {horizon}")
        self.env, self.horizon = env, horizon
        self.roster = roster = Roster(env, types)
        self.slots, self.space = roster.slots, roster.space
        self.n_features, self.n_actions = max(roster.sizes.values()), max(roster.counts.values())
        if roster.is_discrete:
            self.first_action = int(roster.choices[env.possible_agents[0]].start)

    def rollout(self, actor: Actor, episodes: int, seed: int) -> Trajectories:
        generator = stream(seed, "actor")
        played = [
            self._play(actor, derive_seed(seed, f"episode {index}"), generator)
            for index in self.track(range(episodes), "playing episodes")
        ]
        arrays: dict[str, Any] = {
            name: pad_sequence(
                [episode[name] for episode, _ in played],
                batch_first=True,
                padding_value=self._no_action if name == "actions" else name == "legal",
            )
            for name in played[0][0]
        }
        arrays["links"] = _stacked([links for _, links in played], arrays["present"].shape)
        labels = Labels.numbered(
            self.n_features, self.n_actions, None if self.space is None else []
        )
        if self.roster.types is not None:
            arrays["types"] = self.roster.types.expand(episodes, -1)
            amounts = [] if self.space is None else labels.actions
            labels = replace(labels, types=self.roster.lacks(labels.features, amounts))
        if self.space is not None:
            return Trajectories(**arrays, bounds=self.bounds, labels=labels)
        labels = replace(labels, actions=self.action_labels)
        return Trajectories(**arrays, n_actions=self.n_actions, labels=labels)

    def close(self) -> None:
        self.env.close()

    def sampled_returns(self, played: Trajectories, occupancy: float = 1.0) -> Tensor:
        # The log's head count, not this policy's, or keeping agents alive would count for nothing.
        return played.returns() * played.head_count / (occupancy * played.n_agents)

    @property
    def _no_action(self) -> float:
        return -1 if self.space is None else torch.nan

    def _play(
        self, actor: Actor, seed: int, generator: torch.Generator
    ) -> tuple[dict[str, Tensor], list[Tensor | None]]:
        """One episode's arrays, and its links at each step."""
        env = self.env
        seen, infos = env.reset(seed=seed)
        views = [self._view(seen, infos, env.agents, 0)._replace(links=self._links(infos, None))]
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
            picks = {a: self.roster.played(a, chosen[self.slots[a]]) for a in acting}
            seen, paid, terminated, _, infos = env.step(picks)
            actions.append(chosen)
            # What an agent is paid as it joins goes with its first action.
            owed += [float(paid.get(agent, 0.0)) for agent in self.slots]
            rewards.append(torch.from_numpy(owed * acts))
            owed *= ~acts
            ends.append(not env.agents and all(terminated.get(agent, False) for agent in acting))
            # Agents that are merely timed out still have a final observation to bootstrap from.
            remaining = [*env.agents, *(a for a in acting if a in seen and not terminated.get(a))]
            view = self._view(seen, infos, list(dict.fromkeys(remaining)), len(actions))
            view = view._replace(last_actions=chosen[None], last_rewards=rewards[-1][None])
            views.append(view._replace(links=self._links(infos, views[-1].links)))
        require(bool(actions), "the task has no agents after reset")
        return {
            "observations": torch.cat([view.observations for view in views]),
            "present": torch.cat([view.present for view in views]),
            "legal": torch.cat([view.legal for view in views]),
            "actions": torch.stack(actions),
            "rewards": torch.stack(rewards),
            "terminated": torch.tensor(ends),
        }, [view.links for view in views]

    def _links(self, infos: Any, before: Tensor | None) -> Tensor | None:
        """`[1, n, k]`: `before` itself, unless the `infos` change it."""
        named = {
            agent: infos[agent]["links"] for agent in self.slots if "links" in infos.get(agent, ())
        }
        if not named:
            return before
        rows = [[] for _ in self.slots] if before is None else before[0].tolist()
        for agent, others in named.items():
            for other in others:
                require(other in self.slots, f"{agent} is linked to {other!r}, which is no agent")
            rows[self.slots[agent]] = [self.slots[other] for other in others]
        most = max(1, *map(len, rows))
        links = torch.tensor([[row + [-1] * (most - len(row)) for row in rows]], dtype=torch.int32)
        return before if before is not None and torch.equal(before, links) else links

    def _view(self, seen: Any, infos: Any, agents: list[Any], step: int) -> View:
        rows = {a: spaces.flatten(self.roster.states[a], seen[a]) for a in agents}
        dtype = np.result_type(np.float32, *{np.asarray(row).dtype for row in rows.values()})
        states = np.zeros((1, len(self.slots), self.n_features), dtype)
        present = np.zeros(states.shape[:2], bool)
        legal = np.ones((*present.shape, self.n_actions), bool)
        for agent, row in rows.items():
            slot = self.slots[agent]
            states[0, slot, : len(row)], present[0, slot] = row, True
            count = self.roster.counts[agent]
            legal[0, slot, count:] = self.space is not None
            in_observation = isinstance(seen[agent], Mapping) and MASK in seen[agent]
            mask = (seen[agent] if in_observation else infos.get(agent, {})).get(MASK)
            # A finished agent's mask is often all zeros, which says nothing about its state.
            if mask is not None and self.space is not None:
                require(_allows_all(mask), "an action mask needs Discrete actions")
            elif mask is not None and np.any(mask):
                legal[0, slot, :count] = mask
        seen, there, allowed = map(torch.from_numpy, (states, present, legal))
        return View(seen, step, there, allowed, space=self.space, types=self.roster.types)


def _stacked(played: list[list[Tensor | None]], shape: torch.Size) -> Tensor | None:
    """Each episode's links at each step, as a log holds them."""
    most = max((x.shape[-1] for links in played for x in links if x is not None), default=0)
    if not most:
        return None
    change = any(x is not links[0] for links in played for x in links)
    table = torch.full((len(played), shape[1] if change else 1, shape[2], most), -1).int()
    for episode, links in zip(table, played, strict=True):
        for frame, given in zip(episode, links, strict=False):
            if given is not None:
                frame[:, : given.shape[-1]] = given[0]
    return table if change else table[:, 0]


def _allows_all(mask: Any) -> bool:
    return all(np.all(part) for part in mask)
