"""Reading a stored policy. Loading runs no stored code."""

import copy
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safari_torch.data.labels import Labels
from safari_torch.embeddings.kernels import KERNELS
from safari_torch.policies import (  # noqa: F401, for their tags
    exact_amounts,
    network,
    network_amounts,
    reactive,
    rules,
    team_amounts,
)
from safari_torch.policies.format_1.migration import migrate
from safari_torch.policies.policy import Policy
from safari_torch.policies.saving import FORMAT_VERSION, restores
from safari_torch.runtime.devices import resolve_device
from safari_torch.runtime.errors import PolicyError
from safari_torch.runtime.files import STRUCTURE
from safari_torch.runtime.parts import Part
from safari_torch.runtime.runs import policy_folder, stored_verdict


def load_policy(
    path: str | os.PathLike[str],
    *,
    kernel: Kernel | type[Kernel] | None = None,
    device: str | torch.device = "cpu",
) -> Policy:
    """Read a policy from its folder, or from a run folder.

    Args:
        kernel: For a policy fitted with a user's own kernel: its class, or an instance built the
            same way. The stored parameters are loaded into a copy.
    """
    folder = policy_folder(Path(path))
    if not (folder / STRUCTURE).exists():
        raise PolicyError(f"there is no policy at {path}: it holds no {STRUCTURE}")
    try:
        stored = json.loads((folder / STRUCTURE).read_text(encoding="utf-8"))
        if stored["format_version"] > FORMAT_VERSION:
            raise PolicyError(
                f"{folder} has format version {stored['format_version']}, and this safari-torch "
                f"reads up to {FORMAT_VERSION}: upgrade it"
            )
        payload = (folder / Path(stored["tensors"]).name).read_bytes()
        if hashlib.sha256(payload).hexdigest() != stored["sha256"]:
            raise PolicyError(f"{folder / stored['tensors']} is truncated or damaged")
        tree = migrate(stored["tree"]) if stored["format_version"] == 1 else stored["tree"]
        policy = _Reader(safetensors.torch.load(payload), kernel).build(tree)
        if not isinstance(policy, Policy):
            raise TypeError("it does not describe a policy")
    except PolicyError:
        raise
    except (ValueError, LookupError, TypeError, OSError, safetensors.SafetensorError) as error:
        raise PolicyError(f"the policy in {folder} is damaged: {error!r}") from error
    policy.check()
    policy.verdict = stored_verdict(folder)
    return policy.requires_grad_(False).to(resolve_device(device))


def unpacked(tensors: dict[str, Tensor], kernel: Kernel | None) -> Any:
    """Undo `packed`."""
    return _Reader(tensors, kernel).build(json.loads(bytes(tensors["tree"].tolist())))


class _Reader:
    def __init__(self, tensors: dict[str, Tensor], kernel: Kernel | type[Kernel] | None) -> None:
        self.tensors, self.kernel = tensors, kernel

    def build(self, node: Any) -> Any:
        if "tensor" in node:
            return self.tensors[node["tensor"]]
        if "part" in node:
            return Part.by_tag[node["part"]](**self._build_all(node["fields"]))
        if "labels" in node:
            return Labels(**node["labels"])
        if "list" in node:
            return [self.build(item) for item in node["list"]]
        return self._build_kernel(node) if "kernel" in node else node["value"]

    def _build_all(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.build(node) for name, node in nodes.items()}

    def _build_kernel(self, node: Any) -> Kernel:
        if node["kernel"] is not None:
            kernel = KERNELS[node["kernel"]](ard_num_dims=node["ard_num_dims"])
        elif self.kernel is None:
            raise PolicyError(
                f"this policy was fitted with your own {node['class']}; "
                "pass it again, as load_policy(path, kernel=...)"
            )
        else:
            kernel = self.kernel() if isinstance(self.kernel, type) else copy.deepcopy(self.kernel)
        state = self._build_all(node["state"])
        if not restores(kernel, state, **self._build_all(node["check"])):
            raise PolicyError(f"the kernel differs from the {node['class']} that was fitted")
        return kernel.to(state["raw_lengthscale"].dtype) if node["kernel"] else kernel
