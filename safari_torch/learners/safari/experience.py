"""A log laid out for learning: S steps of E populations, each with n agents in W states.

Agents of one population in the same state share a slot, so a task with few states costs about
the same for a thousand agents as for ten. With amounts they must share those too, so a slot has
one action.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.data.checks import frame_blocks
from safari_torch.data.links import pairs
from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.amounts import as_mixture
from safari_torch.learners.constants import CONSTANTS


@dataclass(frozen=True)
class Experience:
    """Time is the first axis. States have one frame more than moves, which may be empty."""

    agents: Tensor  # [S + 1, E, W], one of the agents in each slot
    counts: Tensor  # [S + 1, E, W], how many there are
    legal: Tensor  # [S + 1, E, W, actions]
    cells: Tensor  # [S, E, n], each move's slot · actions + action
    targets: Tensor  # [S, E, n], its slot in the next frame, or W if it has none
    acted: Tensor  # [S, E, n]
    known: Tensor  # [S, E, n], false where a record stops or skips without a true end
    rewards: Tensor  # [S, E, n], float64, in `unit`s; the team's is shared out evenly.
    propensities: Tensor | None  # [S, E, n], if logged beside rewards that are each agent's own
    unit: float
    head_count: float
    horizon: int | None  # None for an ongoing log
    amounts: Tensor | None = None  # [S, E, W, k], scaled
    codes: Tensor | None = None  # [S, E, W, terms], which stand for a label's one-hot code
    acts_alone: bool = False  # Whether nothing unseen moves all agents' amounts together
    links: tuple[Tensor, int] | None = None  # Their `pairs`, among the moves of one step or of all

    @classmethod
    def of(cls, log: Trajectories, horizon: int | None, generator: torch.Generator) -> Experience:
        """Lay out the first `horizon` steps. `generator` is on the CPU."""
        steps = horizon or log.n_steps

        def by_time(array: Tensor, frames: int = steps + 1) -> Tensor:
            missing = (0, 0) * (array.ndim - 2) + (0, frames - array.shape[1])
            return pad(array, missing).transpose(0, 1).contiguous()

        present, acted = by_time(log.present), by_time(log.acted, steps)
        slots = by_time(_slots(log, generator))
        width = int(slots.max()) + 1
        numbers = torch.arange(log.n_agents, device=log.device).expand_as(slots)
        counts = slots.new_zeros(*slots.shape[:2], width, dtype=torch.float32)
        counts.scatter_add_(2, slots, present.float())
        agents = torch.zeros_like(counts, dtype=torch.long)
        agents.scatter_reduce_(2, slots, numbers * present, "amax")
        legal, cells = _at_slots(log.legal[..., : _choices(log)], agents), slots[:-1]
        if not log.has_amounts:
            cells = cells * log.n_actions + by_time(log.actions, steps).clamp_min(0)
        if log.rewards.ndim == 3:
            rewards = by_time(log.rewards, steps).double()
        else:
            rewards = by_time(log.team_rewards * log.head_count / log.heads, steps)[..., None]
        rewards = rewards.where(acted, 0)
        unit = float(rewards[acted].std(correction=0)) or float(rewards.abs().max()) or 1.0
        ended = _ends(present, by_time(log.terminated, steps), log.ongoing)
        chances = log.propensities if log.rewards.ndim == 3 or log.n_agents == 1 else None
        return cls(
            agents=agents,
            counts=counts,
            legal=legal | ~legal.any(-1, keepdim=True),
            cells=cells,
            targets=slots[1:].where(present[1:], width),
            acted=acted,
            known=acted & (present[1:] | ended),
            rewards=rewards / unit,
            propensities=chances if chances is None else by_time(chances, steps).where(acted, 1),
            unit=unit,
            head_count=log.head_count,
            horizon=horizon,
            links=_links(log, steps),
        )

    @property
    def n_actions(self) -> int:
        """In one slot."""
        return self.legal.shape[-1]

    @property
    def n_terms(self) -> int:
        """In an action's code."""
        return self.n_actions if self.codes is None else self.codes.shape[-1]

    @property
    def n_rivals(self) -> int:
        """Among how many actions a choice can be the luckiest."""
        return self.n_actions if self.amounts is None else 1 + 2 * self.amounts.shape[-1]

    def logged_amounts(self, log: Trajectories) -> Tensor:
        """`[S, E, W, k]`, in the log's units."""
        return _at_slots(log.actions, self.agents[:-1])

    def coded(self, terms: Tensor) -> Experience:
        """With the `terms` `[S, E, W, T]` of each slot's amounts."""
        return replace(self, codes=as_mixture(terms))

    @property
    def surprises(self) -> Tensor:
        """`[S, E, W, k]`: the codes' linear terms, which are amounts less the clone's mean."""
        assert self.codes is not None and self.amounts is not None  # noqa: PT018
        return self.codes[..., 1 : 1 + self.amounts.shape[-1]]

    @cached_property
    def trials(self) -> float:
        """How many whole teams' shifts by one deviation the `surprises` add up to.

        Many independent agents give hardly any. With labels there is taken to be no lack.
        """
        if self.codes is None:
            return math.inf
        sums = self.by_slot(self.acted.float()) * self.surprises
        means = sums.sum(2) / self.acted.sum(-1, True).clamp_min(1)
        return float(means.square().sum() / (sums * self.surprises).sum() * self.acted.sum())

    @cached_property
    def variation(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each team's mean action `[S, E, ·]`, and the actions' variance within it and overall."""
        heads = self.acted.sum(-1, True)
        if self.amounts is None:
            means = squares = self.by_cell(self.acted.float()).sum(2) / heads.clamp_min(1)
        else:
            shares = self.by_slot(self.acted.float()).mT / heads.clamp_min(1)[..., None]
            means, squares = ((shares @ self.amounts**power)[:, :, 0] for power in (1, 2))
        usual, square, within = (
            (heads * x).sum((0, 1)) / heads.sum() for x in (means, squares, squares - means**2)
        )
        return means, within.sum(), (square - usual**2).sum()

    @cached_property
    def active(self) -> Tensor:
        """`[S, E]`: the teams in which anyone acts."""
        return self.acted.any(-1)

    @cached_property
    def agents_end(self) -> bool:
        return bool((self.known & (self.targets == self.counts.shape[-1]))[:-1].any())

    @cached_property
    def confounds_periods(self) -> bool:
        """Whether comparing agents shows what actions do, and comparing periods cannot add to it.

        In a few long records, whatever moves the actions' shares may move everyone's reward too.
        """
        if self.horizon is not None or self.acted.shape[1] >= CONSTANTS.held_out or self.acts_alone:
            return False
        (_, within, overall), heads = self.variation, self.acted.sum(-1, True)
        apart = within > CONSTANTS.clearly * overall
        own = (self.rewards - self.rewards.sum(-1, True) / heads.clamp_min(1)) * self.acted
        return bool(apart and own.abs().max() > 1e-6 * self.rewards.abs().max())

    def states(self, log: Trajectories) -> Tensor:
        """`[S + 1, E, W, d]`: the raw state in each slot."""
        return _at_slots(log.observations, self.agents)

    def at(self, steps: slice) -> Experience:
        """The moves of some steps."""
        names = "cells", "targets", "acted", "known", "rewards", "amounts", "codes"
        tables = {name: x for name in names if (x := getattr(self, name)) is not None}
        return replace(self, links=None, **{name: table[steps] for name, table in tables.items()})

    def by_cell(self, values: Tensor) -> Tensor:
        """Sum the moves' `values` `[S, E, n]` times their codes by state: `[S, E, W, terms]`."""
        return self.by_slot(values) if self.codes is None else self.by_slot(values) * self.codes

    def by_slot(self, values: Tensor) -> Tensor:
        """Sum the moves' `values` `[S, E, n]` by state and action: `[S, E, W, actions]`."""
        shape = self.legal.shape[-2:]
        totals = values.new_zeros(*values.shape[:2], shape.numel())
        return totals.scatter_add_(2, self.cells, values).unflatten(2, shape)

    def of_moves(self, table: Tensor) -> Tensor:
        """Look up each move's state and action in `[S, E, W, terms]`."""
        table = table if self.codes is None else (table * self.codes).sum(-1)
        return table.flatten(2).gather(2, self.cells)

    def next_values(self, values: Tensor, at_end: Tensor | float) -> Tensor:
        """The states' `values` `[S + 1, E, W]` after each move, and `at_end` after a true end."""
        return (pad(values[1:] - at_end, (0, 1)) + at_end).gather(2, self.targets)


def likeness(now: Tensor, before: Tensor) -> Tensor:
    """The share of `before` that best predicts `now`, from 0 to nearly 1."""
    return ((now * before).sum() / before.square().sum()).nan_to_num(0).clamp(0, 0.999).float()


def _at_slots(array: Tensor, agents: Tensor) -> Tensor:
    frames, episodes = (torch.arange(size, device=array.device) for size in agents.shape[:2])
    return array[episodes[:, None], frames.clamp_max(array.shape[1] - 1)[:, None, None], agents]


def _links(log: Trajectories, steps: int) -> tuple[Tensor, int] | None:
    if log.links is None:
        return None
    links = log.links if log.links.ndim == 3 else log.links[:, :steps].transpose(0, 1)
    return pairs(links), links.shape[:-1].numel()


def _choices(log: Trajectories) -> int:
    return 1 if log.has_amounts else log.n_actions


def _slots(log: Trajectories, generator: torch.Generator) -> Tensor:
    """`[E, frames, n]`: equal numbers, from 0, for a population's agents in equal states."""
    shape = log.n_features + log.n_actions
    probe = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu").to(
        log.device
    )
    slots = torch.zeros_like(log.present, dtype=torch.long)
    for at in frame_blocks(log.observations):
        there, states = log.present[at], log.observations[at].double()
        if log.has_amounts:
            amounts = log.actions[at]
            missing = (0, 0, 0, 0, 0, there.shape[1] - amounts.shape[1])
            states = torch.cat([states, pad(amounts, missing, value=torch.nan)], -1)
        states = states.where(there[..., None], torch.nan)
        # Relative to each column's own range, so that no column is lost in the sum.
        low, high = (
            states.nan_to_num(torch.inf).amin(2, True),
            states.nan_to_num(-torch.inf).amax(2, True),
        )
        scaled = ((states - low) / (high - low)).nan_to_num(0)
        if log.has_amounts:  # An agent that does not act is unlike any that does.
            scaled = scaled - states.isnan().double()
        else:
            scaled = torch.cat([scaled, log.legal[at].double()], -1)
        keys = (scaled * probe).sum(-1)
        keys, order = keys.where(there, torch.inf).sort(-1)
        numbers = pad((keys.diff(dim=-1) > 0).cumsum(-1), (1, 0))
        slots[at] = torch.empty_like(order).scatter_(2, order, numbers) * there
    return slots


def _ends(present: Tensor, terminated: Tensor, ongoing: bool) -> Tensor:
    """`[S, E, n]`: the moves after which an agent earns nothing more."""
    gone = present.flip(0).cumsum(0).flip(0)[1:] == 0
    leaves = gone & present[:-1] & present[1:].any(-1, keepdim=True)
    if ongoing:
        # Where agents vanish by cohort, it is their records that stop, and not they.
        exits = leaves.sum(-1, keepdim=True).float()
        leaves &= exits < CONSTANTS.cohort * exits.mean(0).clamp_min(0.4)
    return leaves | terminated[..., None]
