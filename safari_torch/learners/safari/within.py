"""Comparing the agents of one team, in which whatever is common to them cancels."""

from functools import cached_property

import torch
from torch import Tensor

from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.design import Design
from safari_torch.learners.safari.experience import Experience
from safari_torch.posteriors.blocks import BlockPosterior
from safari_torch.runtime.memory import block_size, blocks, by_blocks

LEAST = 1e-6  # Of a sum of weights


class Within:
    """The moves' sufficient statistics, under `weights` `[S, E, n]`, which are 0 for unused ones.

    Attributes:
        taken: `[S, E, W, terms]`, each slot's summed codes.
        sums: `[S · E, x]`, of each team.
        levels: `[E, n]`, each agent's lasting one, once `lasting` is above 0.
    """

    def __init__(
        self,
        experience: Experience,
        features: Tensor,
        design: Design,
        weights: Tensor,
        ridge: float | None,
    ) -> None:
        self.experience, self.features, self.design = experience, features, design
        self.weights, self.used, self.ridge = weights, weights > 0, ridge
        self.taken, self.heads = experience.by_cell(weights), weights.sum(-1, keepdim=True)
        (self.sums,) = by_blocks(
            lambda taken, some: [design.expand(taken.mT @ some)],
            self.taken.flatten(0, 1),
            features.flatten(0, 1),
            width=features.shape[2],
        )
        self.lasting = 0.0

    def deviations(self, targets: Tensor) -> Tensor:
        """`[S, E, n]`: `targets`, less their teams' levels and their agents'."""
        values = self._less_lasting(targets * self.used)
        means = (values * self.weights).sum(-1, keepdim=True) / self.heads.clamp_min(LEAST)
        return (values - means) * self.used

    def mean(self, posterior: BlockPosterior, deviations: Tensor, passes: int) -> Tensor:
        """The weights of x. With `passes` above 0, the variances are tuned first."""
        weighted = self._less_lasting(deviations).float() * self.weights
        by_cell = self.experience.by_cell(weighted).flatten(0, 2)
        moment = self.design.expand(by_cell.T @ self.features.flatten(0, 2)).double()
        if passes:
            posterior.tune(moment, (deviations.square() * self.weights).sum().double(), passes)
        return posterior.mean(moment)

    def allow_for_agents(self, residuals: Tensor) -> None:
        """Give each agent a lasting level of its own, with the variance that `residuals` show."""
        self.lasting = 0.0
        deviations, rows = self.deviations(residuals), self.used.sum(0)
        squares, pairs = deviations.square().sum(), (rows * (rows - 1)).sum().clamp_min(1)
        shared = float((deviations.sum(0).square().sum() - squares) / pairs)
        self.lasting = max(
            0.0, shared / max(float(squares / rows.sum()) - shared, 1e-3 * abs(shared), 1e-30)
        )
        self.levels = self._lasting_share * deviations.sum(0) / rows.clamp_min(1)
        vars(self).pop("posterior", None)

    @property
    def _lasting_share(self) -> Tensor:
        return 1 - 1 / (1 + self.lasting * self.weights.sum(0))

    @property
    def _pull(self) -> Tensor:
        """`[E, n]`: taking this share of its mean from an agent's rows makes them independent."""
        return 1 - (1 - self._lasting_share).sqrt()

    def _less_lasting(self, values: Tensor) -> Tensor:
        if not self.lasting:
            return values
        means = (values * self.weights).sum(0) / self.weights.sum(0).clamp_min(LEAST)
        return (values - self._pull * means) * self.used

    @cached_property
    def _gram(self) -> Tensor:
        """`Σ xxᵀ` over the moves."""
        design, flat = self.design, self.features.flatten(0, 2)
        if self.experience.codes is not None:
            gram = flat.new_zeros(design.size, design.size, dtype=torch.float64)
            counts = self.experience.by_slot(self.weights).flatten()
            for rows in blocks(counts.nonzero()[:, 0]):
                codes = self.experience.codes.flatten(0, 2)[rows]
                scaled = design.rows(flat[rows] * counts[rows, None].sqrt(), codes)
                gram += scaled.T @ scaled
            return gram
        grams = flat.new_zeros(design.n_actions, *flat.shape[1:] * 2, dtype=torch.float64)
        for gram, counts in zip(grams, self.taken.flatten(0, 2).T, strict=True):
            for rows in blocks(counts.nonzero()[:, 0]):
                scaled = flat[rows] * counts[rows, None].sqrt()
                gram += scaled.T @ scaled
        across = design.expand(grams.transpose(0, 1))
        own = torch.block_diag(*grams[:, design.picked][..., design.picked])
        code, _, terms, features = design.smooth
        smooth = design.expand(code[terms, :, None] * grams[:, features].transpose(0, 1))
        labels = slice(len(across), len(across) + len(own))
        own = torch.cat([across[:, labels].T, own, smooth[:, labels].T], 1)
        return torch.cat([across, own, smooth])

    @cached_property
    def posterior(self) -> BlockPosterior:
        """Agents' and teams' levels are eliminated in closed form, and never built as columns."""
        gram, sums = self._gram.clone(), self.sums.view(*self.weights.shape[:2], -1)
        if self.lasting:
            sums, (_, episodes, agents) = sums.clone(), self.weights.shape
            size = max(1, block_size(4096, gram.device) // agents)
            for at in (slice(first, first + size) for first in range(0, episodes, size)):
                rows, pull = self.weights[:, at].sum(0)[..., None], self._pull[at, :, None]
                means = self._sums_by_agent(at) / rows.clamp_min(LEAST)
                scaled = (means * (rows * pull * (2 - pull)).sqrt()).flatten(0, 1)
                gram -= scaled.T @ scaled
                sums[:, at] -= torch.einsum("sen,enx->sex", self.weights[:, at], pull * means)
        for some, heads in zip(*(blocks(x.flatten(0, 1)) for x in (sums, self.heads)), strict=True):
            scaled = some / heads.clamp_min(LEAST).sqrt()
            gram -= scaled.T @ scaled
        freedom = max(1.0, float(self.used.sum() - (self.heads > 0).sum()))
        (members, hurdles), sizes = self.design.blocks(apart=True), self._gram.diagonal()
        return BlockPosterior(gram, freedom, members, CONSTANTS.caution, self.ridge, sizes, hurdles)

    def _sums_by_agent(self, at: slice) -> Tensor:
        """`[episodes, n, x]`."""
        actions, cells, used = (
            self.design.n_actions,
            self.experience.cells[:, at],
            self.weights[:, at],
        )
        if self.experience.codes is not None:
            tables = self.experience.codes[:, at], self.features[:, at]
            codes, features = (x.take_along_dim(cells[..., None], 2) for x in tables)
            return self.design.expand(
                torch.einsum("sena,send->enad", codes * used[..., None], features)
            )
        totals = self.features.new_zeros(*used.shape[1:], actions, self.features.shape[-1])
        places = torch.arange(used[0].numel(), device=used.device) * actions
        for features, cell, weight in zip(self.features[:, at], cells, used, strict=True):
            rows = features.take_along_dim(cell[..., None] // actions, 1) * weight[..., None]
            totals.flatten(0, 2).index_add_(
                0, places + cell.flatten() % actions, rows.flatten(0, 1)
            )
        return self.design.expand(totals)
