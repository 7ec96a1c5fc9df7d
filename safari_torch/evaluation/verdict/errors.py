"""Standard errors from independent units: episodes, or else agents and stretches of time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor

from safari_torch.data.links import pairs
from safari_torch.evaluation.verdict.panel import FEWEST_UNITS, Panel, Units, group_sums


class Term(NamedTuple):
    """`Σ weights · residuals` is part of an estimate's error. Both are `[rows]`, or `[rows, k]`."""

    units: Units
    weights: Tensor
    residuals: Tensor

    @property
    def noise(self) -> Tensor:
        return self.residuals.square().mean(0)

    @property
    def scores(self) -> Tensor:
        """`[rows]`."""
        return (self.weights * self.residuals).view(len(self.weights), -1).sum(1)

    @property
    def loads(self) -> Tensor:
        """`[rows]`: the scores' variances, if all rows were equally noisy."""
        return (self.weights.square() * self.noise).view(len(self.weights), -1).sum(1)


class Error(NamedTuple):
    standard: float
    freedom: float

    @property
    def margin(self) -> float:
        """Half of a 90% interval."""
        return self.reach(1)

    def reach(self, choices: int) -> float:
        """How far the luckiest of some `choices` errs upwards, at most 1 time in 20."""
        return self.standard * float(stdtrit(self.freedom, 1 - 0.05 / choices))


def clustered(panel: Panel, terms: Sequence[Term]) -> Error:
    """Two-way clustering (Cameron, Gelbach and Miller), with Satterthwaite's degrees of freedom.

    A stretch is long enough to hold short autocorrelation, and an agent holds any of its own. The
    error is never below that of equally noisy rows, as a rare action may have missed a rare cost.
    """
    step, episode, agent = map(torch.cat, zip(*(term.units for term in terms), strict=True))
    scores, loads = torch.cat([x.scores for x in terms]), torch.cat([x.loads for x in terms])
    length = max(1, min(round(panel.steps ** (1 / 3)), panel.steps // FEWEST_UNITS))
    stretches = episode * panel.steps + step // length

    even = float(loads.sum().sqrt())

    def by(groups: Tensor) -> Error:
        groups = groups.unique(return_inverse=True)[1]
        shares = group_sums(loads, groups)
        freedom = float((shares.sum().square() / shares.square().sum()).nan_to_num(len(shares)))
        return Error(max(float(group_sums(scores, groups).norm()), even), max(1.0, freedom - 1))

    if panel.by_episode:
        return by(episode)
    ways = [by(stretches)] * (panel.steps * panel.episodes >= FEWEST_UNITS)
    ways += [_with_links(panel, by(agent), scores, agent)] * (
        panel.own_rewards and panel.experience.head_count >= FEWEST_UNITS
    )
    if len(ways) < 2:
        return ways[0] if ways else Error(math.inf, 1.0)
    both = by(agent * (panel.steps * panel.episodes) + stretches).standard
    widest = max(ways)
    standard = max(widest.standard**2, ways[0].standard ** 2 + ways[1].standard ** 2 - both**2)
    return widest._replace(standard=math.sqrt(standard))


def _with_links(panel: Panel, error: Error, scores: Tensor, agents: Tensor) -> Error:
    """Linked agents may err together. Links that change are left to the stretches."""
    links = panel.log.links
    if links is None or links.ndim == 4:
        return error
    sums = scores.new_zeros(links.shape[:2].numel()).index_add_(0, agents, scores)
    together = float(sums[pairs(links).sort(0).values.unique(dim=1)].prod(0).sum())
    return error._replace(standard=math.sqrt(error.standard**2 + 2 * max(0.0, together)))
