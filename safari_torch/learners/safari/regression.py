"""One regression of the moves' targets on features, first within teams and then between them.

Within a team, whatever is common to its agents cancels, and what is left shows an action's direct
effect. Between teams, the same features show what it does to the others as well. The first
posterior is the second's prior.
"""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.embeddings.amounts import PARTS
from safari_torch.embeddings.deep import CROWD_KIND, LAST_KIND
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.design import Design
from safari_torch.learners.safari.experience import Experience
from safari_torch.posteriors.blocks import BlockPosterior
from safari_torch.runtime.memory import block_size, blocks, by_blocks


class Fit(NamedTuple):
    direct: Tensor  # [actions, D]
    total: Tensor  # [actions, D], with the effects on others
    extras: Tensor  # The weights of the terms that only teams have
    unexplained: Tensor  # [S, E], of each team's target


class Regression:
    """Fits any targets `[S, E, n]` of the `used` moves. Each fit starts from the last's variances.

    Args:
        features: `[S, E, W, D]`, of which the first is 1.
    """

    def __init__(
        self,
        experience: Experience,
        features: Tensor,
        design: Design,
        used: Tensor,
        ridge: float | None,
    ) -> None:
        self.experience, self.features, self.design = experience, features, design
        self.used, self.taken, self.ridge = used.float(), experience.by_cell(used.float()), ridge
        self.heads, self.lasting = self.used.sum(-1, keepdim=True), 0.0
        (self.sums,) = by_blocks(  # [S · E, x]
            lambda taken, some: [design.expand(taken.mT @ some)],
            self.taken.flatten(0, 1),
            features.flatten(0, 1),
            width=features.shape[2],
        )
        self.direct: BlockPosterior | None = None
        self.of_steps: Tensor | None = None  # [S, E, ·], the directions that each step explains

    def compare_teams(self, extras: Tensor, kinds: Tensor, weights: Tensor | float = 1.0) -> None:
        """Give the teams further terms `[S, E, K]` in blocks `kinds` `[K]`, and weights `[S, E]`.

        Terms of kind -1 share the variance of the actions' constants.
        """
        self.extras, self.of_steps = extras.flatten(0, 1), None
        self.weights = (weights * (self.heads[..., 0] > 0)).flatten().float()
        size = self.design.size + len(kinds)
        gram = self.sums.new_zeros(size, size, dtype=torch.float64)
        for *terms, weight in zip(
            *map(blocks, (self.sums, self.extras, self.weights)), strict=True
        ):
            rows = self._rows(*terms) * weight[:, None].sqrt()
            gram += rows.T @ rows
        own = one_hot(kinds + 1, int(kinds.max()) + 2 if len(kinds) else 1).T.double()
        # Teams are few, so among blocks for each action some would stand out by luck.
        members, hurdles = self.design.blocks(apart=False)
        if self.experience.confounds_periods:
            hurdles = hurdles + torch.inf
        members = torch.block_diag(members, own[1:])
        members[int(self.design.kinds.max()) + 1, self.design.size :] = own[0]
        self._posterior = partial(
            BlockPosterior,
            rows=max(1, int((self.weights > 0).sum())),
            blocks=members,
            caution=CONSTANTS.caution,
            ridge=self.ridge,
            sizes=gram.diagonal(),
            hurdles=pad(hurdles, (0, len(own) - 1)),
        )
        self._between_gram, self.between = gram, self._posterior(gram)

    def fit_within(self, targets: Tensor, passes: int) -> Tensor:
        """The direct weights of x. With `passes` above 0, the variances are tuned first."""
        deviations = self._deviations(targets)
        if passes:
            varies = deviations.square().sum() > 1e-10 * (targets * self.used).square().sum()
            self.direct = self._within if varies else None
        if self.direct is None:
            return self.sums.new_zeros(self.sums.shape[1], dtype=torch.float64)
        by_cell = self.experience.by_cell(self._less_lasting(deviations).float()).flatten(0, 2)
        moment = self.design.expand(by_cell.T @ self.features.flatten(0, 2)).double()
        if passes:
            self.direct.tune(moment, deviations.square().sum().double(), passes)
        return self.direct.mean(moment)

    def fit_between(self, targets: Tensor, direct: Tensor, passes: int) -> Fit:
        """Complete a fit whose `direct` weights are known."""
        left, level = self.left_to_teams(targets, direct)
        size, weighted = self.experience.head_count, self.weights * left
        if self.of_steps is not None:
            explained = self.of_steps.mT @ left.view(len(targets), -1, 1)
            weighted -= (self.of_steps @ explained).flatten()
        moment = torch.cat([weighted @ self.sums / size, weighted @ self.extras]).double()
        if passes:
            self.between.base = None
            if self.direct is not None:
                self.between.base = pad(self.direct.covariance(), (0, self.extras.shape[1]) * 2)
                self.between.least_noise = self.direct.noise / size
                if self.experience.codes is not None:
                    self.between.rule_out(self._untried())
            self.between.tune(moment, (weighted @ left).double(), passes)
        further, extras = self.between.mean(moment).tensor_split([len(direct)])
        left = left - self.sums @ further.float() / size - self.extras @ extras.float()
        total = direct + further
        total[0] += level
        direct, total = map(self.design.collapse, (direct, total))
        return Fit(direct, total, extras, left.view(targets.shape[:2]))

    def fit(self, targets: Tensor, passes: int) -> Fit:
        return self.fit_between(targets, self.fit_within(targets, passes), passes)

    def left_to_teams(self, targets: Tensor, direct: Tensor) -> tuple[Tensor, Tensor]:
        """What the `direct` weights and one level leave of each team's target, and that level."""
        left = (targets * self.used).sum(-1).flatten() - self.sums @ direct.float()
        level = left.sum() / self.heads.sum().clamp_min(1)
        return ((left - level * self.heads.flatten()) / self.experience.head_count).float(), level

    def residuals(self, targets: Tensor, fit: Fit, at: slice) -> Tensor:
        """What `fit` leaves of the targets at some steps: within each team, plus the team's."""
        predicted = self.experience.at(at).of_moves(self.features[at] @ fit.direct.float().T)
        left = (targets[at] - predicted) * self.used[at]
        if self.direct is None:
            left = 0 * left
        elif self.lasting:
            left = left - self.levels * self.used[at]
        teams = self.experience.head_count * fit.unexplained[at, :, None] - left.sum(-1, True)
        return (left + teams / self.heads[at].clamp_min(1)) * self.used[at]

    def allow_for_agents(self, residuals: Tensor) -> None:
        """Give each agent a lasting level of its own, with the variance that `residuals` show."""
        self.lasting = 0.0
        deviations, rows = self._deviations(residuals), self.used.sum(0)
        squares, pairs = deviations.square().sum(), (rows * (rows - 1)).sum().clamp_min(1)
        shared = float((deviations.sum(0).square().sum() - squares) / pairs)
        self.lasting = max(
            0.0, shared / max(float(squares / rows.sum()) - shared, 1e-3 * abs(shared), 1e-30)
        )
        self.levels = self._lasting_share * deviations.sum(0) / rows.clamp_min(1)
        vars(self).pop("_within", None)

    def allow_for_steps(self, residuals: Tensor, terms: Tensor) -> bool:
        """Give each step weights of its own for `terms` `[S, E, K]`, if `residuals` show any.

        Their variance is the likeliest on a grid. They are eliminated, and never built as columns.
        """
        roots = self.weights.view_as(residuals).sqrt()[..., None]
        axes, sizes, _ = torch.linalg.svd((roots * terms).double(), full_matrices=False)
        residuals = (roots * residuals[..., None]).double()
        found = (axes.mT @ residuals)[..., 0].square()
        ratios = pad(torch.logspace(-3, 4, 15, device=sizes.device), (1, 0))
        spreads = 1 + ratios[:, None, None] * sizes.square()
        left = residuals.square().sum() - (found - found / spreads).sum((1, 2))
        misfits = (roots > 0).sum() * left.clamp_min(1e-30).log() + spreads.log().sum((1, 2))
        if not (best := misfits.argmin()):
            return False
        self.of_steps = (roots * axes * (1 - 1 / spreads[best, :, None]).sqrt()).float()
        parts = (x.unflatten(0, roots.shape[:2]) for x in (self.sums, self.extras))
        rows = self._rows(*((self.of_steps.mT @ x).flatten(0, 1) for x in parts)).double()
        self.between = self._posterior(self._between_gram - rows.T @ rows)
        return True

    def draws(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Errors in the total weights `[draws, actions, D]`, and in the extras' `[draws, K]`."""
        base: Tensor | float = 0.0
        if self.direct is not None:
            base = pad(self.direct.draws(CONSTANTS.draws, generator), (0, self.extras.shape[1]))
        errors = self.between.draws(CONSTANTS.draws, generator, base)
        weights, extras = errors.tensor_split([self.design.size], 1)
        return self.design.collapse(weights), extras

    @property
    def noise(self) -> Tensor:
        """The deviation of one agent's target, as if agents erred independently."""
        teams = self.between.noise * self.experience.head_count
        return (teams if self.direct is None else self.direct.noise).sqrt()

    def _untried(self) -> Tensor:
        """The teams' blocks whose weights need more trials than the log has.

        Without trials, a team's mean of any agent's feature is only a function of its crowd.
        """
        kinds, (_, orders, terms, _) = self.design.kinds, self.design.smooth
        of_agents = (kinds > 0) & (kinds != CROWD_KIND) & (kinds <= LAST_KIND)
        needs = torch.cat([of_agents, orders.new_tensor(PARTS)[orders[terms]]]).double()
        members = self.between.blocks[:, : self.design.size]
        return CONSTANTS.caution * members @ needs > self.experience.trials

    def _rows(self, sums: Tensor, extras: Tensor) -> Tensor:
        return torch.cat([sums / self.experience.head_count, extras], 1)

    @property
    def _lasting_share(self) -> Tensor:
        return 1 - 1 / (1 + self.lasting * self.used.sum(0))

    @property
    def _pull(self) -> Tensor:
        """`[E, n]`: taking this share of its mean from an agent's rows makes them independent."""
        return 1 - (1 - self._lasting_share).sqrt()

    def _less_lasting(self, values: Tensor) -> Tensor:
        if not self.lasting:
            return values
        means = values.sum(0) / self.used.sum(0).clamp_min(1)
        return (values - self._pull * means) * self.used

    def _deviations(self, targets: Tensor) -> Tensor:
        values = self._less_lasting(targets * self.used)
        return (values - values.sum(-1, keepdim=True) / self.heads.clamp_min(1)) * self.used

    @cached_property
    def _gram(self) -> Tensor:
        """`Σ xxᵀ` over the moves."""
        design, flat = self.design, self.features.flatten(0, 2)
        if self.experience.codes is not None:
            gram = flat.new_zeros(design.size, design.size, dtype=torch.float64)
            counts = self.experience.by_slot(self.used).flatten()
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
    def _within(self) -> BlockPosterior:
        """Agents' and teams' levels are eliminated in closed form, and never built as columns."""
        gram, sums = self._gram.clone(), self.sums.view(*self.used.shape[:2], -1)
        if self.lasting:
            sums, (_, episodes, agents) = sums.clone(), self.used.shape
            size = max(1, block_size(4096, gram.device) // agents)
            for at in (slice(first, first + size) for first in range(0, episodes, size)):
                rows, pull = self.used[:, at].sum(0)[..., None], self._pull[at, :, None]
                means = self._sums_by_agent(at) / rows.clamp_min(1)
                scaled = (means * (rows * pull * (2 - pull)).sqrt()).flatten(0, 1)
                gram -= scaled.T @ scaled
                sums[:, at] -= torch.einsum("sen,enx->sex", self.used[:, at], pull * means)
        for some, heads in zip(*(blocks(x.flatten(0, 1)) for x in (sums, self.heads)), strict=True):
            scaled = some / heads.clamp_min(1).sqrt()
            gram -= scaled.T @ scaled
        freedom = max(1.0, float(self.heads.sum() - (self.heads > 0).sum()))
        (members, hurdles), sizes = self.design.blocks(apart=True), self._gram.diagonal()
        return BlockPosterior(gram, freedom, members, CONSTANTS.caution, self.ridge, sizes, hurdles)

    def _sums_by_agent(self, at: slice) -> Tensor:
        """`[episodes, n, x]`."""
        actions, cells, used = self.design.n_actions, self.experience.cells[:, at], self.used[:, at]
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
