"""Batches of whole teams, for models that are supervised by the team's reward."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.errors import require
from safari_torch.learners.team.experience import GONE, Experience, Moves
from safari_torch.learners.team.surroundings import Surroundings, thin
from safari_torch.pool import Pool

# A batch has at least 4 teams, or 2 where each has this many moves and would overflow the cache.
HUGE_TEAM = 2500
CHECKED_AGENTS, UPDATES_PER_CHECKED_BATCH = 40_000, 50
# Step h is drawn in proportion to 1 / (h + EARLY_STEPS). Early choices shape the whole episode,
# and later ones can often be predicted by copying what the agent was already doing. This biases
# no conditional mean.
EARLY_STEPS = 3


class TeamBatch(NamedTuple):
    teams: Tensor
    moves: Moves
    places: Tensor  # For each move, its team's place in `teams`.
    shares: Tensor  # For each move, its count over the head count.

    def sums(self, values: Tensor) -> Tensor:
        """`[moves, k] -> [teams, k]`: the team's mean of a per-agent term."""
        totals = values.new_zeros(len(self.teams), values.shape[1])
        return totals.index_add(0, self.places, values * self.shares[:, None])

    def mean(self, values: Tensor) -> Tensor:
        """`[moves] -> []`: the mean over all agents."""
        return values @ self.shares / self.shares.sum()


class TeamBatches:
    """Draws teams that hold about `agents` moves, from those that are not held out."""

    def __init__(self, experience: Experience, agents: int, generator: torch.Generator) -> None:
        self.experience, self.generator = experience, generator
        teams = experience.teams
        self.follows = teams.active & (teams.previous != GONE) & teams.active[teams.previous]
        self.heads = experience.team_sums(torch.ones_like(experience.moves.count))
        self.fitted = (teams.active & ~teams.held_out).nonzero()[:, 0]
        held_out = (teams.active & teams.held_out).nonzero()[:, 0]
        self.held_out = held_out if len(held_out) else self.fitted
        self.per_team = per_team = len(experience.moves) / int(teams.active.sum())
        self.size = max(4 if per_team < HUGE_TEAM else 2, round(agents / per_team))
        most = max(8 * self.size, round(CHECKED_AGENTS / per_team))
        self.checked = thin(self.held_out, most, generator)
        # With batches of one shape, a GPU need not stop to tell the host their size.
        fewest, widest = map(int, experience.move_starts.diff()[teams.active].aminmax())
        self.width = widest if fewest == widest or generator.device.type != "cpu" else None
        self.priorities = 1 / (EARLY_STEPS + teams.step.float())
        self.cumulative = self.priorities[self.fitted].double().cumsum(0)

    def shard(self, pool: Pool) -> None:
        """From now on, draw this process's part of each batch, from its own episodes."""
        blocks = self.experience.teams.block[self.fitted].unique(return_inverse=True)[1]
        require(
            pool.size <= int(blocks.max()) + 1, f"the log is too small for {pool.size} processes"
        )
        self.fitted, self.size = (
            self.fitted[blocks % pool.size == pool.rank],
            -(-self.size // pool.size),
        )
        self.cumulative = self.priorities[self.fitted].double().cumsum(0)

    def draw(self) -> TeamBatch:
        return self._draw(self.fitted, self.cumulative, self.size)

    def draw_checked(self, updates: int) -> TeamBatch:
        """Held-out teams, weighted by step as `draw` weights them; fewer for a short training."""
        cumulative = self.priorities[self.held_out].double().cumsum(0)
        return self._draw(
            self.held_out,
            cumulative,
            min(len(self.checked), self.size * -(-updates // UPDATES_PER_CHECKED_BATCH)),
        )

    def _draw(self, teams: Tensor, cumulative: Tensor, count: int) -> TeamBatch:
        # One draw from each of `count` equal strata.
        places = cumulative.new_empty(count).uniform_(generator=self.generator)
        places += torch.arange(count, device=places.device)
        drawn = teams[torch.searchsorted(cumulative, places / count * cumulative[-1])]
        if self.width is None:
            return self.of(drawn)
        return self._batch(drawn, *self.experience.padded_moves_of(drawn, self.width))

    def of(self, teams: Tensor) -> TeamBatch:
        return self._batch(teams, *self.experience.moves_of(teams))

    def _batch(self, teams: Tensor, moves: Moves, places: Tensor) -> TeamBatch:
        return TeamBatch(teams, moves, places, moves.count / self.experience.head_count)

    def actions(self, actions: Tensor) -> Tensor:
        """Actions as network inputs."""
        return 2.0 * one_hot(actions, self.experience.n_actions).float()

    def gain(self, surroundings: Surroundings) -> float:
        """How much larger one agent's term is than the spread of the team's mean.

        Unrelated agents average out, giving √n; agents that move together give about 1.
        """
        batch = self.of(self.checked)
        terms = torch.cat(
            [surroundings.own[batch.moves.source], self.actions(batch.moves.action)], 1
        )
        terms = terms - terms.mean(0)
        ratio = terms.square().mean() / batch.sums(terms).var(0, correction=0).mean()
        return float(ratio.nan_to_num(1).clamp(1, max(1, self.experience.head_count)).sqrt())

    def level_and_spread(self, targets: Tensor, weights: Tensor) -> tuple[float, float]:
        """The constant per-agent term that best fits team `targets`, and the spread it leaves."""
        level = (weights * targets * self.heads).sum() / (weights * self.heads.square()).sum()
        spread = (weights * (targets - level * self.heads).square()).sum() / weights.sum()
        return float(level.nan_to_num(0)), max(float(spread.nan_to_num(0).sqrt()), 1e-4)
