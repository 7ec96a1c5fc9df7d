"""Bayesian linear regression whose prior variances are set, block by block, by the evidence."""

import copy
import math

import torch
from torch import Tensor

from safari_torch.runtime.errors import require

# Gram matrices come from float32 products, so weaker directions are rounding noise.
ROUNDING = 1e-5
LEAST_RATIO, MOST_RATIO = 1e-4, 1e9


class BlockPosterior:
    """`y = Xw + ε`, with `ε ~ N(0, σ²)` and `w ~ N(0, B + σ²·diag(Σ_b λ_b · blocks_b))`.

    MacKay's update, `λ_b ← λ_b · Σ α_j² / Σ K_jj` over the block's weights, with `α = XᵀC⁻¹y`
    and `K = XᵀC⁻¹X`, climbs the evidence. A block that explains no more than chance would goes
    to 0. With `ridge`, every weight has the variance `σ² / ridge` instead.

    Args:
        gram: `XᵀX`, `[D, D]`, float64.
        rows: The degrees of freedom of `y`.
        blocks: `[blocks, D]`, 1 for the weights in each. Blocks may overlap.
        caution: By how many standard deviations a block must beat chance.
        sizes: `[D]`, what `gram`'s rounding is relative to; by default its diagonal.
        hurdles: `[blocks]`, the least that each must explain to be used, as a share of the noise.
    """

    def __init__(
        self,
        gram: Tensor,
        rows: float,
        blocks: Tensor,
        caution: float,
        ridge: float | None = None,
        sizes: Tensor | None = None,
        hurdles: Tensor | float = 0.0,
    ) -> None:
        require(bool(gram.isfinite().all()), "training diverged; no policy was made")
        scale = (gram.diagonal() if sizes is None else sizes).sqrt().clamp_min(1e-30)
        values, vectors = torch.linalg.eigh(gram / scale / scale[:, None])
        roots, vectors = values[values > ROUNDING].sqrt(), vectors[:, values > ROUNDING]
        # `factor` stands for X, with as few rows as its rank.
        self.factor = roots[:, None] * vectors.T * scale
        self.lift = vectors.T / roots[:, None] / scale * (scale > 1e-20)
        self.rows, self.blocks, self.caution, self.ridge = rows, blocks.to(gram), caution, ridge
        strengths = self.blocks @ self.factor.square().sum(0)
        self.unit = (strengths > ROUNDING * (self.blocks @ scale.square())) / strengths.clamp_min(1)
        self.unit = self.unit * (hurdles < math.inf)
        self.ratios = (self.unit * rows).clamp_max(1)
        self.hurdles = (hurdles * self.unit * rows).nan_to_num(0)
        self.noise = gram.new_zeros(())  # σ²
        self.base: Tensor | None = None  # B
        self.least_noise = self.noise + 1e-30

    def fresh(self) -> BlockPosterior:
        """Another on the same inputs, with variances of its own."""
        other = copy.copy(self)
        other.ratios, other.noise = (self.unit * self.rows).clamp_max(1), 0 * self.noise
        return other

    def rule_out(self, blocks: Tensor) -> None:
        """Hold the variances of some `blocks` `[blocks]` at 0."""
        self.unit, self.ratios = self.unit * ~blocks, self.ratios * ~blocks

    def tune(self, moment: Tensor, squares: Tensor, passes: int) -> None:
        """Set the variances for `Xᵀy` `[D]` and `yᵀy`, starting from where they stand."""
        targets, factor = self.lift @ moment, self.factor
        outside, floor = (squares - targets @ targets).clamp_min(0), ROUNDING * squares
        self.noise = self.noise.where(self.noise > 0, squares / self.rows).maximum(self.least_noise)
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        spread = 0 * factor if self.base is None else factor @ self.base
        for left in range(passes if self.ridge is None else 1, -1, -1):
            self.variances = (
                self.ratios.where(self.ratios >= self.hurdles * (not left), 0) @ self.blocks
            )
            if self.ridge is not None:
                self.variances = torch.full_like(self.variances, 1 / self.ridge)
            self.cross = factor * self.variances + spread / self.noise
            covariance = torch.addmm(identity, self.cross, factor.T)
            self.root = torch.linalg.cholesky_ex(covariance).L
            whitened = torch.linalg.solve_triangular(self.root, factor, upper=False)
            residuals = torch.cholesky_solve(targets[:, None], self.root)[:, 0]
            chance = whitened.square().sum(0)
            used = (chance * self.variances).sum()
            errors = outside + residuals @ residuals + floor
            self.noise = (errors / (self.rows - used).clamp_min(1)).maximum(self.least_noise)
            if not left:
                break
            found = self.blocks @ (residuals @ factor).square() / self.noise
            needed = (
                self.blocks @ chance + self.caution * (2 * self.blocks @ chance.square()).sqrt()
            )
            ratios = self.ratios * found / needed.clamp_min(1e-300)
            self.ratios = ratios.clamp(LEAST_RATIO * self.unit, MOST_RATIO * self.unit * self.rows)

    def mean(self, moment: Tensor) -> Tensor:
        """The weights `[D]` for any `Xᵀy`, under the variances that `tune` last used."""
        return torch.cholesky_solve((self.lift @ moment)[:, None], self.root)[:, 0] @ self.cross

    def covariance(self) -> Tensor:
        """`[D, D]`, of a posterior that has no base."""
        whitened = torch.linalg.solve_triangular(self.root, self.cross, upper=False)
        return self.noise * (self.variances.diag() - whitened.T @ whitened)

    def draws(self, count: int, generator: torch.Generator, base: Tensor | float = 0.0) -> Tensor:
        """`[count, D]`: errors in the weights, by Matheron's rule. `base` holds draws from B."""
        shape = count, sum(self.factor.shape)
        normal = self.factor.new_empty(shape).normal_(generator=generator) * self.noise.sqrt()
        prior = base + normal[:, len(self.factor) :] * self.variances.sqrt()
        seen = prior @ self.factor.T + normal[:, : len(self.factor)]
        return prior - torch.cholesky_solve(seen.T, self.root).T @ self.cross

    def effective_dimension(self) -> Tensor:
        """`log det(I + XΛXᵀ)`."""
        return 2 * self.root.diagonal().log().sum()
