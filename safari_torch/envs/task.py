"""What every simulator offers, and the loop shared by the batched tasks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.envs.actors import Actor, Noisy, Playable, Space, View, act_randomly
from safari_torch.runtime.errors import SettingError, require
from safari_torch.runtime.memory import spare_bytes, too_large
from safari_torch.runtime.seeding import stream

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv

State = TypeVar("State")
RANDOM_ACTION_CHANCES = {"medium": (0.7,), "expert": (0.1,), "mixed": (1.0, 0.7, 0.1)}


class Simulator(ABC):
    """Anything that plays whole episodes."""

    horizon: int | None
    n_actions: int  # Or the number of amounts, where there is a `space`
    n_features: int
    space: Space | None = None
    first_action = 0  # The task's own number for the action with index 0
    # Wraps each long loop; the trainer puts a progress bar here.
    track: Callable[[range, str], Iterable[int]] = staticmethod(lambda steps, description: steps)

    @abstractmethod
    def rollout(self, actor: Actor, episodes: int, seed: int) -> Trajectories:
        """Play `episodes` episodes. Their starts and noise depend on `seed`, not on `actor`."""

    @property
    def action_labels(self) -> list[str]:
        return [str(self.first_action + index) for index in range(self.n_actions)]

    @property
    def bounds(self) -> list[list[float]] | None:
        """`[low, high]` for each amount."""
        return None if self.space is None else torch.stack(self.space[:2], 1).tolist()

    def close(self) -> None:  # noqa: B027, as most hold nothing
        """Release whatever the simulator holds."""

    def reference(self) -> Actor | None:
        """A strong controller that may see everything, if the task has one."""
        return None

    def optimal_return(self) -> float | None:
        """The best expected return, where it can be computed."""
        return None

    def upper_bound(self) -> float | None:
        """A return that no policy can expect to beat, where the optimum itself is not known."""
        return None

    def exact_return(self, policy: Playable) -> float | None:
        """A policy's expected return, where it can be computed."""
        return None

    def sampled_returns(self, played: Trajectories, occupancy: float = 1.0) -> Tensor:
        """`[episodes]`: unbiased samples of the return of whoever played these episodes.

        Where agents come and go, their rewards are divided by `occupancy` times their number.
        """
        return played.returns()

    def cut_to(self, horizon: int | None) -> Self:
        """This simulator, with episodes of at most `horizon` steps."""
        if horizon is None or (self.horizon is not None and self.horizon <= horizon):
            return self
        shorter = copy.copy(self)
        shorter.horizon = horizon
        vars(shorter).pop("_optimum", None)  # The tasks cache it, and it depends on the horizon.
        return shorter

    def logging_policy(self, quality: str) -> Actor:
        """The actor behind the `random`, `medium`, `expert` or `mixed` log."""
        if quality == "random":
            return act_randomly
        require(
            quality in RANDOM_ACTION_CHANCES,
            f"a log is random, medium, expert or mixed, not {quality!r}",
        )
        reference = self.reference()
        if reference is None:
            raise SettingError(
                f"data={quality} needs a reference controller, which this task lacks: "
                "use data=random, or give data.policy"
            )
        return Noisy(reference, *RANDOM_ACTION_CHANCES[quality])

    def collect(self, policy: str | Actor, episodes: int, seed: int = 0) -> Trajectories:
        """Log episodes from a named logging policy, or from any actor."""
        require(episodes >= 1, f"a log needs at least 1 episode, not {episodes}")
        actor = self.logging_policy(policy) if isinstance(policy, str) else policy
        return self.rollout(actor, episodes, seed)


class Task[State](Simulator):
    """A task that steps a batch of episodes at once, in torch, on any device."""

    horizon: int

    def __init__(self, n_agents: int, horizon: int, device: torch.device | str = "cpu") -> None:
        require(n_agents >= 1, f"n_agents must be at least 1, not {n_agents}")
        require(horizon >= 1, f"horizon must be at least 1, not {horizon}")
        self.n_agents, self.horizon, self.device = n_agents, horizon, torch.device(device)

    @abstractmethod
    def reset(self, episodes: int, generator: torch.Generator) -> State:
        """Draw the first state of each episode."""

    @abstractmethod
    def observe(self, state: State) -> Tensor:
        """`[episodes, agents, features]`, float32."""

    @abstractmethod
    def step(
        self, state: State, actions: Tensor, step: int, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        """The next state, and rewards `[episodes]` or `[episodes, agents]`."""

    def legal(self, state: State) -> Tensor | None:
        """`[episodes, agents, actions]`, if some actions are ruled out."""
        return None

    def links(self, state: State) -> Tensor | None:
        """`[episodes, agents, k]`, if agents are linked. Give the same tensor while they stay."""
        return None

    def types(self, state: State) -> Tensor | None:
        """`[episodes, agents]`, if there are several."""
        return None

    @torch.no_grad()
    def rollout(self, actor: Actor, episodes: int, seed: int) -> Trajectories:
        self.check_size(episodes)
        world, choices = stream(seed, "world", self.device), stream(seed, "actor", self.device)
        free = torch.ones(
            (episodes, self.n_agents, self.n_actions), dtype=torch.bool, device=self.device
        )
        state = self.reset(episodes, world)
        actions: list[Tensor] = []
        rewards: list[Tensor] = []
        seen = self.observe(state)
        observations = seen.new_empty(episodes, self.horizon + 1, *seen.shape[1:])
        observations[:, 0] = seen
        masks: list[Any] = [self.legal(state)]
        links: list[Any] = [self.links(state)]
        types = self.types(state)
        for step in self.track(range(self.horizon), "simulating"):
            legal = free if masks[-1] is None else masks[-1]
            known = links[-1], types, *actions[-1:], *rewards[-1:]
            view = View(seen, step, free[..., 0], legal, state, self.space, *known)
            actions.append(actor(view, choices))
            state, reward = self.step(state, actions[-1], step, world)
            observations[:, step + 1] = seen = self.observe(state)
            masks.append(self.legal(state))
            links.append(self.links(state))
            rewards.append(reward)
        return Trajectories(
            observations,
            torch.stack(actions, 1),
            torch.stack(rewards, 1),
            legal=None if masks[0] is None else torch.stack(masks, 1),
            links=links[0] if all(x is links[0] for x in links) else torch.stack(links, 1),
            types=types,
            n_actions=self.n_actions,
            bounds=self.bounds,
        )

    def check_size(self, episodes: int, key: str = "episodes", later: int = 0) -> None:
        """Refuse to play more episodes at once than memory holds.

        The message names `key`, and a size that leaves `later` bytes for each move.
        """
        slots, limit = (self.horizon + 1) * self.n_agents, spare_bytes(self.device)
        each = slots * (4 * self.n_features + 24)
        most = int(limit / 2 / (each + slots * later))
        require(
            episodes * each <= limit,
            too_large(episodes * each, f"{episodes} episodes of {self.n_agents} agents", limit)
            + (f"; set {key}={most} or fewer" if most else "; use fewer agents or steps"),
        )

    def parallel_env(self) -> ParallelEnv:
        """This task as a PettingZoo `ParallelEnv`."""
        from safari_torch.envs.to_pettingzoo import TaskEnv  # Only now is PettingZoo loaded.

        return TaskEnv(self)

    def uniform(self, generator: torch.Generator, *shape: int) -> Tensor:
        """Float32 draws from [0, 1) on the task's device."""
        return torch.rand(shape, generator=generator, dtype=torch.float32, device=self.device)
