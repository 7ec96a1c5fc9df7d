"""Batches of whole populations, and how long a network trains on them."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.encoder import Inputs
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.study import Study, some
from safari_torch.learners.training.descent import Schedule
from safari_torch.runtime.errors import require
from safari_torch.runtime.pool import Pool


class Batch(NamedTuple):
    """B populations, with a window of w of their slots."""

    teams: Tensor  # [B], counted along steps and then episodes
    window: slice
    steps: Tensor  # [B, 1]; 0 throughout an ongoing log
    inputs: Inputs
    legal: Tensor  # [B, w, actions]
    cells: Tensor  # [B, n], within the window
    acted: Tensor  # [B, n], the moves in the window
    counted: Tensor  # [B, n], those of them that a loss on single agents may use
    teams_counted: Tensor  # [B], likewise for a loss on teams

    def of_moves(self, table: Tensor) -> Tensor:
        """`[B, w, actions] -> [B, n]`."""
        return table.flatten(1).gather(1, self.cells)

    def mean(self, values: Tensor) -> Tensor:
        """`[B, n] -> []`, over the counted moves."""
        return (values * self.counted).sum() / self.counted.sum().clamp_min(1)

    def team_means(self, values: Tensor) -> Tensor:
        """`[B, n] -> [B, 1]`."""
        return (values * self.acted).sum(1, True) / self.acted.sum(1, True).clamp_min(1)


class Batches:
    """Holds out episodes or, where there are few, some agents and some periods."""

    def __init__(self, study: Study, effort: float, pool: Pool) -> None:
        self.study, self.generator, experience = study, study.generator, study.experience
        (steps, episodes, agents), every = experience.acted.shape, CONSTANTS.held_out
        self.width = min(experience.counts.shape[-1], CONSTANTS.batch)

        def held(count: int) -> Tensor:
            order = torch.randperm(count, generator=self.generator, device=self.generator.device)
            return (order % every == 1) & (count >= every // 2)

        by_episode = episodes >= every
        held_teams = held(episodes).repeat(steps) if by_episode else held(steps * episodes)
        self.held_teams, self.held_moves = held_teams, held_teams[:, None].expand(-1, agents)
        if not by_episode and agents >= every:
            self.held_moves = held(episodes * agents).view(episodes, agents).repeat(steps, 1)
        active = experience.acted.any(-1).flatten()
        teams = (active & ~self.held_moves.all(1)).nonzero()[:, 0]
        teams = teams if len(teams) else active.nonzero()[:, 0]
        size = min(max(2, CONSTANTS.batch // self.width), 2 * CONSTANTS.width, len(teams))
        self.schedule = _schedule(
            len(teams) * experience.counts.shape[-1] / self.width / size, effort
        )
        checked = (active & self.held_moves.any(1)).nonzero()[:, 0]
        self.checked = self.of(
            some(checked if len(checked) else teams, 16 * size, self.generator),
            0,
            bool(len(checked)),
        )

        require(pool.size <= len(teams), f"the log is too small for {pool.size} processes")
        self.teams, self.size = teams[pool.rank :: pool.size], -(-size // pool.size)
        self.cumulative = (1 / (CONSTANTS.early + self._steps(self.teams).double())).cumsum(0)

    def draw(self) -> Batch:
        """One population from each of some equal strata of those that are not held out."""
        places = self.cumulative.new_empty(self.size).uniform_(generator=self.generator)
        places += torch.arange(self.size, device=places.device)
        chosen = torch.searchsorted(self.cumulative, places / self.size * self.cumulative[-1])
        spare = self.study.experience.counts.shape[-1] - self.width
        return self.of(self.teams[chosen], spare and int(places[0] * (spare + 1)), False)

    def of(self, teams: Tensor, start: int, held: bool) -> Batch:
        experience, inputs = self.study.experience, self.study.inputs
        window, actions = slice(start, start + self.width), experience.n_actions
        cells = experience.cells.flatten(0, 1)[teams] - start * actions
        inside = cells.clamp(0, self.width * actions - 1)
        acted = experience.acted.flatten(0, 1)[teams] & (cells == inside)
        return Batch(
            teams,
            window,
            self._steps(teams)[:, None],
            Inputs(inputs.own[teams, window], inputs.crowd[teams], inputs.offsets[teams, window]),
            experience.legal.flatten(0, 1)[teams, window],
            inside,
            acted,
            acted & (self.held_moves[teams] == held),
            self.held_teams[teams] == held,
        )

    def _steps(self, teams: Tensor) -> Tensor:
        experience = self.study.experience
        return teams // experience.acted.shape[1] * (experience.horizon is not None)


def _schedule(per_pass: float, effort: float) -> Schedule:
    """Smaller logs get fewer updates and more weight decay."""
    most = min(CONSTANTS.updates, CONSTANTS.passes * per_pass)
    updates = max(CONSTANTS.fewest_updates, round(effort * most))
    decay = min(0.4, 1 / (CONSTANTS.rate * CONSTANTS.memory * per_pass))
    # A long run improves more slowly than its held-out loss can show, so it is not cut short.
    at_least = updates - CONSTANTS.updates // 3
    return Schedule("training", updates, CONSTANTS.rate, decay, at_least)
