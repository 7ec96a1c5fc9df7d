"""What each logged agent saw, ready to be drawn in batches."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.crowd import CrowdSummary
from safari_torch.embeddings.encoder import NEIGHBOURS, Encoder, Neighbourhood
from safari_torch.embeddings.finite import FiniteMeanEmbedding, blur
from safari_torch.learners.team.experience import GONE, Experience
from safari_torch.memory import ROWS_PER_BLOCK, block_size, blocks
from safari_torch.networks.layers import Inputs

CROWD_FEATURES, CROWD_SAMPLE = 32, 1024
SAMPLE = 1 << 16
# A column counts as a position if it is at least this slow, relative to the slowest.
SLOW_ENOUGH = 0.25
STILL = 2**-12


def thin(rows: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """At most `most` of `rows`, without replacement and in order."""
    if len(rows) <= most:
        return rows
    return rows[torch.randperm(len(rows), generator=generator, device=rows.device)[:most].sort()[0]]


@dataclass(frozen=True)
class Surroundings:
    """`encoder`'s inputs for every logged state, with the costly parts computed once."""

    encoder: Encoder
    own: Tensor  # [states, varying columns]
    team: Tensor  # [states]
    crowds: Tensor  # [teams, summary]
    neighbours: Tensor  # [states, k], rows of `own`
    districts: Tensor  # [states, 1 or 0, varying columns]

    @classmethod
    def fit(
        cls, experience: Experience, kernel: Kernel, generator: torch.Generator
    ) -> Surroundings:
        """Own states and crowds, without neighbours."""
        states, n_teams = experience.states, len(experience.teams)
        sample = blur(thin(states.own, CROWD_SAMPLE, generator).double())
        limits = torch.stack([states.own.amin(0), states.own.amax(0)])
        encoder = Encoder(
            limits=limits,
            varies=limits[0] < limits[1],
            absolute=limits[0] <= limits[1],
            embedding=FiniteMeanEmbedding.fit(kernel, sample, CROWD_FEATURES),
            crowd=None,
            neighbourhood=None,
            head_count=experience.head_count,
        )
        totals = encoder.agent_terms(states.own[:1]).new_zeros(n_teams, 1)
        heads = totals.index_add(0, states.team, states.count[:, None].double())
        totals = totals * encoder.agent_terms(states.own[:1])
        for own, team, count in zip(
            *map(blocks, (states.own, states.team, states.count)), strict=True
        ):
            totals.index_add_(0, team, encoder.agent_terms(own) * count[:, None])
        embeddings = encoder.embed(totals, heads)
        encoder.crowd = CrowdSummary.fit(embeddings)
        crowds = encoder.crowd(embeddings).float()
        no_one = states.team.new_zeros(len(states), 0)
        own = states.own if encoder.varies.all() else states.own[:, encoder.varies]
        return cls(encoder, own, states.team, crowds, no_one, own[:, None][:, :0])

    def __call__(self, rows: Tensor) -> Inputs:
        own, found = self.own.index_select(0, rows), self.neighbours.index_select(0, rows)
        others = self.own.index_select(0, found.flatten()).view(*found.shape, own.shape[1])
        others = torch.cat([others, self.districts.index_select(0, rows)], 1)
        near = self.encoder.neighbourhood
        return Inputs(
            own * self._absolute,
            self.crowds.index_select(0, self.team.index_select(0, rows)),
            others if near is None else near.offsets(own, others),
        )

    @cached_property
    def _absolute(self) -> Tensor:
        return self.encoder.absolute[self.encoder.varies]

    def without_crowd(self) -> Surroundings:
        return replace(self, encoder=self.encoder.but(crowd=None), crowds=self.crowds[:, :0])

    def without_neighbours(self) -> Surroundings:
        encoder = self.encoder.but(neighbourhood=None)
        return replace(
            self,
            encoder=encoder,
            neighbours=self.neighbours[:, :0],
            districts=self.districts[:, :0],
        )

    def without_places(self) -> Surroundings:
        """Hide the columns that say who is near, except as offsets to the neighbours."""
        encoder, absolute = self.encoder, self.encoder.absolute.clone()
        assert encoder.neighbourhood is not None
        absolute[encoder.varies.nonzero()[encoder.neighbourhood.columns, 0]] = False
        return replace(self, encoder=encoder.but(absolute=absolute))

    def without_districts(self) -> Surroundings:
        """Hide the districts' means, by giving their offsets an infinite scale.

        Beside absolute places they would reveal the population's centre, and a policy that
        relies on that fails in a larger population.
        """
        near = self.encoder.neighbourhood
        assert near is not None
        near = near.but(spread=pad(near.spread[:-1], (0, 0, 0, 1), value=torch.inf))
        return replace(self, encoder=self.encoder.but(neighbourhood=near))

    def with_neighbours(self, weights: Tensor) -> Surroundings:
        """Add each agent's nearest others, by distance in columns with these `weights`."""
        columns = weights.nonzero()[:, 0]
        near = Neighbourhood(columns=columns, weights=weights[columns], spread=weights * 0 + 1)
        sizes = self.team.bincount()
        slots = torch.arange(int(sizes.max()), device=sizes.device)
        block = max(1, block_size(ROWS_PER_BLOCK, slots.device) // len(slots))
        starts, wide = pad(sizes.cumsum(0), (1, -1)), torch.empty_like(self.own)[:, None]
        neighbours = self.team.new_empty(len(self.own), NEIGHBOURS, dtype=torch.int32)
        for start, size in zip(starts.split(block), sizes.split(block), strict=True):
            there = slots < size[:, None]
            rows = (start[:, None] + slots) * there
            places, district = near.around(self.own[rows], there)
            neighbours[rows[there]] = (places + start[:, None, None])[there].int()
            wide[rows[there], 0] = district[there]
        some = slice(None, None, -(-len(neighbours) // SAMPLE))
        squares = (
            torch.cat([self.own[neighbours[some]], wide[some]], 1) - self.own[some, None]
        ) ** 2
        squares = squares.mean(0)
        squares[:-1] = squares[:-1].mean(0)
        near.spread = squares.sqrt().clamp_min(1e-3)
        encoder = self.encoder.but(neighbourhood=near)
        return replace(self, encoder=encoder, neighbours=neighbours, districts=wide)

    def pace(self, experience: Experience) -> Tensor:
        """`[columns]`: the root mean square change in one step, at least `STILL`."""
        moves = experience.moves[:: -(-len(experience.moves) // SAMPLE)]
        moves = moves[moves.target != GONE]
        changes = self.own[moves.target] - self.own[moves.source]
        return changes.square().mean(0).sqrt().nan_to_num(0).clamp_min(STILL)

    def position_candidates(self, experience: Experience) -> list[Tensor]:
        """Column weights that may measure who is near: the slowest columns, and the fixed ones.

        Positions differ widely within a population and change little in a step. Their ratio
        is the number of steps that it takes to cross the population.
        """
        if experience.merged or experience.head_count < 2 or not self.own.shape[1]:
            return []
        moves = experience.moves[:: -(-len(experience.moves) // SAMPLE)]
        beside = (moves.source + 1).clamp_max(len(self.own) - 1)
        together = self.team[beside] == moves.team
        apart = (self.own[beside] - self.own[moves.source])[together].square().mean(0).sqrt()
        pace = self.pace(experience)
        differs, moving = apart > STILL, pace > STILL
        slowness = (apart / pace).where(differs & moving, 0)
        slow = slowness > SLOW_ENOUGH * slowness.max()
        candidates = [(1 / pace).where(slow, 0), (1 / apart).where(differs & ~moving, 0)]
        return [weights / weights.max() for weights in candidates if weights.any()]
