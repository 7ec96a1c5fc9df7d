"""Finite features for any kernel, so that an embedding costs time linear in the agents."""

from collections.abc import Callable, Iterable

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safari_torch.embeddings.exact import shares
from safari_torch.embeddings.kernels import pairwise
from safari_torch.runtime.memory import ROWS_PER_BLOCK, block_size
from safari_torch.runtime.parts import Part

# A landmark must add this share of the largest prior variance, or it only adds rounding noise.
PIVOT_TOLERANCE = 1e-6


def choose_landmarks(
    diagonal: Tensor, column: Callable[[int], Tensor], count: int
) -> tuple[Tensor, Tensor]:
    """Pivoted Cholesky: repeatedly pick the point that the picks so far explain worst.

    Args:
        diagonal: `[points]`, the kernel of each point with itself.
        column: Gives the kernel of every point with the point at an index.

    Returns:
        At most `count` indices, and the matrix `L⁻ᵀ` that whitens kernel values against them.
    """
    factor, left = diagonal.new_zeros(len(diagonal), 0), diagonal.clone()
    picks: list[int] = []
    while len(picks) < count and left.max() > PIVOT_TOLERANCE * diagonal.max():
        # Rounded, so that rounding noise does not decide between equally good points.
        picks.append(int((left / left.max()).round(decimals=5).argmax()))
        fresh = (column(picks[-1]) - factor @ factor[picks[-1]]) / left[picks[-1]].sqrt()
        factor, left = torch.cat([factor, fresh[:, None]], 1), left - fresh.square()
    identity = torch.eye(len(picks), dtype=factor.dtype, device=factor.device)
    whitener = torch.linalg.solve_triangular(factor[picks], identity, upper=False).T
    return torch.tensor(picks, dtype=torch.long, device=factor.device), whitener.contiguous()


class FiniteMeanEmbedding(Part, tag="nystrom"):
    """The mean embedding in Nyström features: `μ(X) = mean_i φ(x_i)`, `φ(x) = L⁻¹ k(Z, x)`.

    `φ(x)·φ(y)` approximates `k(x, y)`. Far from the landmarks `Z` the features vanish, so any
    variance built on them must add `residual`, or it would be smallest where least is known.
    """

    kernel: Kernel
    landmarks: Tensor  # [features, d]
    whitener: Tensor  # [features, features]

    @classmethod
    @torch.no_grad()
    def fit(cls, kernel: Kernel, sample: Tensor, features: int) -> FiniteMeanEmbedding:
        """Choose at most `features` landmarks from `sample` `[points, d]`."""
        picks, whitener = choose_landmarks(
            kernel(sample, diag=True),
            lambda at: pairwise(kernel, sample, sample[[at]])[:, 0],
            features,
        )
        return cls(kernel=kernel, landmarks=sample[picks], whitener=whitener)

    def forward(self, populations: Tensor, present: Tensor | None = None) -> Tensor:
        """Populations `[..., n, d]`, with a mask `[..., n]`, give `[..., features]`."""
        return self.mean(*shares(populations, present))

    def mean(self, states: Tensor, weights: Tensor) -> Tensor:
        """`Σ_i weights_i · φ(s_i)`: `[..., n, d]` and `[..., n]` give `[..., features]`."""
        parts: Iterable[tuple[Tensor, Tensor]] = [(states, weights)]
        if not torch.compiler.is_exporting():
            size = block_size(ROWS_PER_BLOCK, states.device)
            parts = zip(states.split(size, -2), weights.split(size, -1), strict=True)
        sums = [
            (share[..., None, :] @ self._similarities(some))[..., 0, :] for some, share in parts
        ]
        return torch.stack(sums).sum(0) @ self.whitener

    def features(self, states: Tensor) -> Tensor:
        """`φ`: `[..., d] -> [..., features]`."""
        return self._similarities(states) @ self.whitener

    def residual(self, states: Tensor) -> Tensor:
        """The variance that the features miss, `k(x, x) - |φ(x)|²`: `[..., d] -> [...]`."""
        prior = self.kernel(states.flatten(0, -2), diag=True).view(states.shape[:-1])
        return (prior - self.features(states).square().sum(-1)).clamp_min(0)

    def _similarities(self, states: Tensor) -> Tensor:
        values = pairwise(self.kernel, self.landmarks, states.flatten(0, -2)).T
        return values.reshape(*states.shape[:-1], -1)
