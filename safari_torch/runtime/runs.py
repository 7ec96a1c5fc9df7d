"""What a run folder and a stored policy say about themselves. It imports no torch."""

import json
from pathlib import Path
from typing import Any

from safari_torch.runtime.errors import PolicyError
from safari_torch.runtime.files import RUN_SUBFOLDER, STRUCTURE

CLAIM = "run.json"
PENDING = {"verdict": "pending", "reason": "Its run stopped before it reached a verdict."}


def policy_folder(path: Path) -> Path:
    """The policy that `path` is, or whose run it is."""
    return path if (path / STRUCTURE).exists() else path / RUN_SUBFOLDER


def run_folder(path: Path) -> Path:
    """The run that `path` is, or whose policy it is."""
    path = path.resolve()
    is_policy = path.name == RUN_SUBFOLDER and (path / STRUCTURE).exists()
    return path.parent if is_policy and (path.parent / "config.yaml").exists() else path


def read_json(run: Path, name: str) -> dict[str, Any]:
    """One of a run's JSON files; empty where there is none, as for a policy saved on its own."""
    return _read(run_folder(run) / name)


def stored_verdict(path: Path) -> dict[str, str] | None:
    """The `verdict` and `reason` of the policy or run at `path`; `None` if none was asked for."""
    stored = _read(policy_folder(path) / STRUCTURE)
    found = stored.get("verdict")
    if "verdict" not in stored:  # Format 1 left it to the run.
        metrics = read_json(path, "metrics.json")
        found = PENDING if not metrics and read_json(path, CLAIM) else metrics.get("estimate")
    try:
        return None if found is None else {key: str(found[key]) for key in PENDING}
    except (LookupError, TypeError) as error:
        raise PolicyError(f"the verdict in {path} is damaged: {error!r}") from error


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise PolicyError(f"{file} is damaged: {error}") from error
