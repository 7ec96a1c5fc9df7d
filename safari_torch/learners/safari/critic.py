"""The critic: one regression for the reward, and one for any next value."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.embeddings.deep import LAST_KIND
from safari_torch.embeddings.layers import hats
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.crowding import Loads
from safari_torch.learners.safari.design import Design
from safari_torch.learners.safari.features import Described
from safari_torch.learners.safari.regression import Fit, Regression
from safari_torch.policies.team import contrast_variances
from safari_torch.runtime.memory import by_blocks


class Doubt(NamedTuple):
    """What one posterior does not know."""

    draws: Tensor  # [P, draws, actions]
    variances: Tensor  # [S + 1, E, W, actions], of each action's contrast with the log's mix
    prices: Tensor  # [draws, loads], errors in the loads' prices
    noise: Tensor


class Critic:
    """Both regressions see the features and a clock. A step's own fit sees the strongest few."""

    def __init__(self, described: Described, loads: Loads, ridge: float | None) -> None:
        self.experience = experience = described.experience
        self.features, self.log_prior = described.features, described.log_prior
        self.loads, self.ridge = loads, ridge
        kinds, actions = described.representation.features.kinds, experience.n_actions
        room = max(2, CONSTANTS.by_action // actions)
        self.clock = hats(len(experience.acted), min(CONSTANTS.block, room // 4 + 1), kinds.device)
        self.clock = self.clock[:, : self.clock.shape[1] * ((experience.horizon or 1) > 1)]
        self.size, knots = len(kinds), self.clock.shape[1]
        self.own = min(self.size, room - knots)  # Features for which each action has weights
        numbers = torch.arange(self.size + knots, device=kinds.device)
        picked = numbers[(numbers < self.own) | (numbers >= self.size)]
        self.design = Design(pad(kinds, (0, knots), value=LAST_KIND + 1), picked, actions)
        brief = min(self.size, 3 * CONSTANTS.block // 2)
        # Within one step the crowd hardly varies, so a step's own fit leaves it out.
        self.brief = Design(kinds[:brief], numbers[: min(brief, room // 4 + 1)], actions, math.inf)
        clock = self.clock[:, None, None].expand(*self.features[:-1].shape[:3], -1)
        timed = torch.cat([self.features[:-1], clock], -1) if knots else self.features[:-1]

        self.now = Regression(experience, timed, self.design, experience.acted, ridge)
        self.mean_move = self.now.sums.sum(0).double() / self.now.heads.sum()
        self.later = None
        if experience.known.any():
            self.later = Regression(experience, timed, self.design, experience.known, ridge)
            self.later.compare_teams(*self.team_terms())

    def team_terms(self, *more: Tensor) -> tuple[Tensor, Tensor]:
        """The loads, then `more` and an ongoing log's periods, each in a block of its own."""
        (steps, episodes), terms = self.experience.active.shape, list(more)
        if self.experience.horizon is None:
            times = torch.arange(steps, device=self.features.device)
            periods = [hats(steps, knots, times.device) for knots in (4, CONSTANTS.block)]
            periods += [one_hot(times % n, n).float() for n in CONSTANTS.calendar if 2 * n <= steps]
            terms += [period[:, None].expand(-1, episodes, -1) for period in periods]
        kinds = self.loads.kinds.tolist()
        for term in terms:
            kinds += [max(kinds) + 1] * term.shape[-1]
        joined = torch.cat([self.loads.values, *terms], -1)
        return joined - joined[self.experience.active].mean(0), self.loads.kinds.new_tensor(kinds)

    def deconfounded(self, regression: Regression, targets: Tensor, fit: Fit) -> Tensor:
        """Doubly robust targets: `fit`, plus its residuals times the clone's chance over the log's.

        They are what each action would bring if it were drawn on the state alone.
        """
        assert self.experience.propensities is not None
        ratios = self.experience.of_moves(self.log_prior[:-1].exp()) / self.experience.propensities
        excess = ratios.float().clamp_max(1 / CONSTANTS.material) - 1
        return targets + excess * regression.residuals(targets, fit, slice(None))

    def at_step(self, weights: Tensor, step: int | None) -> Tensor:
        """Fold the clock's weights into the constant's: `[..., D]`. `None` is a typical step."""
        clock = self.mean_move[self.size : weights.shape[-1]] if step is None else self.clock[step]
        level = weights[..., self.size :] @ clock.double()
        return weights[..., : self.size] + pad(level[..., None], (0, self.size - 1))

    def fit_step(self, regression: Regression, targets: Tensor, fit: Fit, step: int) -> Fit:
        """What one step's own rows add to a `fit` on all steps."""
        at, size = slice(step, step + 1), len(self.brief.kinds)
        if len(targets) == 1 or not regression.used[at].any():
            return fit._replace(
                total=0 * fit.total[:, : self.size], unexplained=fit.unexplained[at]
            )
        features, used = self.features[at, ..., :size], regression.used[at]
        alone = Regression(self.experience.at(step), features, self.brief, used, self.ridge)
        alone.compare_teams(used[..., :0], self.loads.kinds[:0])
        found = alone.fit(regression.residuals(targets, fit, at), CONSTANTS.evidence_passes // 2)
        return found._replace(total=pad(found.total, (0, self.size - size)))

    def doubt(self, regression: Regression, generator: torch.Generator) -> Doubt:
        errors, extras = regression.draws(generator)
        draws = self.at_step(errors, None)[..., : self.own].permute(2, 0, 1).float().contiguous()
        (variances,) = by_blocks(
            lambda features, log_prior: [contrast_variances(features, log_prior, draws)],
            self.features.flatten(0, 2),
            self.log_prior.flatten(0, 2),
        )
        prices = extras[:, : len(self.loads.kinds)]
        return Doubt(draws, variances.view_as(self.log_prior), prices, regression.noise.float())
