"""What several regressions on the same features have in common."""

import torch
from torch import Tensor

from safari_torch.posteriors.features import FeaturePosterior
from safari_torch.posteriors.tuned import times


class SharedTrend:
    """Fits `y = level_a + share_a · p·φ` over groups a, with one `p` and shares from 0 to 1.

    An action that resets its agent owes nothing to the value of the state that it leaves. If it
    is rare too, a trend forced on it would bend both its own fit and the others'.

    Args:
        groups: The groups' own regressions, `[groups, D, D]`, whose first feature is 1.
    """

    def __init__(self, groups: FeaturePosterior, ridge: float) -> None:
        self.groups, self.rows = groups, groups.gram[:, 0, 0]
        self.means = groups.gram[:, 0] / self.rows.clamp_min(1)[:, None]
        self.centred = groups.gram - self.means[:, :, None] * groups.gram[:, :1]
        self.penalty = ridge * torch.eye(
            groups.gram.shape[1], dtype=groups.gram.dtype, device=groups.gram.device
        )

    def weights(self, moments: Tensor, squares: Tensor, group_ridge: float) -> Tensor:
        """`Φᵀy` `[groups, D]` and `yᵀy` `[groups]` give `[groups, D]`."""
        first = self._given(torch.ones_like(self.rows), moments)
        left = moments - times(self.groups.gram, first)
        errors = (squares - (first * (moments + left)).sum(1)).clamp_min(0)
        trend = first.clone()
        trend[:, 0] -= (first * self.means).sum(1)
        # Generalised least squares, with each group's own regression and noise as the error.
        probe = group_ridge * self.groups.weights(trend, group_ridge)
        evidence = (probe * left).sum(1)
        precision = (probe * times(self.groups.gram, trend)).sum(1) + 1e-30
        least = errors - (self.groups.weights(left, group_ridge) * left).sum(1)
        least = (least - evidence**2 / precision).clamp_min(0)
        noise = (least + errors.sum() / self.rows.sum()) / (self.rows + 1)
        return self._given(1 + (evidence / (precision + noise)).clamp(-1, 0), moments)

    def _given(self, shares: Tensor, moments: Tensor) -> Tensor:
        gram = torch.einsum("a,aij->ij", shares.square(), self.centred) + self.penalty
        trend = torch.linalg.solve_ex(gram, shares @ (moments - self.means * moments[:, :1])).result
        weights = shares[:, None] * trend
        levels = moments[:, 0] / self.rows.clamp_min(1) - (weights * self.means).sum(1)
        weights[:, 0] += levels.where(self.rows > 0, levels @ self.rows / self.rows.sum())
        return weights
