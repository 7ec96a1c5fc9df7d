"""Batches of whole populations, and how long a network trains on them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.encoder import Inputs
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.study import Study, some
from safari_torch.learners.training.descent import Schedule
from safari_torch.runtime.errors import require
from safari_torch.runtime.monitor import Monitor


class Batch(NamedTuple):
    """B populations, with a window of w of their slots."""

    teams: Tensor  # [B], counted along steps and then episodes
    window: Tensor | None  # [w], or None for all the slots
    steps: Tensor  # [B, 1]; 0 throughout an ongoing log
    inputs: Inputs
    legal: Tensor  # [B, w, actions]
    cells: Tensor  # [B, n], within the window
    acted: Tensor  # [B, n], the moves in the window
    shares: Tensor  # [B, n], summing to 1 over those that a loss on single agents may use
    team_shares: Tensor  # [B], likewise for a loss on teams
    amounts: Tensor | None  # [B, w, k], scaled

    def of_moves(self, table: Tensor) -> Tensor:
        """`[B, w, actions] -> [B, n]`."""
        return table.flatten(1).gather(1, self.cells)

    def mean(self, values: Tensor) -> Tensor:
        """`[B, n] -> []`, over the counted moves."""
        return (values * self.shares).sum()

    def surprise(self, logits: Tensor) -> Tensor:
        """The logged actions' cross-entropy under `logits` `[B, w, actions]`."""
        return -self.mean(self.of_moves(logits.where(self.legal, -1e4).mT.log_softmax(1).mT))

    def team_means(self, values: Tensor) -> Tensor:
        """`[B, n] -> [B, 1]`."""
        return (values * self.acted).sum(1, True) / self.acted.sum(1, True).clamp_min(1)


class Batches:
    """Holds out episodes or, where there are few, some agents and some periods."""

    def __init__(self, study: Study, effort: float, monitor: Monitor) -> None:
        self.study, self.generator, experience = study, study.generator, study.experience
        (steps, episodes, agents), every = experience.acted.shape, CONSTANTS.held_out
        self.width, pool = min(experience.counts.shape[-1], CONSTANTS.batch), monitor.pool

        def settled(drawn: Tensor) -> Tensor:
            earlier = monitor.settle("held-out", lambda: {"drawn": drawn})
            return earlier["drawn"].to(drawn) if earlier else drawn

        def held(count: int) -> Tensor:
            order = torch.randperm(count, generator=self.generator, device=self.generator.device)
            order = settled(order)
            return (order % every == 1) & (count >= every // 2)

        by_episode = episodes >= every
        held_teams = held(episodes).repeat(steps) if by_episode else held(steps * episodes)
        self.held_teams, self.held_moves = held_teams, held_teams[:, None].expand(-1, agents)
        if not by_episode and agents >= every:
            self.held_moves = held(episodes * agents).view(episodes, agents).repeat(steps, 1)
        active = experience.active.flatten()
        teams = (active & ~self.held_moves.all(1)).nonzero()[:, 0]
        teams = teams if len(teams) else active.nonzero()[:, 0]
        most = max(2 * CONSTANTS.width, CONSTANTS.batch // agents)
        size = min(max(2, CONSTANTS.batch // self.width), most, len(teams))
        self.schedule = _schedule(
            len(teams) * experience.counts.shape[-1] / self.width / size, effort
        )
        if study.log.has_amounts:  # Their support is the clone's, which sharpens late.
            self.schedule = replace(self.schedule, at_least=2 * self.schedule.updates // 3)
        checked = (active & self.held_moves.any(1)).nonzero()[:, 0]
        self.checked = self.of(
            settled(some(checked if len(checked) else teams, 16 * size, self.generator)),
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
        return self.of(self.teams[chosen], spare and (places[0] * (spare + 1)).long(), False)

    def of(self, teams: Tensor, start: Tensor | int, held: bool) -> Batch:
        experience, inputs = self.study.experience, self.study.inputs
        actions, window = experience.n_actions, None
        if self.width < experience.counts.shape[-1]:
            window = start + torch.arange(self.width, device=teams.device)

        def shown(table: Tensor) -> Tensor:
            return table.index_select(0, teams) if window is None else table[teams[:, None], window]

        own, offsets, legal = map(
            shown, (inputs.own, inputs.offsets, experience.legal.flatten(0, 1))
        )
        cells, acted = (x.flatten(0, 1) for x in (experience.cells, experience.acted))
        tables = inputs.crowd, cells, acted, self.held_moves, self.held_teams
        crowd, cells, acted, moves, whole = (x.index_select(0, teams) for x in tables)
        if window is not None:
            cells -= start * actions
            acted &= (cells >= 0) & (cells < self.width * actions)
            cells *= acted
        moves, whole = acted & (moves == held), whole == held
        return Batch(
            teams,
            window,
            self._steps(teams)[:, None],
            Inputs(own, crowd, offsets),
            legal,
            cells,
            acted,
            moves / moves.sum().clamp_min(1),
            whole / whole.sum().clamp_min(1),
            None if experience.amounts is None else shown(experience.amounts.flatten(0, 1)),
        )

    @torch.no_grad()
    def next_values(
        self, batch: Batch, value: Callable[[Inputs, Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """`value(inputs, steps, legal)` after each move, `[B, n, ·]`, and whether it is known."""
        experience, after = self.study.experience, batch.teams + len(self.study.log)
        tables = experience.targets, experience.known, experience.agents
        places, known, agents = (x.flatten(0, 1).index_select(0, batch.teams) for x in tables)
        own, crowd, offsets = (x.index_select(0, after) for x in self.study.inputs)
        legal, slots = experience.legal.flatten(0, 1)[after], agents.shape[-1]
        if batch.window is not None:  # Each slot of the window follows one of its agents.
            followed, sources = (
                places.gather(1, agents[:, batch.window]),
                batch.cells // legal.shape[2],
            )
            rows = torch.arange(len(after), device=after.device)[:, None]
            own, offsets, legal = (x[rows, followed % slots] for x in (own, offsets, legal))
            known &= (followed.gather(1, sources) == places) | (places == slots)
            places = sources.where(places < slots, self.width)
        values = pad(value(Inputs(own, crowd, offsets), batch.steps + 1, legal), (0, 0, 0, 1))
        return values.gather(1, places[..., None].expand(-1, -1, values.shape[2])), known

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
