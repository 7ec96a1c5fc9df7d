"""A policy as an ONNX model and a torch.export program, which need none of this package."""

import copy
import logging
import os
import warnings
from pathlib import Path

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn
from torch.nn.functional import pad

from safari_torch.deployment.kernels import PlainKernel
from safari_torch.embeddings.amounts import AmountScale
from safari_torch.embeddings.deep import Features
from safari_torch.embeddings.scaling import Scaling
from safari_torch.policies.amounts import AmountPolicy
from safari_torch.policies.exact import ExactPlan
from safari_torch.policies.policy import Policy
from safari_torch.policies.serving import Wishes
from safari_torch.runtime.errors import PolicyError, import_extra
from safari_torch.runtime.files import atomic
from safari_torch.runtime.parts import Part
from safari_torch.runtime.seeding import stream

INPUTS = ("observations", "step", "present", "legal")
# A column this far from 0, in its own standard deviations, loses too many digits in float32.
FARTHEST_IN_SINGLE = 1e3
# The mean share of an agent's chances, or of an amount's range, that may differ, as rounding can
# tip a near tie.
TOLERANCE = 0.02


def input_dtype(policy: Policy) -> torch.dtype:
    """Float32, unless a column of the log needs more digits."""
    # A constant column has the spread 1, and its digits do not matter.
    scaling = _scaling(policy)
    distances = (scaling.centre / scaling.spread).abs()[scaling.spread != 1]
    return torch.float64 if (distances > FARTHEST_IN_SINGLE).any() else torch.float32


def export(policy: Policy, onnx: str | os.PathLike[str], program: str | os.PathLike[str]) -> None:
    """Write both files, with the scaling inside and any number of populations and agents.

    They take `observations` `[batch, agents, features]`, `step` (int64, no axes), `present`
    `[batch, agents]` and `legal` `[batch, agents, actions]`, and return `probabilities`.
    With a budget, those are 0 or 1, and ties fall at random inside.
    For amounts they take no `legal`, and return `actions`.
    Each is loaded again and compared with the policy first.
    """
    if isinstance(policy, ExactPlan):
        raise PolicyError(
            "an algo=paper policy is not exported, as it holds every logged state; "
            "use load_policy, or fit algo=safari"
        )
    policy.check()
    optimizer = import_extra("onnxscript.optimizer", "export")
    import_extra("onnxruntime", "export")
    shape, dtype = (3, 19), input_dtype(policy)
    has_amounts = isinstance(policy, AmountPolicy)
    names = INPUTS[:-1] if has_amounts else INPUTS
    example = (
        torch.zeros(*shape, policy.n_features, dtype=dtype),
        torch.tensor(0),
        torch.ones(shape, dtype=torch.bool),
        torch.ones(*shape, policy.n_actions, dtype=torch.bool),
    )[: len(names)]
    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("agents")}
    shapes = (free, None, free, free)[: len(names)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            traced = torch.export.export(
                (_Amounts if has_amounts else _Chances)(policy).eval(),
                example,
                dynamic_shapes=shapes,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
            model = torch.onnx.export(
                traced,
                input_names=names,
                output_names=["actions" if has_amounts else "probabilities"],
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
        _verify(policy, first, second)


def _verify(policy: Policy, onnx: Path, program: Path) -> None:
    """On made-up populations of other sizes than the trace's, with both masks."""
    runtime, scaling = import_extra("onnxruntime", "export"), _scaling(policy)
    generator, shape = stream(0, "export"), (7, 29)
    noise = torch.randn(*shape, policy.n_features, generator=generator, device="cpu")
    states = (scaling.centre.cpu() + scaling.spread.cpu() * noise).to(input_dtype(policy))
    luck = torch.rand(*shape, policy.n_actions + 1, generator=generator, device="cpu")
    present, legal = luck[..., 0] < 0.9, luck[..., 1:]
    legal, step = (legal < 0.8) | (legal == legal.amin(-1, True)), (policy.horizon or 0) // 2
    inputs, span = [states, torch.tensor(step, device="cpu"), present], torch.tensor(2.0)
    if isinstance(policy, AmountPolicy):
        wanted = policy.act(states, step, present=present)
        span = 2 * next(x for x in policy.modules() if isinstance(x, AmountScale)).radius.cpu()
    else:
        if policy.budget is not None:  # So that it can be met, and binds
            legal = legal | (policy.budget.uses(luck).sum(0) == 0)
        wanted = policy.probabilities(states, step, present=present, legal=legal)
        inputs.append(legal)
    named = {name: values.numpy() for name, values in zip(INPUTS, inputs, strict=False)}
    try:
        session = runtime.InferenceSession(onnx.read_bytes(), providers=["CPUExecutionProvider"])
        answers = {"ONNX model": torch.from_numpy(session.run(None, named)[0])}
        with program.open("rb") as handle, warnings.catch_warnings(action="ignore"):
            answers["program"] = torch.export.load(handle).module()(*inputs)
    except Exception as error:  # onnxruntime's errors have no other class in common.
        cause = str(error).strip().splitlines()[0]
        raise PolicyError(f"the export does not run, so it was not written: {cause}") from error
    for name, found in answers.items():
        errors = found - wanted if policy.budget is None else 2 * found * (wanted == 0)
        if not (errors / span)[present].abs().sum(-1).mean() <= TOLERANCE:
            raise PolicyError(f"the {name} acts otherwise than the policy, so it was not written")


def _scaling(policy: Policy) -> Scaling:
    return next(part for part in policy.modules() if isinstance(part, Scaling))


class _Exported(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu().requires_grad_(False)
        self.policy.fitted_on = torch.tensor(0)
        for part in [x for x in self.policy.modules() if isinstance(x, Part)]:
            if isinstance(getattr(part, "kernel", None), Kernel) and not isinstance(part, Features):
                part.kernel = PlainKernel(part.kernel)

    def padded(self, observations: Tensor, step: Tensor, present: Tensor) -> tuple[Tensor, ...]:
        """With one more, absent agent, as the trace does not hold for a population of one."""
        present = pad(present, (0, 1))
        states = pad(observations.double(), (0, 0, 0, 1)).where(present[..., None], 0)
        return states, step * (self.policy.horizon is not None), present


class _Chances(_Exported):
    def forward(self, observations: Tensor, step: Tensor, present: Tensor, legal: Tensor) -> Tensor:
        states, step, present = self.padded(observations, step, present)
        chances, *_, preference = self.policy.advice(
            states, step, present, pad(legal, (0, 0, 0, 1))
        )
        if self.policy.budget is None:
            return chances[:, :-1].float()
        # Agents that drew from chances alone could pass the budget, so the export draws for them.
        wishes = Wishes(
            self.policy.budget, preference, present, chances if self.policy.splits else None
        )
        actions = wishes.served(torch.rand_like(preference, dtype=torch.float32))
        return (actions[:, :-1, None] == torch.arange(self.policy.n_actions)).float()


class _Amounts(_Exported):
    def forward(self, observations: Tensor, step: Tensor, present: Tensor) -> Tensor:
        assert isinstance(self.policy, AmountPolicy)
        return self.policy.amounts(*self.padded(observations, step, present)).actions[:, :-1]
