"""Who may write into a run folder. It imports no torch."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from safari_torch.cli.runs import read_json
from safari_torch.errors import SettingError, require
from safari_torch.files import RUN_SUBFOLDER, write_text

CHECKPOINTS = "checkpoints"
OUTPUTS = (
    RUN_SUBFOLDER,
    "metrics.json",
    CHECKPOINTS,
    "comparison.json",
    "config.yaml",
    "policy.gif",
    "policy.png",
)
CLAIM, LOCK, FAILURE = "run.json", ".lock", "error.txt"
EVENTS = "events.out.tfevents.*"


def finished(folder: Path, identity: str) -> dict[str, Any] | None:
    """The metrics of this very job, if it has finished. Refuses a folder that is another's."""
    claim = read_json(folder, CLAIM)
    if claim.get("identity") != identity:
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
        write_text(folder / CLAIM, json.dumps({"identity": identity}))
        yield
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
