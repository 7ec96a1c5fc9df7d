"""A quick test, in closed form, of whether agents get in each other's way."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from safari_torch.learners.split.census import Census
from safari_torch.learners.team.tuning import CALIBRATED_BETA

CROWD_COMPONENTS, MOST_COLUMNS = 3, 600
# Squares matter if they remove this share of the error, and this many times what chance would.
MARKED, BEYOND_CHANCE, ROUNDING = 0.05, 8.0, 1e-9
RIDGE_PER_TEAM = 1e-8
# A loss counts if it is this many standard errors, or if the log's shares vary so little that
# it might be this many times the gain.
SIGNIFICANT, OVERWHELMING = 4.0, 1.5


class Curvature(NamedTuple):
    """By how much the team's reward falls short of additive at the greedy policy's shares."""

    marked: bool  # The next state bends with the actions' shares.
    loss: float  # For one step, in the experience's reward units
    unseen: float  # The part of `loss` that comes from beyond the logged shares


def curvature(census: Census, greedy: Tensor, gain: float) -> Curvature:
    """Regress on squares of the shares, beside all that is additive given the crowd.

    `greedy` `[teams, cells, actions]` is what the greedy policy would do in the logged teams, or 0.
    `gain` is what it expects from that in a step.
    """
    shares, state = census.shares.double(), census.state.double()
    usual = state[:, : census.size, None] * normalize(shares.sum(0), p=1)
    logged, chosen = (
        (part - usual).flatten(1) @ census.directions.double() for part in (shares, greedy)
    )
    chosen = chosen[greedy.flatten(1).any(1)]
    crowd = state - state.mean(0)
    count = min(
        CROWD_COMPONENTS,
        MOST_COLUMNS // shares[0].numel() - 1,
        len(shares) // (10 * shares[0].numel()),
    )
    leading = crowd @ torch.linalg.eigh(crowd.T @ crowd)[1].flip(1)[:, : max(0, count)]
    additive = torch.cat(
        [shares.flatten(1), state, (shares.flatten(1)[..., None] * leading[:, None]).flatten(1)], 1
    )

    reward, everyone = census.reward.double()[:, None], torch.ones_like(census.goes_on)
    bent = _Added(census, everyone, additive, logged.square(), reward)
    change = chosen.square().mean(0) - logged.square().mean(0)
    loss, error = -float(change @ bent.weights), bent.error(change)
    outside = (chosen - chosen.clamp(logged.amin(0), logged.amax(0))).square().sum()
    beyond = float(outside / chosen.square().sum().clamp_min(1e-30))
    if loss < SIGNIFICANT * error:
        # Only where the cells hold the whole state is the error the log's, and not theirs.
        bound = (max(0.0, loss) + CALIBRATED_BETA * error) * census.experience.merged
        loss = bound * (bound * beyond > OVERWHELMING * abs(gain))
    marked = (
        bool(census.goes_on.any())
        and _Added(census, census.goes_on, additive, logged.square(), census.after.double()).marked
    )
    return Curvature(marked, loss, loss * beyond)


class _Added:
    """What the columns `extra` add to a regression of `targets` on `base` and the step."""

    def __init__(
        self, census: Census, rows: Tensor, base: Tensor, extra: Tensor, targets: Tensor
    ) -> None:
        steps, table = census.step[rows], torch.cat([base, extra, targets], 1)[rows]
        means = table.new_zeros(int(steps.max()) + 1, table.shape[1]).index_add_(0, steps, table)
        table = table - (means / steps.bincount().clamp_min(1)[:, None])[steps]
        base, rest = table.tensor_split([base.shape[1]], 1)
        rest = rest - base @ (_inverse(base) @ (base.T @ rest))
        extra, left = rest.tensor_split([extra.shape[1]], 1)
        self.covariance = _inverse(extra, table[:, base.shape[1] :][:, : extra.shape[1]])
        self.weights = self.covariance @ (extra.T @ left)
        before, after = (
            float(left.square().sum()),
            float((left - extra @ self.weights).square().sum()),
        )
        spare = max(1, len(table) - base.shape[1] - extra.shape[1] - len(means))
        self.variance = after / spare
        floor = ROUNDING * float(targets[rows].square().sum())
        self.marked = before - after > floor + max(
            MARKED * before, BEYOND_CHANCE * extra.shape[1] * self.variance
        )

    def error(self, direction: Tensor) -> float:
        return float(self.variance * direction @ self.covariance @ direction) ** 0.5


def _inverse(design: Tensor, like: Tensor | None = None) -> Tensor:
    sizes = (design if like is None else like).square().sum(0)
    return torch.linalg.inv(
        design.T @ design + (RIDGE_PER_TEAM * sizes + 1e-12 * len(design)).diag()
    )
