"""Who may write into a run folder. It imports no torch."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from safari_torch.cli.schema import with_defaults
from safari_torch.runtime.errors import SettingError, require
from safari_torch.runtime.files import RULE_SUBFOLDER, RUN_SUBFOLDER, STRUCTURE, write_text
from safari_torch.runtime.runs import CLAIM, read_json

# Each learner keeps to its own checkpoints. The first's lie directly in the folder above.
LEARNER = 2
CHECKPOINTS = f"checkpoints/learner-{LEARNER}"
OUTPUTS = (
    RUN_SUBFOLDER,
    "metrics.json",
    "checkpoints",
    "comparison.json",
    "noise.json",
    RULE_SUBFOLDER,
    "config.yaml",
    "policy.gif",
    "policy.png",
)
LOCK = ".lock"
EVENTS = "events.out.tfevents.*"


def earlier_config(folder: Path) -> dict[str, Any] | None:
    """The stored config, if `folder` holds an unfinished run of an earlier learner."""
    claim, file = read_json(folder, CLAIM), folder / "config.yaml"
    is_earlier = "identity" in claim and claim.get("learner", 1) < LEARNER
    if not is_earlier or not file.exists() or (folder / "metrics.json").exists():
        return None
    try:
        return with_defaults(dict(yaml.safe_load(file.read_bytes())))
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise SettingError(f"{file} is damaged: {error}") from error


def check_outside_runs(folder: Path) -> None:
    """Refuse a stored policy's folder, and any that another run keeps its outputs in."""
    advice, folder = "choose another hydra.run.dir", folder.resolve()
    for inner in (folder, *folder.parents):
        is_output = inner.name in OUTPUTS and (inner.parent / CLAIM).exists()
        require(not is_output, f"{folder} is inside the run {inner.parent}; {advice}")
    require(not (folder / STRUCTURE).exists(), f"{folder} holds a policy; {advice}")


def finished(folder: Path, identity: str) -> dict[str, Any] | None:
    """The metrics of this very job, if it has finished. Refuses a folder that is another's."""
    claim = read_json(folder, CLAIM)
    if claim.get("identity") != identity and earlier_config(folder) is None:
        # A job that stopped before it had a checkpoint leaves nothing to keep.
        for name in OUTPUTS[:3] if "identity" in claim else (*OUTPUTS, CLAIM):
            require(
                not (folder / name).exists(),
                f"{folder} already holds {name}, from another config, log or source; "
                "choose another hydra.run.dir",
            )
    return read_json(folder, "metrics.json") or None


@contextmanager
def claimed(folder: Path, identity: str) -> Iterator[None]:
    """Hold `folder` for one process. A stopped run's curves are drawn afresh."""
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise SettingError(f"another process is running in {folder}") from error
    with lock:
        require(finished(folder, identity) is None, f"another process has just finished {folder}")
        if (folder / CLAIM).exists():
            for stale in folder.glob(EVENTS):
                stale.unlink()
        if earlier_config(folder) is not None:
            print(
                f"{folder} holds an unfinished run of an earlier learner. Its checkpoints are "
                "kept, and the fit starts again from its config",
                flush=True,
            )
            if (folder / RUN_SUBFOLDER).exists():
                (folder / RUN_SUBFOLDER).rename(folder / f"earlier-{RUN_SUBFOLDER}")
        write_text(folder / CLAIM, json.dumps({"identity": identity, "learner": LEARNER}))
        yield
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
        with suppress(OSError):  # Unless an earlier learner's are left in it
            (folder / CHECKPOINTS).parent.rmdir()
