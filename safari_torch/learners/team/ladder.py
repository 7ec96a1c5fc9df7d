"""Ridge regressions in layers, each fitted to what the one before leaves.

1. All moves: the value of a state, and each action's plain cost.
2. Each action's moves: what an action does for the agent that takes it.
3. Each step's moves: how that changes with the step.
4. Teams, on their mean embedding: what an action does to the other agents.
5. Each step's teams: how that changes with the step, in a task that is known to.

Layers 3 to 5 see far fewer rows than layer 2. Held-out data sets each layer's ridge, and an
infinite ridge turns a layer off.
"""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from safari_torch.learners.team.experience import Experience
from safari_torch.pool import ALONE, Pool
from safari_torch.posteriors.features import FeaturePosterior
from safari_torch.posteriors.shared import SharedTrend
from safari_torch.posteriors.tuned import TunedRidge, times

ROWS_PER_BLOCK = 1 << 13
# Layers 3 to 5 use only the leading features, within these sizes.
TEAM_COLUMNS, STEP_FEATURES, STEP_GRAM_ENTRIES = 640, 48, 1 << 22
STEP_TEAM_COLUMNS = 48
POOLED_RIDGE = 1e-2
# Float32 features cannot support a ridge below this, for each row of data.
RIDGE_PER_ROW = 1e-7
# Greedy agents all move at once, far from the logged teams, so layer 4 magnifies any roughness
# in the values, and value iteration feeds that back. This ridge keeps the loop stable.
VALUE_RIDGE_PER_TEAM = 1e-4
# Where something hidden drives the reward, faint differences between teams predict it without
# causing it, and only marked ones are trusted.
CONFOUNDED_RIDGE_PER_TEAM = 1e-2
# An optional layer must remove this share of the held-out error, and move the fit by this share
# of the targets' spread.
WORTH_A_LAYER, NEGLIGIBLE = 0.005, 0.005
# Even an exact fit leaves Γ this share of the targets' spread, for what the log does not show.
NOISE_FLOOR = 0.05


class Fit(NamedTuple):
    weights: Tensor  # [actions, D], for every step
    by_step: Tensor  # [steps, actions, D], to add at each step
    noise: Tensor  # [], the root mean square residual of one agent
    team_noise: Tensor
    dispersion: Tensor  # While tuning: held-out errors over what the posterior expects; else 1.


class Ladder:
    """The regressions over the `included` moves, for state features `[states, D]`.

    While `tuning`, each fit also updates the ridges. `ridge` fixes that of layer 2.
    `confounded` says that something lasting and hidden drives the reward, and `seasonal` that
    the task changes with the step. The processes of a `pool` share out the sums over moves.
    """

    def __init__(
        self,
        experience: Experience,
        features: Tensor,
        included: Tensor,
        ridge: float | None,
        confounded: bool = False,
        seasonal: bool = False,
        pool: Pool = ALONE,
    ) -> None:
        self.experience, self.features, self.given_ridge = experience, features, ridge
        self.confounded, self.seasonal, self.pool = confounded, seasonal, pool
        moves, teams = experience.moves, experience.teams
        self.counts = moves.count * included
        steps, actions, width = experience.n_steps, experience.n_actions, features.shape[1]
        groups = (moves.held_out * steps + teams.step[moves.team]) * actions + moves.action
        self.by_group = _Bags(groups, 2 * steps * actions, moves.source, pool)
        self.step_width = min(
            width, STEP_FEATURES, max(1, STEP_GRAM_ENTRIES // (steps * actions * width))
        )
        self.grams, self.step_rows = self._grams()
        self.total = float(self.counts.sum())
        self.held_share = float(self.counts[moves.held_out].sum()) / max(self.total, 1)
        smallest = max(POOLED_RIDGE, RIDGE_PER_ROW * self.total)
        self.actions = TunedRidge(self.grams, smallest, 1e4 * smallest, optional=False)
        self.actions.ridge = self.actions.raised = ridge or self.actions.ridge
        self.trend = SharedTrend(self.actions.whole, smallest)
        self.steps = TunedRidge(self.step_rows[..., : self.step_width], 1e-2, 1e3, optional=True)

        by_team = _Bags(
            moves.team * actions + moves.action, len(teams) * actions, moves.source, pool
        )
        self.team_width = min(width, max(2, TEAM_COLUMNS // actions))
        shares = self.counts / experience.head_count
        design = by_team.sums(features, shares).view(len(teams), actions, width)
        self.has_moves = experience.team_sums(included.float()) > 0
        self.design, self.team_design = design.flatten(1), design[..., : self.team_width].flatten(1)
        self.team_rows = max(1, int(self.has_moves.sum()))
        self.sides = torch.stack([~teams.held_out, teams.held_out]) & self.has_moves
        team_grams = torch.stack([_gram(self.team_design, side.float()) for side in self.sides])
        rows = max(100, len(teams))
        smallest = CONFOUNDED_RIDGE_PER_TEAM if confounded else RIDGE_PER_ROW
        self.team = TunedRidge(team_grams, smallest * rows, 0.1 * rows, optional=True)
        self.state_design, self.state_ridge = design.sum(1), VALUE_RIDGE_PER_TEAM * rows
        self.by_states: FeaturePosterior | None = None
        self.step_teams: TunedRidge | None = None
        if seasonal and not confounded and steps > 1:
            narrow = min(self.step_width, max(2, STEP_TEAM_COLUMNS // actions))
            self.teams_by_step = teams.step.bincount(minlength=steps).tolist()
            self.step_design = design[..., :narrow].flatten(1)
            grams = self._by_step(
                lambda design, sides: design.T * sides[:, None] @ design, self.sides
            )
            self.step_teams = TunedRidge(
                grams, self.state_ridge / steps, rows / steps, optional=True
            )
        self.tuning = True

    @property
    def layers(self) -> tuple[TunedRidge, ...]:
        return self.actions, self.steps, self.team, *([self.step_teams] if self.step_teams else [])

    def for_values(self) -> Ladder:
        """An untuned ladder over the moves whose next state is known."""
        known = self.experience.moves.known
        twin = copy.copy(self)
        if not known.all():
            twin = Ladder(
                self.experience,
                self.features,
                known,
                self.given_ridge,
                self.confounded,
                self.seasonal,
                self.pool,
            )
        twin.actions, twin.steps = twin.actions.untuned(), twin.steps.untuned()
        twin.team = twin.team.untuned(VALUE_RIDGE_PER_TEAM * int(twin.has_moves.sum()))
        twin.step_teams = twin.step_teams and twin.step_teams.untuned()
        twin.tuning = True
        if not self.confounded:
            twin.by_states = FeaturePosterior(_gram(twin.state_design, twin.has_moves.float()))
        return twin

    def fit(self, targets: Tensor, team_extra: Tensor) -> Fit:
        """Regress `targets` `[moves]`. A team's target is its agents' mean plus `team_extra`."""
        experience, narrow = self.experience, self.step_width
        centre = (targets @ self.counts).double() / max(self.total, 1)
        centred = targets - centre
        weighted = centred * self.counts
        summed = (weighted @ centred).double()
        spread = summed / max(self.total, 1)
        moments = self.by_group.sums(self.features, weighted).double()
        moments = moments.view(2, experience.n_steps, experience.n_actions, -1)
        totals = moments.sum(1)

        squares = totals.new_zeros(experience.n_actions).index_add_(
            0, experience.moves.action, (weighted * centred).double()
        )
        weights = self.trend.weights(totals.sum(0), squares, self.actions.ridge)
        left = totals - times(self.grams, weights)
        if self.tuning and self.given_ridge is None:
            self.actions.tune(left, 0.0)
        disagreement = self.actions.disagreement(left) if self.tuning else 0.0
        errors = squares - (weights * (totals + left).sum(0)).sum(1)
        weights = weights + self.actions.smoothed_weights(left, errors, self.given_ridge is None)
        explained = (weights * (2 * totals - times(self.grams, weights))).sum()
        error = (summed - explained).clamp_min(0)

        team_left = torch.zeros_like(team_extra).index_add_(0, experience.moves.team, weighted)
        team_left = team_left / experience.head_count - self.design @ weights.flatten().float()
        by_step = moments.new_zeros(*moments.shape[1:3], narrow)
        if experience.n_steps > 1 and (self.tuning or self.steps.ridge < math.inf):
            left = moments[..., :narrow] - times(self.step_rows, weights)
            if self.tuning:
                hurdle = WORTH_A_LAYER * error + NEGLIGIBLE**2 * spread * self.total
                self.steps.tune(left, float(hurdle) * self.held_share)
            by_step = self.steps.weights(left)
        if self.steps.ridge < math.inf:
            design = self.design.view(-1, *weights.shape)[..., :narrow]
            team_left -= (design * by_step.float()[experience.teams.step]).sum((1, 2))

        correction, step_correction, team_noise = self._fit_teams(team_left + team_extra, spread)
        weights[:, : self.team_width] += correction
        by_step[..., : step_correction.shape[-1]] += step_correction
        weights[:, 0] += centre
        variance = error / max(self.total, 1) + NOISE_FLOOR**2 * spread + 1e-12
        return Fit(
            weights,
            pad(by_step, (0, weights.shape[1] - narrow)),
            variance.sqrt(),
            team_noise,
            (disagreement / variance).clamp_min(1),
        )

    def _fit_teams(self, residuals: Tensor, spread: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights of layers 4 and 5 on the leading features, and the noise that they leave."""
        residuals, rows = residuals * self.has_moves, self.team_rows
        if self.by_states is not None:
            # What the states alone predict is misfit, or agents joining, and no action's doing.
            misfit = self.by_states.weights(
                (residuals @ self.state_design).double(), self.state_ridge
            )
            residuals = residuals - self.state_design @ misfit.float()
        residuals = residuals * self.sides
        error, moments = residuals.square().sum().double(), (residuals @ self.team_design).double()
        floor = NEGLIGIBLE**2 * spread / self.experience.head_count
        hurdle = WORTH_A_LAYER * residuals[1].square().sum() + floor * self.sides[1].sum()
        if self.tuning:
            self.team.tune(moments, float(hurdle))
            if self.by_states is not None:
                self.team.refine(
                    moments, float(error) / rows, float(WORTH_A_LAYER * error + floor * rows)
                )
        weights = self.team.weights(moments)
        error -= self.team.explained(moments, weights)
        steps, actions = self.experience.n_steps, self.experience.n_actions
        by_step = weights.new_zeros(steps, actions, 0)
        if self.step_teams is not None:
            residuals = residuals - self.team_design @ weights.float() * self.sides
            moments = self._by_step(lambda design, targets: targets @ design, residuals)
            if self.tuning:
                self.step_teams.tune(moments, float(hurdle))
            by_step = self.step_teams.weights(moments)
            error -= self.step_teams.explained(moments, by_step)
            by_step = by_step.view(steps, actions, -1)
        return weights.view(actions, -1), by_step, (error.clamp_min(0) / rows).sqrt()

    def _by_step(self, statistic: Callable[[Tensor, Tensor], Tensor], values: Tensor) -> Tensor:
        """`[2, steps, ...]`: a statistic of layer 5's design and `values` `[2, teams]`."""
        sizes = self.teams_by_step
        parts = zip(self.step_design.split(sizes), values.split(sizes, 1), strict=True)
        return torch.stack([statistic(rows.double(), part.double()) for rows, part in parts], 1)

    def state_weights(self, team_targets: Tensor) -> Tensor:
        """`[D]`: regress one target a team on its mean features, whatever the actions."""
        design = self.state_design
        posterior = FeaturePosterior(_gram(design, self.has_moves.float()))
        return posterior.weights((team_targets @ design).double(), POOLED_RIDGE)

    def covariance(self, noise: float, team_noise: float) -> Tensor:
        """`[actions, D, D]`: each action's posterior covariance, for these noise levels.

        A team's Γ is at most the mean of its agents', so an agent needs only its action's block.
        """
        covariance = noise**2 * self.actions.whole.covariance(self.actions.raised)
        actions, width = self.experience.n_actions, self.team_width
        team = self.team.whole.covariance(self.team.ridge).view(actions, width, actions, width)
        covariance[:, :width, :width] += team_noise**2 * team.diagonal(0, 0, 2).permute(2, 0, 1)
        return covariance

    def effective_dimension(self) -> Tensor:
        return torch.stack(
            [layer.whole.effective_dimension(layer.ridge) for layer in self.layers]
        ).sum()

    def _grams(self) -> tuple[Tensor, Tensor]:
        """`[2, actions, D, D]`, and by step their leading rows `[2, steps, actions, ·, D]`."""
        experience, width = self.experience, self.features.shape[1]
        grams = self.features.new_zeros(2, experience.n_actions, width, width, dtype=torch.float64)
        rows = grams.new_zeros(2, experience.n_steps, experience.n_actions, self.step_width, width)
        for group, moves in enumerate(self.by_group.members()):
            side, step, action = np.unravel_index(group, rows.shape[:3])
            blocks = moves.split(ROWS_PER_BLOCK)
            for block in blocks[(self.pool.rank + group) % self.pool.size :: self.pool.size]:
                gram = _gram(self.features[experience.moves.source[block]], self.counts[block])
                grams[side, action] += gram
                rows[side, step, action] += gram[: self.step_width]
        return self.pool.total(grams), self.pool.total(rows)


class _Bags:
    """Weighted sums of the moves' state features within groups, in one pass."""

    def __init__(self, groups: Tensor, count: int, sources: Tensor, pool: Pool) -> None:
        self.order, self.sizes = groups.argsort(stable=True), groups.bincount(minlength=count)
        # Whole groups are dealt out, so that no sum depends on the number of processes.
        mine = torch.arange(count, device=groups.device) % pool.size == pool.rank
        self.pool, self.own, sizes = pool, self.order[mine[groups[self.order]]], self.sizes * mine
        self.sources, self.starts = sources[self.own], sizes.cumsum(0) - sizes

    def sums(self, features: Tensor, weights: Tensor) -> Tensor:
        found = embedding_bag(
            self.sources, features, self.starts, mode="sum", per_sample_weights=weights[self.own]
        )
        return self.pool.total(found)

    def members(self) -> tuple[Tensor, ...]:
        return self.order.split(self.sizes.tolist())


def _gram(rows: Tensor, weights: Tensor) -> Tensor:
    """`Σ weight · row rowᵀ`, summed in float64 over float32 blocks."""
    gram = rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float64)
    for block, weight in zip(
        rows.split(ROWS_PER_BLOCK), weights.split(ROWS_PER_BLOCK), strict=True
    ):
        gram += block.T @ (block * weight[:, None])
    return gram
