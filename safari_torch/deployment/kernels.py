"""GPyTorch's kernels without its lazy tensors and data-dependent branches, so that they export."""

import math
from collections.abc import Callable

import torch
from gpytorch import kernels
from torch import Tensor, nn

from safari_torch.embeddings.kernels import NeuralTangentKernel

RADIAL = (kernels.RBFKernel, kernels.MaternKernel, kernels.RQKernel)
COMBINED: dict[type, Callable] = {kernels.AdditiveKernel: sum, kernels.ProductKernel: math.prod}


class PlainKernel(nn.Module):
    """Any other kernel, a subclass included, is traced through its own `forward`."""

    dims: Tensor | None
    size: Tensor | None  # The output scale, or α
    lengthscale: Tensor  # Of a radial kernel

    def __init__(self, kernel: kernels.Kernel, selects: bool = True) -> None:
        super().__init__()
        self.kind, self.nu = type(kernel), getattr(kernel, "nu", math.inf)
        name = {kernels.ScaleKernel: "outputscale", kernels.RQKernel: "alpha"}.get(self.kind)
        self.register_buffer("dims", kernel.active_dims if selects else None)
        self.register_buffer("size", getattr(kernel, name).detach() if name else None)
        self.register_buffer("lengthscale", kernel.lengthscale if self.kind in RADIAL else None)
        if self.kind is kernels.ScaleKernel:  # It has taken over its base's `active_dims`.
            self.parts = nn.ModuleList([PlainKernel(kernel.base_kernel, selects=False)])
        elif self.kind in COMBINED:
            self.parts = nn.ModuleList(map(PlainKernel, kernel.kernels))
        elif self.kind not in RADIAL:
            self.kernel = kernel

    def forward(self, left: Tensor, right: Tensor | None = None, diag: bool = False) -> Tensor:
        right = left if right is None else right
        if self.dims is not None:
            left, right = (x.index_select(-1, self.dims) for x in (left, right))
        if self.kind is kernels.ScaleKernel:
            return self.size * self.parts[0](left, right, diag)
        if self.kind in COMBINED:
            return COMBINED[self.kind](part(left, right, diag) for part in self.parts)
        if self.kind not in (*RADIAL, NeuralTangentKernel):
            return self.kernel.forward(left, right, diag=diag)
        if diag:
            return torch.ones_like(left[..., 0])
        if self.kind is NeuralTangentKernel:
            return _tangent(self.kernel.features(left) @ self.kernel.features(right).T)
        return self._radial(left / self.lengthscale, right / self.lengthscale)

    def _radial(self, left: Tensor, right: Tensor) -> Tensor:
        squares = left.square().sum(-1)[:, None] - 2 * left @ right.T + right.square().sum(-1)
        if self.size is not None:
            return (1 + squares / (2 * self.size)) ** -self.size
        if self.nu == math.inf:
            return (-squares / 2).exp()
        distances = (2 * self.nu * squares.clamp_min(0)).sqrt()
        polynomial = 1 + distances * (self.nu > 1) + distances.square() / 3 * (self.nu > 2)
        return polynomial * (-distances).exp()


def _tangent(cosine: Tensor) -> Tensor:
    """onnxruntime has the inverse sine in float32 only, so a Newton step adds the other digits."""
    cosine = cosine.clamp(-1, 1)
    sine = ((1 - cosine.abs()) / 2).sqrt()
    half = sine.float().asin().double()
    half = half + (sine - half.sin()) / (1 - sine.square()).sqrt()
    angle = torch.where(cosine > 0, 2 * half, math.pi - 2 * half)
    return (2 * cosine * (math.pi - angle) + angle.sin()) / (2 * math.pi)
