"""A policy as an ONNX model and a torch.export program, which need none of this package."""

import copy
import logging
import os
import warnings

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel
from torch import Tensor, nn
from torch.nn.functional import pad

from safari_torch.embeddings.deep import Features
from safari_torch.embeddings.scaling import Scaling
from safari_torch.policies.exact import ExactPolicy
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import PolicyError, import_extra
from safari_torch.runtime.files import atomic

INPUTS = ("observations", "step", "present", "legal")
# A column this far from 0, in its own standard deviations, loses too many digits in float32.
FARTHEST_IN_SINGLE = 1e3


def input_dtype(policy: Policy) -> torch.dtype:
    """Float32, unless a column of the log needs more digits."""
    # A constant column has the spread 1, and its digits do not matter.
    scaling = next(part for part in policy.modules() if isinstance(part, Scaling))
    distances = (scaling.centre / scaling.spread).abs()[scaling.spread != 1]
    return torch.float64 if (distances > FARTHEST_IN_SINGLE).any() else torch.float32


def export(policy: Policy, onnx: str | os.PathLike[str], program: str | os.PathLike[str]) -> None:
    """Write both files, with the scaling inside and any number of populations and agents.

    They take `observations` `[batch, agents, features]`, `step` (int64, no axes), `present`
    `[batch, agents]` and `legal` `[batch, agents, actions]`, and return `probabilities`.
    """
    if isinstance(policy, ExactPolicy):
        raise PolicyError(
            "an algo=paper policy is not exported, as it holds every logged state; "
            "use load_policy, or fit algo=safari"
        )
    policy.check()
    optimizer = import_extra("onnxscript.optimizer", "export")
    shape, dtype = (3, 19), input_dtype(policy)
    example = (
        torch.zeros(*shape, policy.n_features, dtype=dtype),
        torch.tensor(0),
        torch.ones(shape, dtype=torch.bool),
        torch.ones(*shape, policy.n_actions, dtype=torch.bool),
    )
    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("agents")}
    shapes = (free, None, free, free)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            traced = torch.export.export(
                _Exported(policy).eval(),
                example,
                dynamic_shapes=shapes,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
            model = torch.onnx.export(
                traced,
                input_names=INPUTS,
                output_names=["probabilities"],
                dynamic_shapes=shapes,
                # The optimiser's rewrite of two clips on one tensor gives an invalid graph.
                optimize=False,
                verbose=False,
            )
        except (RuntimeError, torch.onnx.OnnxExporterError) as error:
            cause = str(error).strip().splitlines()[0]
            raise PolicyError(f"PyTorch cannot export this policy's kernel: {cause}") from error
    assert model is not None
    optimizer.fold_constants(model.model)
    optimizer.remove_unused_nodes(model.model)
    # The traces name the files of the machine that exported them.
    for node in traced.graph.nodes:
        node.meta.pop("stack_trace", None)
    for operation in model.model.graph.all_nodes():
        operation.metadata_props.clear()
    with atomic(onnx) as first, atomic(program) as second:
        model.save(first, external_data=False)
        # PyTorch warns about buffers that are views, and then stores them correctly.
        with second.open("wb") as handle, warnings.catch_warnings(action="ignore"):
            torch.export.save(traced, handle)


class _Exported(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu().requires_grad_(False)
        self.policy.fitted_on = torch.tensor(0)
        for part in list(self.policy.modules()):
            if isinstance(getattr(part, "kernel", None), Kernel) and not isinstance(part, Features):
                part.kernel = _PlainKernel(part.kernel)

    def forward(self, observations: Tensor, step: Tensor, present: Tensor, legal: Tensor) -> Tensor:
        # One more, absent agent, as the trace does not hold for a population of one.
        present, legal = pad(present, (0, 1)), pad(legal, (0, 0, 0, 1))
        states = pad(observations.double(), (0, 0, 0, 1)).where(present[..., None], 0)
        step = step * (self.policy.horizon is not None)
        return self.policy.advice(states, step, present, legal).probabilities[:, :-1].float()


class _PlainKernel(nn.Module):
    """A kernel without GPyTorch's lazy tensors and data-dependent branches."""

    lengthscale: Tensor

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.nu = {RBFKernel: torch.inf, MaternKernel: getattr(kernel, "nu", None)}.get(
            type(kernel)
        )
        if self.nu is None or kernel.active_dims is not None:
            self.nu, self.kernel = None, kernel
        else:
            self.register_buffer("lengthscale", kernel.lengthscale.detach().clone())

    def forward(self, left: Tensor, right: Tensor | None = None, diag: bool = False) -> Tensor:
        right = left if right is None else right
        if self.nu is None:
            dims = self.kernel.active_dims
            left, right = (x if dims is None else x[..., dims] for x in (left, right))
            return self.kernel.forward(left, right, diag=diag)
        if diag:
            return torch.ones_like(left[..., 0])
        left, right = left / self.lengthscale, right / self.lengthscale
        squares = left.square().sum(-1)[:, None] - 2 * left @ right.T + right.square().sum(-1)
        if self.nu == torch.inf:
            return (-squares / 2).exp()
        distances = (2 * self.nu * squares.clamp_min(0)).sqrt()
        polynomial = 1 + distances * (self.nu > 1) + distances.square() / 3 * (self.nu > 2)
        return polynomial * (-distances).exp()
