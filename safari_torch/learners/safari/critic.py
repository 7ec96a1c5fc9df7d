"""The critic: one regression for the reward, and one for any next value."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.data.labels import Labels
from safari_torch.embeddings.amounts import PARTS, AmountKernel
from safari_torch.embeddings.deep import LAST_KIND
from safari_torch.embeddings.layers import hats
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.crowding import Loads
from safari_torch.learners.safari.design import Design, Smooth
from safari_torch.learners.safari.features import Described
from safari_torch.learners.safari.regression import Fit, Regression


class Doubt(NamedTuple):
    """What one posterior does not know."""

    draws: Tensor  # [P, draws, actions]
    prices: Tensor  # [draws, loads], errors in the loads' prices
    noise: Tensor


class Critic:
    """Both regressions see the features and a clock. A step's own fit sees the strongest few."""

    def __init__(
        self, described: Described, loads: Loads, labels: Labels, ridge: float | None
    ) -> None:
        self.experience = experience = described.experience
        self.described, self.features = described, described.features
        self.loads, self.ridge = loads, ridge
        kinds, actions = described.representation.features.kinds, experience.n_terms
        code, orders = _smooth_terms(described, labels)
        is_labelled = described.climber is None
        demand = actions if is_labelled else sum(1 / PARTS[order] for order in orders.tolist())
        room = max(2, int(CONSTANTS.by_action // demand))
        self.clock = hats(len(experience.acted), min(CONSTANTS.block, room // 4 + 1), kinds.device)
        self.clock = self.clock[:, : self.clock.shape[1] * ((experience.horizon or 1) > 1)]
        self.size, knots = len(kinds), self.clock.shape[1]
        self.own = min(self.size, room - knots)  # Features for which each action has weights
        numbers = torch.arange(self.size + knots, device=kinds.device)

        def design(kinds: Tensor, own: int, clock: Tensor, shared: int, material: float) -> Design:
            picked = torch.cat([numbers[:own], clock])
            widths = [numbers[: -(-(shared if is_labelled else own) // part)] for part in PARTS]
            if not is_labelled:
                picked, widths[0] = picked[:0], picked
            return Design(kinds, picked, actions, Smooth.of(code, orders, widths), material)

        timed, shared = pad(kinds, (0, knots), value=LAST_KIND + 1), min(self.size, CONSTANTS.block)
        self.design = design(timed, self.own, numbers[self.size :], shared, CONSTANTS.material)
        self.varied = max(self.own, shared * bool(len(orders)))
        brief = min(self.size, 3 * CONSTANTS.block // 2)
        # Within one step the crowd hardly varies, so a step's own fit leaves it out.
        self.brief = design(kinds[:brief], min(brief, room // 4 + 1), numbers[:0], 0, math.inf)
        clock = self.clock[:, None, None].expand(*self.features[:-1].shape[:3], -1)
        timed = torch.cat([self.features[:-1], clock], -1) if knots else self.features[:-1]

        self.now = Regression(experience, timed, self.design, experience.acted, ridge)
        self.mean_move = self.now.sums.sum(0).double() / self.now.heads.sum()
        self.later, self.precisions = None, experience.active.float()
        if experience.known.any():
            used = experience.known * (described.by_type.precisions if described.by_type else 1.0)
            self.later = Regression(experience, timed, self.design, used, ridge)
            self.later.compare_teams(*self.team_terms())

    def weigh_teams(self, residuals: Tensor) -> None:
        """Take each team's noise to be a power of how unusual it is, as `residuals` `[S, E]` show.

        Unusual teams have the most leverage. If they are the noisiest too, their luck poses as
        what agents do to each other.
        """
        active, now = self.experience.active, self.now
        means = now.sums[active.flatten(), : self.size] / now.heads[active]
        sizes, errors = (means - means.median(0).values).square().sum(1), residuals[active] ** 2
        sizes, errors = ((x + CONSTANTS.material * x.mean() + 1e-30).log() for x in (sizes, errors))
        sizes = sizes - sizes.mean()
        power = (sizes @ errors / (sizes @ sizes)).nan_to_num(0).clamp(0, 2)
        self.precisions[active] = (-power * sizes).softmax(0) * len(sizes)
        if self.later is not None:
            self.later.compare_teams(*self.team_terms(), self.precisions)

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
        ratios = self.experience.of_moves(self.described.usual) / self.experience.propensities
        excess = ratios.float().nan_to_num(1).clamp_max(1 / CONSTANTS.material) - 1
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
        alone = Regression(self.experience.at(at), features, self.brief, used, self.ridge)
        alone.compare_teams(used[..., :0], self.loads.kinds[:0], self.precisions[at])
        found = alone.fit(regression.residuals(targets, fit, at), CONSTANTS.evidence_passes // 2)
        return found._replace(total=pad(found.total, (0, self.size - size)))

    def doubt(self, regression: Regression, generator: torch.Generator) -> Doubt:
        errors, extras = regression.draws(generator)
        draws = self.at_step(errors, None)[..., : self.varied].permute(2, 0, 1).float().contiguous()
        prices = extras[:, : len(self.loads.kinds)]
        return Doubt(draws, prices, regression.noise.float())


def _smooth_terms(described: Described, labels: Labels) -> tuple[Tensor, Tensor]:
    """The kernel's terms as functions of an action's code `[T, actions]`, and their orders."""
    nothing = described.features.new_zeros(0, described.experience.n_terms)
    if described.climber is not None:
        every = torch.eye(nothing.shape[1], device=nothing.device)
        return every[1:], described.climber.kernel.orders
    numbers = labels.numbers if len(labels.actions) >= CONSTANTS.ordered else None
    if numbers is None:
        return nothing, nothing[:, 0].long()
    values = torch.tensor(numbers, dtype=torch.float64, device=nothing.device)
    scaled = (2 * (values - values.min()) / (values.max() - values.min()) - 1).float()[:, None]
    kernel = AmountKernel.fit(scaled)
    return kernel(scaled).T, kernel.orders
