"""One kernel for each of the paper's spectra, all with `k(x, x) = 1` (Assumption 1)."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel
from torch import Tensor
from torch.nn.functional import normalize, pad

from safari_torch.runtime.errors import require


class UnitLinearKernel(Kernel):
    """The normalised linear kernel, with a finite spectrum.

    `k(x, y) = <u(x), u(y)>`, where `u(x)` is `(x / lengthscale, 1)` scaled to length 1.
    """

    has_lengthscale = True
    is_stationary = False

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        """`[..., n, d]` and `[..., m, d]` give `[..., n, m]`, or `[..., n]` with `diag`."""
        u1, u2 = self.features(x1), self.features(x2)
        return (u1 * u2).sum(-1) if diag else u1 @ u2.mT

    def features(self, states: Tensor) -> Tensor:
        """`u`: `[..., n, d] -> [..., n, d + 1]`."""
        return normalize(pad(states / self.lengthscale, (0, 1), value=1.0), dim=-1)


class NeuralTangentKernel(UnitLinearKernel):
    """The normalised tangent kernel of a ReLU network with one hidden layer.

    With `c = cos θ` the unit linear kernel, `k = (2·c·(π - θ) + sin θ) / (2π)`. Its spectrum
    decays polynomially.
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        cosine = super().forward(x1, x2, diag)
        # Within rounding of ±1 the arc cosine has no slope, and would turn 1e-16 into 1e-8.
        inside = cosine.abs() < 1 - 8 * torch.finfo(cosine.dtype).eps
        angle = torch.where(inside, cosine.where(inside, 0).acos(), cosine.detach().sign().acos())
        return (2 * cosine * (math.pi - angle) + angle.sin()) / (2 * math.pi)


KERNELS: dict[str, Callable[..., Kernel]] = {
    "linear": UnitLinearKernel,
    "rbf": RBFKernel,
    "laplace": partial(MaternKernel, nu=0.5),
    "matern": partial(MaternKernel, nu=2.5),
    "ntk": NeuralTangentKernel,
}


def make_kernel(name: str, lengthscale: float = 1.0) -> Kernel:
    """A float64 kernel: `linear`, `rbf`, `laplace`, `matern` (smoothness 5/2) or `ntk`."""
    require(name in KERNELS, f"kernel must be one of {', '.join(KERNELS)}, not {name!r}")
    return with_lengthscale(KERNELS[name](), lengthscale)


def with_lengthscale(kernel: Kernel, lengthscale: float | None) -> Kernel:
    """A frozen float64 copy of `kernel`, with `lengthscale` if one is given."""
    kernel = copy.deepcopy(kernel).double().requires_grad_(False)
    if lengthscale is not None:
        require(0 < lengthscale < math.inf, f"lengthscale must be above 0, not {lengthscale}")
        require(kernel.has_lengthscale, f"{type(kernel).__name__} has no lengthscale to set")
        # A tensor, as GPyTorch may round a Python float to float32.
        kernel.lengthscale = kernel.raw_lengthscale.new_tensor(lengthscale)
    return kernel


def resolve_kernel(kernel: str | Kernel, lengthscale: float | None, sample: Tensor) -> Kernel:
    """The kernel that a learner's settings describe, on the device of `sample` `[points, d]`.

    A named kernel without a lengthscale gets the median distance between distinct points.
    """
    if isinstance(kernel, str):
        distances = torch.pdist(sample.double())
        distances = distances[distances > 0]
        median = float(distances.median()) if len(distances) else 1.0
        return make_kernel(kernel, median if lengthscale is None else lengthscale).to(sample.device)
    require(isinstance(kernel, Kernel), f"kernel must be a name or a GPyTorch kernel: {kernel!r}")
    dims = kernel.ard_num_dims
    require(
        dims in (None, 1, sample.shape[-1]) or kernel.active_dims is not None,
        f"the kernel has ard_num_dims={dims}, but the log has {sample.shape[-1]} features",
    )
    return with_lengthscale(kernel, lengthscale).to(sample.device)


def pairwise(kernel: Kernel, left: Tensor, right: Tensor) -> Tensor:
    """`[..., n, d]` and `[..., m, d]` give `[..., n, m]`."""
    return kernel(left, right).to_dense()
