"""Reading a run folder. Only opening its policy imports torch."""

import json
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safari_torch.runtime.errors import PolicyError, import_named
from safari_torch.runtime.files import RUN_SUBFOLDER

if TYPE_CHECKING:
    from safari_torch.policies.policy import Policy


def open_policy(arguments: Namespace, device: str = "cpu") -> Policy:
    from safari_torch.policies.loading import load_policy

    kernel = arguments.kernel and import_named("--kernel", arguments.kernel)
    return load_policy(arguments.run, kernel=kernel, device=device)


def run_folder(path: Path) -> Path:
    """The run that `path` is, or whose policy it is."""
    path = path.resolve()
    inside = path.name == RUN_SUBFOLDER and (path.parent / "config.yaml").exists()
    return path.parent if inside else path


def read_json(run: Path, name: str) -> dict[str, Any]:
    """One of a run's JSON files; empty where there is none, as for a policy saved on its own."""
    file = run_folder(run) / name
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise PolicyError(f"{file} is damaged: {error}") from error


def check_not_worse(arguments: Namespace) -> None:
    judged = read_json(arguments.run, "metrics.json").get("estimate") or {}
    if judged.get("verdict") == "worse" and not arguments.allow_worse:
        raise PolicyError(
            f"this policy was judged worse than its log. {judged.get('reason')} "
            "Pass --allow-worse to use it anyway"
        )
