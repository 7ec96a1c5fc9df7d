"""One regression of the moves' targets on features, first within teams and then between them.

Within a team, whatever is common to its agents cancels, and what is left shows an action's direct
effect. Between teams, the same features show what it does to the others as well. The first
posterior is the second's prior. Where agents are linked, what it leaves of each one's target is
fitted once more, on its neighbours' moves, which shows their effects along the links.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.data.links import passed_back
from safari_torch.embeddings.amounts import PARTS
from safari_torch.embeddings.deep import CROWD_KIND, LAST_KIND
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.design import Design
from safari_torch.learners.safari.experience import Experience
from safari_torch.learners.safari.within import LEAST, Within
from safari_torch.posteriors.blocks import BlockPosterior
from safari_torch.runtime.memory import blocks


class Fit(NamedTuple):
    direct: Tensor  # [actions, D]
    total: Tensor  # [actions, D], with the effects on others
    extras: Tensor  # The weights of the terms that only teams have
    unexplained: Tensor  # [S, E], of each team's target


class Regression:
    """Fits any targets `[S, E, n]` of the `used` moves. Each fit starts from the last's variances.

    Args:
        features: `[S, E, W, D]`, of which the first is 1.
        used: `[S, E, n]`, a mask, or weights with a mean of about 1.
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
        self.used, self.ridge = used.float(), ridge
        self.within = within = Within(experience, features, design, self.used, ridge)
        self.taken, self.sums, self.heads = within.taken, within.sums, within.heads
        self.direct: BlockPosterior | None = None
        self.linked: BlockPosterior | None = None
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
        deviations = self.within.deviations(targets)
        if passes:
            varies = deviations.square().sum() > 1e-10 * (targets * self.used).square().sum()
            self.direct = self.within.posterior if varies else None
        if self.direct is None:
            return self.sums.new_zeros(self.sums.shape[1], dtype=torch.float64)
        return self.within.mean(self.direct, deviations, passes)

    def fit_between(self, targets: Tensor, direct: Tensor, passes: int) -> Fit:
        """Complete a fit whose `direct` weights are known."""
        near = direct + self._along_links(targets, direct, passes)
        left, level = self.left_to_teams(targets, near)
        size, weighted = self.experience.head_count, self.weights * left
        if self.of_steps is not None:
            explained = self.of_steps.mT @ left.view(len(targets), -1, 1)
            weighted -= (self.of_steps @ explained).flatten()
        moment = torch.cat([weighted @ self.sums / size, weighted @ self.extras]).double()
        if passes:
            self.between.base = None
            if self.direct is not None:
                base = torch.stack([x.covariance() for x in self._local]).sum(0)
                self.between.base = pad(base, (0, self.extras.shape[1]) * 2)
                self.between.least_noise = self.direct.noise / size
                if self.experience.codes is not None:
                    self.between.rule_out(self._untried())
            self.between.tune(moment, (weighted @ left).double(), passes)
        further, extras = self.between.mean(moment).tensor_split([len(direct)])
        left = left - self.sums @ further.float() / size - self.extras @ extras.float()
        total = near + further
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
        left, used = targets[at] - predicted, self.used[at]
        if self.direct is None:
            left = 0 * left
        elif self.within.lasting:
            left = left - self.within.levels
        teams = self.experience.head_count * fit.unexplained[at, :, None]
        teams = teams - (left * used).sum(-1, True)
        return (left + teams / self.heads[at].clamp_min(LEAST)) * (used > 0)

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
        for local in self._local:
            base = base + pad(local.draws(CONSTANTS.draws, generator), (0, self.extras.shape[1]))
        errors = self.between.draws(CONSTANTS.draws, generator, base)
        weights, extras = errors.tensor_split([self.design.size], 1)
        return self.design.collapse(weights), extras

    @property
    def noise(self) -> Tensor:
        """The deviation of one agent's target, as if agents erred independently."""
        teams = self.between.noise * self.experience.head_count
        return (teams if self.direct is None else self.direct.noise).sqrt()

    @property
    def _local(self) -> list[BlockPosterior]:
        return [] if self.direct is None else [self.direct, *filter(None, [self.linked])]

    def _along_links(self, targets: Tensor, direct: Tensor, passes: int) -> Tensor | float:
        """The weights of what a move does to those who are linked to its agent."""
        if self.experience.links is None or self.direct is None:
            return 0.0
        predicted = self.experience.of_moves(self.features @ self.design.collapse(direct).float().T)
        theirs = passed_back(self.within.deviations(targets - predicted), *self.experience.links)
        self.linked = self.linked or self.direct.fresh()
        return self.within.mean(self.linked, self.within.deviations(theirs), passes)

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
