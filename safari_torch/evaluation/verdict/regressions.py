"""Least squares with next to no shrinkage, since for a verdict shrinkage is bias."""

import torch
from scipy.special import fdtrc
from torch import Tensor

from safari_torch.evaluation.verdict.panel import FOLDS

# In rows. A weight that the log says nothing about is then so uncertain that it shows.
RIDGE, PLAIN_RIDGE = 1.0, 1e-6
SURELY = 3.0  # Standard errors
BY_CHANCE = 0.01
SLIGHT = 1e-3  # Of a target's variance


class Linear:
    """Regresses `targets` `[N, T]` on `inputs` `[N, D]`, on all rows and without each fold."""

    def __init__(self, inputs: Tensor, targets: Tensor, folds: Tensor, ridges: Tensor) -> None:
        self.inputs, self.targets, self.ridges = inputs, targets, ridges
        self.rows = [(folds == fold).nonzero()[:, 0] for fold in range(FOLDS)]
        parts = ((inputs[rows], targets[rows]) for rows in self.rows)
        grams, moments = zip(*((x.T @ x, x.T @ y) for x, y in parts), strict=True)
        self.grams, self.moments = torch.stack(grams), torch.stack(moments)
        self.gram, self.moment = self.grams.sum(0) + ridges.diag(), self.moments.sum(0)

    def solve(self, moment: Tensor, kept: Tensor | None = None) -> Tensor:
        """`G⁻¹ · moment`, on the `kept` features alone."""
        if kept is None:
            return torch.linalg.solve(self.gram, moment)
        found = torch.zeros_like(moment)
        found[kept] = torch.linalg.solve(self.gram[kept][:, kept], moment[kept])
        return found

    def beyond(self, values: Tensor) -> Tensor:
        """What the inputs leave of any `values` `[N, ...]`."""
        return values - self.inputs @ self.solve(self.inputs.T @ values)

    def needs(
        self, features: Tensor, targets: Tensor | slice = slice(None), least: float = 0.0
    ) -> bool:
        """An F-test of whether some `features` `[D]` help to predict any of some `targets`.

        They must also explain more than the `least` share of its noise.
        """
        moment, added = self.moment[:, targets], int(features.sum())
        freedom, squares = (
            len(self.inputs) - len(self.gram),
            self.targets[:, targets].square().sum(0),
        )
        if freedom < 1 or not added or not moment.numel():
            return False
        whole, plain = (
            squares - (moment * self.solve(moment, x)).sum(0) for x in (None, ~features)
        )
        ratios = ((plain - whole) / added / (whole.maximum(SLIGHT * squares) / freedom)).nan_to_num(
            0
        )
        ratios = ratios * (ratios * added / freedom > least)
        return bool(fdtrc(added, freedom, float(ratios.max().relu())) < BY_CHANCE / len(ratios))

    def residuals(self, mix: Tensor) -> Tensor:
        """`[N, ...]`: of `targets @ mix`, each row's by the fit that did not see its fold."""
        grams, moments = self.gram - self.grams, (self.moment - self.moments) @ mix
        weights = map(torch.linalg.solve, grams, moments, strict=True)
        left = self.targets @ mix
        for rows, some in zip(self.rows, weights, strict=True):
            left[rows] -= self.inputs[rows] @ some
        return left


def ridges(is_plain: Tensor) -> Tensor:
    return torch.where(is_plain, PLAIN_RIDGE, RIDGE).double()
