"""How a plan's backups choose: among labels, or by climbing to amounts."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.embeddings.amounts import as_mixture
from safari_torch.embeddings.deep import CROWD_KIND
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.planning import Planner, Row
from safari_torch.learners.safari.spillover import Spillover
from safari_torch.learners.safari.study import SAMPLE
from safari_torch.policies.climbing import Landscape
from safari_torch.policies.head import Belief, PessimisticHead
from safari_torch.policies.rationing import clearing, reprice
from safari_torch.policies.team import contrast_variances, weigh
from safari_torch.policies.team_amounts import climbed
from safari_torch.runtime.memory import by_blocks


class LabelPlanner(Planner):
    def believe(self, row: Row, step: int, frames: slice) -> Belief:
        belief, log_prior = self._posterior(row, frames), self.critic.described.cloned[frames]
        if not self.splits:
            if self.budget is None:
                return belief
            prices = self.capacity_prices[min(step, len(self.capacity_prices) - 1)]
            return belief._replace(mean=belief.mean - prices @ self.budget.uses(prices))
        turns = CONSTANTS.split_work // (log_prior.numel() * (self.experience.horizon or 32))
        turns = min(max(CONSTANTS.turns[0], turns), CONSTANTS.turns[1])
        split = self.split(row, step, frames)
        return belief._replace(selector=split._replace(crowding=split.crowding.but(turns=turns)))

    def greedy(self, row: Row, step: int, frames: slice) -> tuple[Tensor, Tensor]:
        belief = self._posterior(row, frames)
        scores = self._preferred(belief)
        if self.budget is not None:
            counts, uses = self.experience.counts[frames], self.budget.uses(scores)
            room = self.budget.room(counts.sum(-1)).flatten(0, 1).float()
            by_team = scores.unflatten(0, (len(room), -1)).mT.contiguous()
            prices = clearing(by_team, counts.flatten(0, 1), uses, room)
            heat = 1e-3 * row.scales[2].float()[None]
            chosen = reprice(prices, by_team, counts.flatten(0, 1), uses, room, heat)[1]
            chosen = chosen.mT.flatten(0, 1)
        else:
            chosen = one_hot(scores.max(1).indices, scores.shape[1]).float()
        usual = self.critic.described.cloned[frames].exp().flatten(0, 2)
        return chosen, ((chosen - usual) * belief.mean).sum(1)

    def choices(self, row: Row, step: int, frames: slice) -> Tensor:
        """`[N, actions]`: the chances of the actions, crowding included."""
        chances = self.head(self.believe(row, step, frames)).chances if self.splits else None
        return self.greedy(row, step, frames)[0] if chances is None else chances

    def preferences(self, row: Row, places: slice | tuple[Tensor, ...]) -> Tensor:
        """`[N, actions]` at some frames or slots, before any price or toll; -inf where illegal."""
        return self._preferred(self._posterior(row, places))

    def _preferred(self, belief: Belief) -> Tensor:
        preference = self.head(belief).preference
        assert preference is not None and belief.legal is not None  # noqa: PT018
        return preference.where(belief.legal, -torch.inf).float()

    def _posterior(self, row: Row, places: slice | tuple[Tensor, ...]) -> Belief:
        (now, later, noise), log_prior = row.scales, self.critic.described.cloned[places]
        first, second = (self._variances(doubt.draws)[places] for doubt in (self.now, self.later))
        width, prior = weigh(now**2 * first + later**2 * second, log_prior, noise)
        mean = self.critic.features[places] @ row.weights.float().T
        parts = mean, width, self.experience.legal[places], prior
        mean, width, legal, prior = (part.flatten(0, 2) for part in parts)
        return Belief(mean, width, legal, prior)

    @cached_property
    def _variances(self) -> Callable[[Tensor], Tensor]:
        """`[S + 1, E, W, actions]` of some draws, which change at few backups."""
        features, log_prior = self.critic.features, self.critic.described.cloned

        @lru_cache(2)
        def variances(draws: Tensor) -> Tensor:
            (found,) = by_blocks(
                lambda *block: [contrast_variances(*block, draws)],  # type: ignore[call-arg]
                features.flatten(0, 2),
                log_prior.flatten(0, 2),
            )
            return found.view_as(log_prior)

        return variances


class Climbed(NamedTuple):
    """For N states."""

    amounts: Tensor  # [N, k], scaled
    shares: Tensor  # [N, k]
    contrast: Tensor  # [N], with the usual amounts; it includes any tolls and spillover.
    width: Tensor


class AmountPlanner(Planner):
    """Amounts that were best for nearly the same weights lose next to nothing, and so are kept."""

    last: tuple[Tensor, Tensor] | None = None  # The last climb's slopes, and its amounts

    def believe(self, row: Row, step: int, frames: slice) -> Belief:
        sample = self.critic.features.flatten(0, 2)[:: 1 + self.shares.numel() // SAMPLE]
        slopes, kept = sample @ (row.weights - row.weights[0]).float().T, None
        if self.last and slopes.dist(self.last[0]) < CONSTANTS.clearly * slopes.norm():
            kept = self.last[1]
        found = self._climb(row, step, frames, self.wary, kept)
        self.last = (slopes, found.amounts) if kept is None else self.last
        usual = self.critic.features[frames].flatten(0, 2) @ row.weights[0].float()
        return Belief((usual + found.contrast)[:, None], found.width[:, None])

    def greedy(self, row: Row, step: int, frames: slice) -> tuple[Tensor, Tensor]:
        found = self._climb(row, step, frames, self.head)
        return found.shares, found.contrast

    def _climb(
        self, row: Row, step: int, frames: slice, head: PessimisticHead, kept: Tensor | None = None
    ) -> Climbed:
        described, (now, later, noise) = self.critic.described, row.scales
        assert described.climber is not None
        turns, narrowing = CONSTANTS.backup_climbs[self.splits]
        climber = described.climber.but(turns=turns, narrowing=narrowing)
        draws = now * self.now.draws + later * self.later.draws
        slopes = climber.slopes(row.weights, draws[:, : CONSTANTS.draws // 4])
        split, blocks = self.split(row, step, frames), described.representation.features
        of_crowd = row.weights[:, blocks.kinds == CROWD_KIND].float()
        spillover = described.spillover if of_crowd.any() else None

        def climb(teams: Tensor) -> list[Tensor]:
            def own(table: Tensor) -> Tensor:
                return table[frames].flatten(0, 1).index_select(0, teams)

            features, shares = own(described.features), own(self.shares)
            states = features.flatten(0, 1), own(described.cloned).flatten(0, 1)
            landscape, theirs = Landscape(climber, *states, slopes, noise), None
            if self.splits:
                theirs = split._replace(features=split.features[teams], shares=shares)
            given = (
                None if kept is None else kept.unflatten(0, split.shares.shape)[teams].flatten(0, 1)
            )
            amounts, contrast, width = climbed(landscape, head, theirs, given)
            if spillover is not None:
                codes = as_mixture(climber.terms(amounts, landscape.usual))
                weights = (codes @ of_crowd).unflatten(0, shares.shape)
                worth = Spillover(*map(own, spillover)).values(blocks, features, weights, shares)
                contrast = contrast + worth.flatten()
            found = amounts, landscape.shares(amounts), contrast, width
            return [part.unflatten(0, shares.shape) for part in found]

        teams = torch.arange(len(split.shares), device=noise.device)
        found = by_blocks(climb, teams, width=2 * self.shares.shape[2])
        return Climbed(*(part.flatten(0, 1) for part in found))
