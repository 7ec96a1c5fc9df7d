"""A policy as an ONNX model and a torch.export program, which need none of this package."""

import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safari_torch.deployment.graph import REMEMBERED, Graph, made_up, output_names
from safari_torch.embeddings.amounts import AmountScale
from safari_torch.policies.amounts import AmountPolicy
from safari_torch.policies.exact import ExactPlan
from safari_torch.policies.policy import Policy
from safari_torch.policies.queries import read_query
from safari_torch.runtime.errors import PolicyError, import_extra
from safari_torch.runtime.files import atomic

# The mean share of an agent's chances, or of an amount's range, that may differ, as rounding can
# tip a near tie.
TOLERANCE = 0.02


def export(policy: Policy, onnx: str | os.PathLike[str], program: str | os.PathLike[str]) -> None:
    """Write both files, with the scaling inside and any number of populations and agents.

    They take `observations` `[batch, agents, features]`, `step` (int64, no axes), `present`
    `[batch, agents]` and `legal` `[batch, agents, actions]`, and return `probabilities`.
    With a budget, those are 0 or 1, and ties fall at random inside.
    For amounts they take no `legal`, and return `actions`. Any `links` and `types` follow, and
    then `memory`, `last_actions` and `last_rewards`, with which they return `next_memory` too.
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
    example = made_up(policy, 3, 19)
    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("agents")}
    special: dict[str, Any] = {"step": None, "links": free | {2: torch.export.Dim("linked")}}
    shapes = (tuple(special.get(name, free) for name in example),)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            traced = torch.export.export(
                Graph(policy, [*example]).eval(),
                tuple(example.values()),
                dynamic_shapes=shapes,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
            model = torch.onnx.export(
                traced,
                input_names=[*example],
                output_names=output_names(policy),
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
    runtime, inputs = import_extra("onnxruntime", "export"), made_up(policy, 7, 29)
    seen: Any = {name: x for name, x in inputs.items() if name not in REMEMBERED}
    states, step, span = seen.pop("observations"), int(seen.pop("step")), torch.tensor(2.0)
    kept = []
    if policy.senses and (bank := policy.senses.memory):
        seen["memory"] = bank.after_action(*(inputs[name].to(policy.device) for name in REMEMBERED))
        wider, present, _ = read_query(policy, states, seen)
        kept = [bank.after_state(seen["memory"], wider, present).cpu()]
    wanted = policy(states, step, **seen)
    if isinstance(policy, AmountPolicy):
        scales = (2 * x.radius.cpu() for x in policy.modules() if isinstance(x, AmountScale))
        span = next(scales, wanted.nan_to_num().abs().amax((0, 1)).clamp_min(1e-30))
    named = {name: values.numpy() for name, values in inputs.items()}
    try:
        session = runtime.InferenceSession(onnx.read_bytes(), providers=["CPUExecutionProvider"])
        answers = {"ONNX model": [*map(torch.from_numpy, session.run(None, named))]}
        with program.open("rb") as handle, warnings.catch_warnings(action="ignore"):
            found = torch.export.load(handle).module()(*inputs.values())
        answers["program"] = [found] if isinstance(found, Tensor) else [*found]
    except Exception as error:  # onnxruntime's errors have no other class in common.
        cause = str(error).strip().splitlines()[0]
        raise PolicyError(f"the export does not run, so it was not written: {cause}") from error
    for name, (found, *memories) in answers.items():
        errors = found - wanted if policy.budget is None else 2 * found * (wanted == 0)
        miss = (errors / span)[seen["present"]].abs().sum(-1).mean()
        drifts = ((x - y).abs().max() for x, y in zip(memories, kept, strict=True))
        if not all(x <= TOLERANCE for x in (miss, *drifts)):
            raise PolicyError(f"the {name} acts otherwise than the policy, so it was not written")
