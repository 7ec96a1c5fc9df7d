"""Writing a policy: tensors in safetensors, and structure in JSON."""

import copy
import hashlib
import json
import os
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from safari_torch.data.labels import Labels
from safari_torch.embeddings.kernels import KERNELS, pairwise
from safari_torch.runtime.errors import PolicyError
from safari_torch.runtime.files import STRUCTURE, atomic, write_text
from safari_torch.runtime.parts import Part

if TYPE_CHECKING:
    from safari_torch.policies.policy import Policy

FORMAT, FORMAT_VERSION = "safari-torch policy", 6
TENSORS = "policy.safetensors"


def save_policy(policy: Policy, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write `policy` into the folder `path`, which must be new, empty or (if asked) a policy."""
    folder = Path(path)
    replacing = (folder / STRUCTURE).exists()
    if replacing and not overwrite:
        raise PolicyError(f"{folder} already holds a policy; pass overwrite=True to replace it")
    if not replacing and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise PolicyError(f"{folder} is in use; save the policy into a new or empty folder")
    writer = _Writer(policy.bare.n_features)
    tree = writer.describe(policy, "policy")

    def write(tensors: Path) -> str:
        """Stream the tensors to their file, and return the text of the JSON file."""
        tensors.touch()
        usual_mode = tensors.stat().st_mode
        try:
            safetensors.torch.save_file(writer.tensors, tensors)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write the policy to {folder}: {error}") from error
        tensors.chmod(usual_mode)
        with tensors.open("rb") as handle:
            digest = hashlib.file_digest(handle, "sha256").hexdigest()
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, "sha256": digest}
        return json.dumps(
            header | {"verdict": policy.verdict, "tensors": tensors.name, "tree": tree}
        )

    if not replacing:
        with atomic(folder) as draft:
            draft.mkdir()
            (draft / STRUCTURE).write_text(write(draft / TENSORS))
        return
    # The JSON file names its tensors, so replacing it switches policies in one step.
    name = f"policy-{secrets.token_hex(6)}.safetensors"
    with atomic(folder / name) as draft:
        structure = write(draft)
    write_text(folder / STRUCTURE, structure)
    for stale in (folder / TENSORS, *folder.glob(f"policy-{'[0-9a-f]' * 12}.safetensors")):
        if stale.name != name:
            stale.unlink(missing_ok=True)


def store_verdict(folder: Path, verdict: dict[str, str]) -> None:
    """Change a stored policy's verdict, without writing its tensors again."""
    stored = json.loads((folder / STRUCTURE).read_bytes())
    write_text(folder / STRUCTURE, json.dumps(stored | {"verdict": verdict}))


def packed(part: Part, n_features: int) -> dict[str, Tensor]:
    """Any part as named tensors alone, for a checkpoint."""
    writer = _Writer(n_features)
    tree = json.dumps(writer.describe(part, "part")).encode()
    return writer.tensors | {"tree": torch.frombuffer(bytearray(tree), dtype=torch.uint8)}


class _Writer:
    def __init__(self, n_features: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.places: set[int] = set()
        self.n_features = n_features

    def describe(self, value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            value = value.detach().cpu().contiguous()
            # Safetensors refuses shared memory. Copying everything would double a large policy.
            place = value.untyped_storage().data_ptr()
            whole = value.nbytes == value.untyped_storage().nbytes() and place not in self.places
            self.places.add(place)
            self.tensors[key] = value if whole else value.clone()
            return {"tensor": key}
        if isinstance(value, Part):
            fields = {name: getattr(value, name) for name in value.field_names}
            return {"part": value.tag, "fields": self._describe_all(fields, key)}
        if isinstance(value, nn.ModuleList):
            return {"list": [self.describe(item, f"{key}.{at}") for at, item in enumerate(value)]}
        if isinstance(value, Kernel):
            return self._describe_kernel(value, key)
        return {"labels": asdict(value)} if isinstance(value, Labels) else {"value": value}

    def _describe_all(self, values: dict[str, Any], key: str) -> dict[str, Any]:
        return {name: self.describe(value, f"{key}.{name}") for name, value in values.items()}

    def _describe_kernel(self, kernel: Kernel, key: str) -> Any:
        kernel = copy.deepcopy(kernel).cpu()
        generator = torch.Generator().manual_seed(0)
        probes = torch.randn(4, self.n_features, generator=generator, dtype=torch.float64)
        if kernel.has_lengthscale:
            probes = probes * kernel.lengthscale.mean() / self.n_features**0.5
        values = pairwise(kernel, probes, probes)
        dims, state = kernel.ard_num_dims, kernel.state_dict()

        def matches(name: str) -> bool:
            blank = KERNELS[name](ard_num_dims=dims)
            return type(blank) is type(kernel) and restores(blank, state, probes, values)

        return {
            "kernel": next(filter(matches, KERNELS), None),
            "class": type(kernel).__name__,
            "ard_num_dims": dims,
            "state": self._describe_all(state, key),
            "check": self._describe_all({"probes": probes, "values": values}, f"{key}.check"),
        }


def restores(kernel: Kernel, state: dict[str, Tensor], probes: Tensor, values: Tensor) -> bool:
    """Load `state` into `kernel`, and say whether it then gives the stored values."""
    try:
        kernel.double().cpu().load_state_dict(state)
    except RuntimeError:
        return False
    return torch.allclose(pairwise(kernel, probes, probes), values, rtol=1e-6, atol=1e-7)
