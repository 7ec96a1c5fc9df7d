"""Kernel ridge regression over a Gram matrix."""

import torch
from torch import Tensor

from safari_torch.runtime.errors import require
from safari_torch.runtime.parts import Part


class GramPosterior(Part, tag="gram posterior"):
    """With `Λ = K + λI`: mean `kᵀΛ⁻¹y`, and width `λ^(-1/2) · (k(x, x) - kᵀΛ⁻¹k)^(1/2)`."""

    factor: Tensor  # [N, N], the Cholesky factor of Λ
    coefficients: Tensor  # [N]
    ridge: float

    @classmethod
    def fit(cls, gram: Tensor, targets: Tensor, ridge: float) -> GramPosterior:
        """Regress `targets` `[N]` on a float64 `gram` `[N, N]`. N may be 0."""
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        factor, failed = torch.linalg.cholesky_ex(gram + ridge * identity)
        require(
            not failed,
            f"the Gram matrix is not positive definite with ridge={ridge}: "
            "raise the ridge, or check the kernel",
        )
        coefficients = torch.cholesky_solve(targets[:, None], factor)[:, 0]
        # LAPACK's column-major layout would round differently from a reloaded policy's.
        return cls(factor=factor.contiguous(), coefficients=coefficients.contiguous(), ridge=ridge)

    def mean(self, cross: Tensor) -> Tensor:
        """The queries' kernel values against the data, `[Q, N]`, give `[Q]`."""
        return cross @ self.coefficients

    def width(self, cross: Tensor, prior: Tensor) -> Tensor:
        """As `mean`, with each query's kernel value against itself, `prior` `[Q]`."""
        whitened = torch.linalg.solve_triangular(self.factor, cross.T, upper=False)
        return ((prior - whitened.square().sum(0)).clamp_min(0) / self.ridge).sqrt()

    def effective_dimension(self) -> float:
        """`log det(I + K/λ)`."""
        return float((self.factor.diagonal().square() / self.ridge).log().sum())
