"""A log laid out for learning: flat tables of populations, agent states and agent moves.

Agents of one population in the same state are merged into one row with a count, so a task with
few states costs the same for a thousand agents as for ten.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

ENOUGH_BLOCKS = 10
GONE = -1


class Table:
    """Columns of one length, which can be indexed together."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(**{f.name: getattr(self, f.name)[rows] for f in fields(self)})  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))  # type: ignore[arg-type]

    @classmethod
    def join(cls, tables: list[Self]) -> Self:
        names = [field.name for field in fields(cls)]  # type: ignore[arg-type]
        return cls(**{name: torch.cat([getattr(t, name) for t in tables]) for name in names})


@dataclass(frozen=True)
class Teams(Table):
    """One row for each population that was observed, in order of step."""

    episode: Tensor
    frame: Tensor  # Its place on the log's time axis
    step: Tensor  # 0 throughout an ongoing log
    active: Tensor  # Someone acted, within the horizon.
    reward: Tensor
    previous: Tensor  # The row one step earlier, or GONE.
    block: Tensor  # Its episode or block of time, numbered in a random order.
    held_out: Tensor


@dataclass(frozen=True)
class States(Table):
    """One row for each state in each population, in order of team."""

    own: Tensor  # [rows, d], standardised
    legal: Tensor
    team: Tensor
    agent: Tensor  # One of the agents that are in this state
    count: Tensor
    arrivals: Tensor  # How many of them joined after the first step.


@dataclass(frozen=True)
class Moves(Table):
    """One row for each (state, action, next state) in each population, in order of team."""

    source: Tensor
    action: Tensor
    target: Tensor  # The next state's row, or GONE.
    known: Tensor  # False where the log stops or skips, so that GONE does not mean a true end.
    reward: Tensor  # The agents' own mean reward, or 0.
    team: Tensor
    count: Tensor
    held_out: Tensor


class Kept(NamedTuple):
    """The rows of each table that a subset holds."""

    teams: Tensor
    states: Tensor
    moves: Tensor


@dataclass(frozen=True)
class Experience:
    """The tables, with rewards stored as `(reward - reward_centre) / reward_unit`.

    The centre is 0 unless every agent lives to the end, as a shift would otherwise pay agents
    for staying or for leaving.
    """

    teams: Teams
    states: States
    moves: Moves
    n_actions: int
    horizon: int | None
    head_count: float
    reward_centre: float
    reward_unit: float
    own_rewards: bool
    merged: bool
    blocks_are_episodes: bool
    agents_end: bool
    teams_end_early: bool

    @property
    def n_steps(self) -> int:
        return self.horizon or 1

    @cached_property
    def move_starts(self) -> Tensor:
        """`[teams + 1]`: where each team's moves begin."""
        return pad(self.moves.team.bincount(minlength=len(self.teams)).cumsum(0), (1, 0))

    def moves_of(self, teams: Tensor) -> tuple[Moves, Tensor]:
        """These teams' moves, and for each its team's place in `teams`."""
        starts = self.move_starts[teams]
        sizes = self.move_starts[teams + 1] - starts
        places = torch.repeat_interleave(sizes)
        shifts = starts - (sizes.cumsum(0) - sizes)
        return self.moves[torch.arange(len(places), device=teams.device) + shifts[places]], places

    def padded_moves_of(self, teams: Tensor, width: int) -> tuple[Moves, Tensor]:
        """`width` moves for each team, and their places. Those that fill up have the count 0."""
        slots = torch.arange(width, device=teams.device)
        rows, ends = self.move_starts[teams, None] + slots, self.move_starts[teams + 1, None]
        moves = self.moves[rows.minimum(ends - 1).flatten()]
        places = torch.arange(len(teams), device=teams.device)[:, None].expand_as(rows)
        return replace(moves, count=moves.count * (rows < ends).flatten()), places.flatten()

    def team_sums(self, values: Tensor) -> Tensor:
        """`[moves] -> [teams]`: the sum over each team's agents, divided by the head count."""
        totals = values.new_zeros(len(self.teams))
        return totals.index_add_(0, self.moves.team, values * self.moves.count / self.head_count)

    def subset(self, wanted: int, most: int) -> tuple[Experience, Kept]:
        """Whole blocks with about `wanted` moves in all, and the rows that they keep.

        Up to `most` moves are taken to have enough blocks, and always a held-out one.
        """
        teams, moves = self.teams, self.moves
        running = teams.block[moves.team].bincount().cumsum(0)
        enough = ENOUGH_BLOCKS
        if self.blocks_are_episodes:
            enough = min(enough, max(2, int((running <= most).sum())))
        blocks = max(enough, int((running <= wanted).sum()))
        active = teams.active & (teams.block < blocks)
        needed = active | (active[teams.previous] & (teams.previous != GONE))
        state_rows = needed[self.states.team].nonzero()[:, 0]
        move_rows = active[moves.team].nonzero()[:, 0]
        team_number, state_number = renumbering(needed), renumbering(needed[self.states.team])
        teams, states, moves = teams[needed], self.states[state_rows], moves[move_rows]
        smaller = replace(
            self,
            teams=replace(teams, active=active[needed], previous=team_number[teams.previous]),
            states=replace(states, team=team_number[states.team]),
            moves=replace(
                moves,
                source=state_number[moves.source],
                target=state_number[moves.target],
                team=team_number[moves.team],
            ),
        )
        return smaller, Kept(needed.nonzero()[:, 0], state_rows, move_rows)


def renumbering(kept: Tensor) -> Tensor:
    """Each row's number among those kept; dropped rows, and the index GONE, give GONE."""
    return pad((kept.cumsum(0) - 1).where(kept, GONE), (0, 1), value=GONE)
