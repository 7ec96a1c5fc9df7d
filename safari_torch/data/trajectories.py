"""The one in-memory form of a log."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from safari_torch.data.agent_types import always_empty, checked_types, filled, with_types
from safari_torch.data.amounts import checked_amounts, read_bounds
from safari_torch.data.checks import (
    MAX_ACTIONS,
    as_floats,
    as_mask,
    as_numbers,
    by_frames,
    check_shape,
    check_size,
    extremes,
    refuse,
    refuse_infinite,
)
from safari_torch.data.labels import Labels
from safari_torch.data.links import checked_links
from safari_torch.data.names import Names
from safari_torch.data.native_writing import write_native
from safari_torch.runtime.errors import LogError

ARRAYS = (
    "observations",
    "actions",
    "rewards",
    "present",
    "terminated",
    "legal",
    "propensities",
    "links",
    "types",
)
SETTINGS = ("n_actions", "ongoing", "labels", "is_widened")


class Trajectories:
    """A checked log of E episodes, T steps, n agents, d features and A actions.

    Arrays may be NumPy arrays or tensors; they are kept as tensors. What the masks rule out
    (absent agents, steps after a true end) is never read, and may hold anything.

    Args:
        observations: `[E, T+1, n, d]`, or `[E, T, n, d]` without the final observation.
        actions: `[E, T, n]`, integers from 0, or `[E, T, n, k]`, floats, for k amounts. With
            `present`, -1 or NaN marks an agent's last observation, after which it did not act.
        rewards: `[E, T]` for the team, or `[E, T, n]` for each agent.
        present: `observations`' shape without `d`. Who is there; by default everyone.
        terminated: `[E, T]`. A true end after this step, as against a log that just stops.
        legal: `present`'s shape with a last axis `A`. Allowed actions; by default all.
        propensities: `[E, T, n]`. The chance with which each logged action was taken, or NaN.
        links: `[E, n, k]`, or `present`'s shape with a last axis k if they change. The other
            agents that each one is linked to, padded with -1.
        types: `[E, n]`, integers from 0, or text. A column that a type lacks is NaN throughout.
        n_actions: A, where neither `legal` nor the largest logged action shows it. With amounts, k.
        bounds: What a policy's amounts must stay within: `[low, high]`, one such pair for each
            amount, or some by name. By default the logged range.
        ongoing: The process has no end, and the aim is the long-run reward per step.
        labels: The user's names for features and actions; by default they are numbered.
        is_widened: The states already hold all that a policy takes from history, links and types.
    """

    def __init__(
        self,
        observations: ArrayLike | Tensor,
        actions: ArrayLike | Tensor,
        rewards: ArrayLike | Tensor,
        present: ArrayLike | Tensor | None = None,
        terminated: ArrayLike | Tensor | None = None,
        legal: ArrayLike | Tensor | None = None,
        propensities: ArrayLike | Tensor | None = None,
        *,
        links: ArrayLike | Tensor | None = None,
        types: ArrayLike | Tensor | None = None,
        n_actions: int | None = None,
        bounds: Any = None,
        ongoing: bool = False,
        labels: Labels | None = None,
        is_widened: bool = False,
    ) -> None:
        self.ongoing, self.is_widened = ongoing, is_widened
        self.observations = as_floats("observations", observations)
        self.actions = as_numbers("actions", actions)
        self.rewards = as_floats("rewards", rewards)
        self.propensities = (
            None if propensities is None else as_floats("propensities", propensities)
        )
        self._check_shapes()
        self._read_masks(present, terminated)
        if self.has_amounts:
            self.n_actions: int = self.actions.shape[3]
        else:
            self._read_actions(legal, n_actions)
        unset: Any = [] if self.has_amounts else None
        self.labels = labels or Labels.numbered(self.n_features, self.n_actions, unset)
        named = max(1, len(self.labels.features)), len(self.labels.actions)
        if named != (self.n_features, self.n_actions):
            raise LogError("labels names {} features and {} actions, unlike the log".format(*named))
        self.types = None if types is None else self._read_types(types)
        self.links = (
            None if links is None else checked_links(links, self.present.shape, self.n_steps)
        )
        if self.has_amounts:
            self._read_amounts(legal)
        self._check_values()
        self._read_bounds(bounds)
        # How a table was read: each column's name and role, and the rows dropped as gaps.
        self.roles: list[tuple[str, str]] = []
        self.dropped_rows = 0
        self.origin: Callable[[int, int, int | None], str] | None = None  # A move's row
        self.names: Callable[[], Names] | None = None

    @property
    def n_episodes(self) -> int:
        return self.actions.shape[0]

    @property
    def n_steps(self) -> int:
        return self.actions.shape[1]

    @property
    def n_agents(self) -> int:
        return self.actions.shape[2]

    @property
    def n_features(self) -> int:
        return self.observations.shape[3]

    @property
    def has_amounts(self) -> bool:
        return self.actions.ndim == 4

    @property
    def device(self) -> torch.device:
        return self.observations.device

    @cached_property
    def active(self) -> Tensor:
        """`[E, T]`: the steps at which anyone acted."""
        return self.acted.any(-1)

    @cached_property
    def heads(self) -> Tensor:
        """`[E, T]`: how many agents acted."""
        return by_frames(lambda acted: acted.sum(-1), self.acted)

    @cached_property
    def longest_episode(self) -> int:
        """One more than the last step at which anyone acted."""
        return int(self.active.any(0).nonzero().max()) + 1

    @property
    def is_one_step(self) -> bool:
        return self.ongoing and self.acted.shape[1:] == (1, 1)

    @cached_property
    def head_count(self) -> float:
        """The mean number of agents that act at a step."""
        return int(self.heads.sum()) / int(self.active.sum())

    @cached_property
    def team_rewards(self) -> Tensor:
        """`[E, T]`, float64: the team's reward, or the agents' sum over `head_count`."""
        if self.rewards.ndim == 2:
            return self.rewards.where(self.active, 0).double()
        totals = by_frames(
            lambda paid, acted: paid.where(acted, 0).sum(-1, dtype=torch.float64),
            self.rewards,
            self.acted,
        )
        return totals / self.head_count

    def returns(self, horizon: int | None = None) -> Tensor:
        """`[E]`: each episode's summed team reward up to `horizon`; per step if ongoing."""
        totals = self.team_rewards[:, :horizon].sum(1)
        return totals / self.active[:, :horizon].sum(1).clamp_min(1) if self.ongoing else totals

    def step_weights(self, horizon: int | None = None) -> Tensor:
        """`[E, T]`: weights that sum the team's rewards to the logging policy's expected return.

        Unlike the mean of `returns`, that does not count an episode that was cut as paying 0.
        """
        active = self.active & (torch.arange(self.n_steps, device=self.device) < (horizon or inf))
        if self.ongoing:
            return active.double() / active.sum()
        ended = self.terminated.cumsum(1) > 0
        return active.double() / (active | ended).sum(0).clamp_min(1)

    def place(self, episode: int, step: int, agent: int | None = None) -> str:
        """Where a move stands in the user's table or arrays."""
        if self.origin is not None:
            return self.origin(episode, step, agent)
        return f"episode {episode}, step {step}" + f", agent {agent}" * (agent is not None)

    def links_at(self, episodes: Tensor, frames: Tensor) -> Tensor:
        """`[teams, n, k]`, whether or not they change."""
        assert self.links is not None
        return self.links[episodes] if self.links.ndim == 3 else self.links[episodes, frames]

    def arrays(self) -> dict[str, Tensor]:
        """The arrays by name, as the constructor takes them."""
        return {name: array for name in ARRAYS if (array := getattr(self, name)) is not None}

    def to(self, device: torch.device | str) -> Trajectories:
        """The same log on `device`."""
        if torch.device(device) == self.device:
            return self
        return self.but(**{name: array.to(device) for name, array in self.arrays().items()})

    def save(self, path: Any) -> None:
        """Write the log as a native `.npz` file or a new folder of `.npy` files, atomically."""
        write_native(self, path)

    def __len__(self) -> int:
        return self.n_episodes

    def __getitem__(self, episodes: slice | Tensor) -> Trajectories:
        return self.but(**{name: array[episodes] for name, array in self.arrays().items()})

    def only(self, kept: Tensor) -> Trajectories:
        """The log with just the moves that `kept`, which broadcasts to `[E, T, n]`, marks.

        The rest become gaps. Each kept move still shows where it led.
        """
        acted, frames = self.acted & kept, self.present.shape[1]
        starts = torch.nn.functional.pad(acted, (0, 0, 0, 1))[:, :frames]
        arrivals = torch.nn.functional.pad(acted, (0, 0, 1, 0))[:, :frames] & self.present
        # A last observation cannot stand just before the agent's next move.
        arrivals[:, :-1] &= ~starts[:, 1:]
        moves, mark = (acted[..., None], torch.nan) if self.has_amounts else (acted, -1)
        return self.but(actions=self.actions.where(moves, mark), present=starts | arrivals)

    @property
    def is_one_by_one(self) -> bool:
        """Whether each decision stands alone, so that only all of them are a population."""
        return self.n_steps == self.n_agents == 1

    def one_by_one(self) -> Trajectories:
        """Each move as a decision of its own, after which nothing follows."""
        if self.rewards.ndim == 2 and int(self.heads.max()) > 1:
            raise LogError("data.one_step needs a reward for each decision, not for the team")
        if self.links is not None:
            raise LogError("data.one_step takes each row by itself, so it cannot have links")
        rewards = self.rewards.view(*self.active.shape, -1).expand(self.acted.shape)
        arrays = self.arrays() | {"rewards": rewards}
        arrays = {
            name: array[:, : self.n_steps][self.acted][:, None, None]
            for name, array in arrays.items()
            if name not in ("terminated", "types")
        }
        if self.types is not None:
            arrays["types"] = self.types[:, None].expand_as(self.acted)[self.acted][:, None]
        return self.but(**arrays, terminated=arrays["present"][..., 0], ongoing=True)

    def __repr__(self) -> str:
        return (
            f"Trajectories({self.n_episodes} episodes, {self.n_steps} steps, "
            f"{self.n_agents} agents, {self.n_features} features, {self.labels.choices})"
        )

    def but(self, **changes: Any) -> Trajectories:
        """The same log with some of the constructor's arguments replaced."""
        return Trajectories(**{key: getattr(self, key) for key in ARRAYS + SETTINGS} | changes)

    def widened(self, labels: Labels, numbers: list[int]) -> Trajectories:
        """The log with `labels`' actions, of which its own are those at `numbers`."""
        actions = self.actions
        if numbers != list(range(self.n_actions)):
            actions = actions.new_tensor([*numbers, -1])[actions]
        return self.but(actions=actions, legal=None, n_actions=len(labels.actions), labels=labels)

    def _check_shapes(self) -> None:
        for name, array, axes in (
            ("observations", self.observations, ["episodes", "steps", "agents", "features"]),
            (
                "actions",
                self.actions,
                ["episodes", "steps", "agents"] + ["amounts"] * self.has_amounts,
            ),
        ):
            shape = list(array.shape)
            if len(shape) != len(axes):
                raise LogError(f"{name} has shape {shape}, but needs axes [{', '.join(axes)}]")
            if 0 in shape:
                raise LogError(
                    f"the log is empty: {name} has shape {shape}, with no {axes[shape.index(0)]}"
                )
        episodes, frames, agents, _ = self.observations.shape
        shapes = (episodes, frames - 1, agents), (episodes, frames, agents)
        check_shape("actions", self.actions, *((*x, *self.actions.shape[3:]) for x in shapes))
        check_shape("rewards", self.rewards, self.actions.shape[:2], self.actions.shape[:3])

    def _read_masks(self, present: Any, terminated: Any) -> None:
        frames, steps = self.observations.shape[:3], self.actions.shape[:2]
        yes = torch.ones((), dtype=torch.bool, device=self.device)
        self.present = yes.expand(frames)
        self.terminated = (~yes).expand(steps)
        self.acted = self.present[:, : self.n_steps]
        if terminated is not None:
            self.terminated = as_mask("terminated", terminated, steps)
        if present is None and terminated is None:
            return
        if present is not None:
            self.present = as_mask("present", present, frames)
        ended = torch.nn.functional.pad(self.terminated.cumsum(1) > 0, (1, 0))
        self.present = self.present & ~ended[:, : frames[1], None]
        self.acted = self.present[:, : self.n_steps]
        if present is not None:
            stays = torch.nn.functional.pad(self.present[:, 1:], (0, 0, 0, 1))[:, : self.n_steps]
            moves = ~self.actions.isnan().all(-1) if self.has_amounts else self.actions != -1
            self.acted = self.acted & (stays | moves)
        if not self.acted.any():
            raise LogError("the log is empty: present marks no agent that acts at any step")

    def _read_types(self, given: Any) -> Tensor:
        (types, names), labels = checked_types(given, self.labels, self.present), self.labels
        tables = [(self.observations, self.present), (self.actions, self.acted)]
        if list(labels.types or ()) != names:
            empty = (always_empty(*x, types, len(names)) for x in tables[: 1 + self.has_amounts])
            self.labels = labels = with_types(labels, names, *empty)
        self.observations = filled(*tables[0], types, labels.lacking(labels.owners))
        if self.has_amounts:
            self.actions = filled(*tables[1], types, labels.lacking(labels.actions))
        return types

    def _read_amounts(self, legal: Any) -> None:
        self.actions = checked_amounts(self.actions, self.acted)
        self.legal = self.acted.new_ones(()).expand(*self.present.shape, self.n_actions)
        if legal is not None and not as_numbers("legal", legal).all():
            raise LogError("legal rules out labels, but the actions are amounts; give bounds")
        if self.propensities is not None:
            raise LogError("propensities are the chances of labels, but the actions are amounts")

    def _read_bounds(self, given: Any) -> None:
        if not self.has_amounts:
            if given is not None or self.labels.bounds is not None:
                raise LogError("bounds are for amounts, but the actions are labels")
        elif given is not None or not self.labels.bounds:
            logged = extremes(self.actions, self.acted).T.tolist()
            bounds = logged if given is None else read_bounds(given, self.labels.actions, logged)
            self.labels = replace(self.labels, bounds=bounds)

    def _read_actions(self, legal: Any, n_actions: int | None) -> None:
        mask = None if legal is None else as_numbers("legal", legal)
        if mask is not None:
            width = n_actions or (mask.shape[-1] if mask.ndim else 1)
            shapes = (*self.present.shape, width), (*self.actions.shape, width)
            mask, n_actions = as_mask("legal", mask, *shapes), width
        raw, acted, limit = self.actions, self.acted, n_actions or MAX_ACTIONS
        if raw.is_floating_point():
            fault = "is not an integer; amounts need a last axis, [episodes, steps, agents, k]"
            refuse("actions", raw, lambda part: acted[part] & (raw[part].frac() != 0), fault)
        refuse(
            "actions",
            raw,
            lambda part: acted[part] & ((raw[part] < 0) | (raw[part].long() >= limit)),
            f"is out of range; actions run from 0 to {'' if n_actions else 'at most '}{limit - 1}",
        )
        marked = bool(by_frames(lambda raw, acted: (acted | (raw == -1)).all(-1), raw, acted).all())
        if raw.dtype != torch.long or not marked:
            check_size(
                8 * raw.numel(), "actions", "; store them as int64, with -1 for absent agents"
            )
            self.actions = raw.to(torch.long, copy=True).masked_fill_(~acted, -1)
        self.n_actions = n_actions or int(self.actions.max()) + 1
        everything = acted.new_ones(()).expand(*self.present.shape, self.n_actions)
        if mask is None or mask.all():
            self.legal = everything
            return
        self.legal = mask
        if mask.shape != everything.shape:
            self.legal = torch.cat([mask, everything[:, mask.shape[1] :]], 1)
        refuse(
            "actions",
            self.actions,
            lambda part: (
                acted[part]
                & ~mask[part].gather(-1, self.actions[part].clamp_min(0)[..., None])[..., 0]
            ),
            "is ruled out by legal",
        )

    def _check_values(self) -> None:
        refuse_infinite("observations", self.observations, self.present[..., None])
        refuse_infinite(
            "rewards", self.rewards, self.acted if self.rewards.ndim == 3 else self.active
        )
        if (chances := self.propensities) is not None:
            check_shape("propensities", chances, self.actions.shape)
            refuse(
                "propensities",
                chances,
                lambda part: self.acted[part] & ((chances[part] <= 0) | (chances[part] > 1)),
                "is not a chance above 0 and at most 1",
            )
            if not by_frames(lambda x, acted: ((x > 0) & acted).any(-1), chances, self.acted).any():
                self.propensities = None
