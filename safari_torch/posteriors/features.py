"""Ridge regression over finite features, from sufficient statistics alone."""

import math

import torch
from torch import Tensor


class FeaturePosterior:
    """With `G = ΦᵀΦ`: weights `(G + λI)⁻¹Φᵀy`, and width `(φᵀ(G + λI)⁻¹φ)^(1/2)`.

    These equal `GramPosterior`'s mean and width for the kernel `φ(x)·φ(y)`. One eigendecomposition
    serves every target and every λ, and `λ = inf` gives zeros.

    Args:
        gram: `[..., D, D]`, float64; leading axes are separate regressions.
    """

    def __init__(self, gram: Tensor) -> None:
        self.gram = gram
        eigenvalues, self.basis = torch.linalg.eigh(gram)
        self.eigenvalues = eigenvalues.clamp_min(0)

    def weights(self, moment: Tensor, ridge: float | Tensor) -> Tensor:
        """`Φᵀy` `[..., D]` gives `[..., D]`; ridges `[L]` give `[..., L, D]`."""
        rotated, eigenvalues = moment[..., None, :] @ self.basis, self.eigenvalues[..., None, :]
        if isinstance(ridge, Tensor):
            return (rotated / (eigenvalues + ridge[:, None])) @ self.basis.mT
        return ((rotated / (eigenvalues + ridge)) @ self.basis.mT)[..., 0, :]

    def covariance(self, ridge: float | Tensor) -> Tensor:
        """`(G + λI)⁻¹`, `[..., D, D]`."""
        return (self.basis / (self.eigenvalues + ridge)[..., None, :]) @ self.basis.mT

    def effective_dimension(self, ridge: float) -> Tensor:
        """`log det(I + G/λ)`, summed over the regressions."""
        return (self.eigenvalues / ridge).log1p().sum()


def held_out_gains(
    fitted: FeaturePosterior, moment: Tensor, held_gram: Tensor, held_moment: Tensor, ridges: Tensor
) -> Tensor:
    """`[L]`: by how much each ridge's fit lowers the held-out sum of squared errors."""
    weights = fitted.weights(moment, ridges)
    gains = (weights * (2 * held_moment[..., None, :] - weights @ held_gram)).sum(-1)
    return gains.reshape(math.prod(gains.shape[:-1]), len(ridges)).sum(0)
