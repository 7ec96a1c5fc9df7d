"""Exact inner products of kernel mean embeddings."""

import math
from collections.abc import Callable

import torch
from gpytorch.kernels import Kernel, RBFKernel
from torch import Tensor, nn

from safari_torch.embeddings.kernels import UnitLinearKernel, pairwise
from safari_torch.runtime.memory import block_size

# Pair values are made and summed a block at a time, while the block is still in the cache.
PAIRS_PER_BLOCK = 1152**2
# Two to this power is exactly 0, and unlike -inf it is safe in a matrix product.
ABSENT_EXPONENT = -1e4

BlockSums = Callable[[slice, slice], Tensor]


def shares(populations: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor]:
    """Populations `[..., n, d]` with absent agents zeroed, and each agent's share `[..., n]`."""
    if present is None:
        return populations, torch.full_like(populations[..., 0], 1 / populations.shape[-2])
    counts = present.sum(-1, keepdim=True).clamp_min(1)
    return populations.where(present[..., None], 0), present.to(populations.dtype) / counts


class MeanEmbedding(nn.Module):
    """The embedding `μ(X) = mean_i k(x_i, ·)` of a population, through its inner products.

    `<μ(X), μ(Y)> = mean_ij k(x_i, y_j)`, over the agents that are present. It is invariant to
    the order of agents, and differentiable in the states and the kernel's parameters.

    Args:
        tolerance: The rounding error allowed in one kernel value. An RBF kernel's values are
            computed in float32, at a third of the cost, wherever that stays within it.

    Example:
        >>> from safari_torch.embeddings import make_kernel
        >>> crowds = torch.zeros(4, 10, 2, dtype=torch.float64)
        >>> MeanEmbedding(make_kernel("rbf"))(crowds).shape
        torch.Size([4, 4])
    """

    def __init__(self, kernel: Kernel, tolerance: float = 0.0) -> None:
        super().__init__()
        self.kernel, self.tolerance = kernel, tolerance

    def forward(
        self,
        left: Tensor,
        right: Tensor | None = None,
        left_present: Tensor | None = None,
        right_present: Tensor | None = None,
    ) -> Tensor:
        """Populations `[P, n, d]` and `[Q, m, d]`, with masks `[P, n]`, `[Q, m]`, give `[P, Q]`.

        Without `right`, this is the Gram matrix of `left`, at half the cost.
        """
        symmetric = right is None
        first = shares(left, left_present)
        second = first if right is None else shares(right, right_present)
        if type(self.kernel) is UnitLinearKernel and self.kernel.active_dims is None:
            # Its embedding is a short vector, so no pair of agents need be formed.
            ours, theirs = (
                share[:, None] @ self.kernel.features(x) for x, share in (first, second)
            )
            return ours[:, 0] @ theirs[:, 0].T
        block_sums = (self._rbf if self._is_plain_rbf(left, second[0]) else self._any)(
            first, second
        )
        side = math.isqrt(block_size(PAIRS_PER_BLOCK, left.device))
        tall = max(1, side // left.shape[1])
        wide = max(1, side * side // (min(tall, len(left)) * left.shape[1] * second[0].shape[1]))
        products = left.new_zeros(len(left), len(second[0]))
        for top in range(0, len(left), tall):
            for edge in range(top if symmetric else 0, len(second[0]), wide):
                rows, columns = slice(top, top + tall), slice(edge, edge + wide)
                products[rows, columns] = block_sums(rows, columns)
        return products.triu() + products.triu(1).T if symmetric else products

    def _is_plain_rbf(self, *inputs: Tensor) -> bool:
        tracked = any(tensor.requires_grad for tensor in (*inputs, *self.parameters()))
        return (
            type(self.kernel) is RBFKernel
            and self.kernel.active_dims is None
            and not (tracked and torch.is_grad_enabled())
        )

    def _any(self, first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> BlockSums:
        def block_sums(rows: slice, columns: slice) -> Tensor:
            left, right = first[1][rows], second[1][columns]
            pairs = pairwise(
                self.kernel, first[0][rows].flatten(0, 1), second[0][columns].flatten(0, 1)
            )
            by_left = left[:, None] @ pairs.reshape(*left.shape, -1)
            return (by_left.view(-1, *right.shape) * right).sum(-1)

        return block_sums

    def _rbf(self, first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> BlockSums:
        """One matrix product gives `log2 k(x_i, y_j)` for a whole block."""
        centre = (second[0] * second[1][..., None]).sum((0, 1)) / second[1].sum().clamp_min(1)
        unit = self.kernel.lengthscale[0].to(centre) * math.sqrt(math.log(2))

        def extend(states: Tensor, share: Tensor) -> tuple[Tensor, Tensor, float]:
            there = share[..., None] > 0
            scaled = (states - centre) / unit * there
            squares = scaled.square().sum(-1, keepdim=True)
            largest = float(squares.max()) if squares.numel() else 0.0
            return scaled, (-squares / 2).where(there, ABSENT_EXPONENT), largest

        ours = extend(*first)
        theirs = ours if second is first else extend(*second)
        rounding = torch.finfo(torch.float32).eps * (1 + max(ours[2], theirs[2]))
        dtype = torch.float32 if rounding <= self.tolerance else centre.dtype
        left = torch.cat([*ours[:2], torch.ones_like(ours[1])], -1).to(dtype)
        right = torch.cat([theirs[0], torch.ones_like(theirs[1]), theirs[1]], -1).to(dtype)
        left_shares, right_shares = first[1].amax(1, keepdim=True), second[1].amax(1)
        scratch = left.new_empty(0)

        def block_sums(rows: slice, columns: slice) -> Tensor:
            above, beside = left[rows], right[columns]
            # Batched by population, so that each thread keeps to its own part of the block.
            across = beside.flatten(0, 1).T.expand(len(above), -1, -1)
            if above.shape[1] == 1:
                above, across = above.transpose(0, 1), across[:1]
            pairs = torch.bmm(above, across, out=scratch.resize_(0)).exp2_()
            by_left = pairs.view(-1, left.shape[1], pairs.shape[-1]).sum(1)
            sums = by_left.view(-1, *beside.shape[:2]).sum(-1)
            return sums * left_shares[rows] * right_shares[columns]

        return block_sums
