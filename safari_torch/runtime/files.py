"""Writes that leave either the whole result or nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RUN_SUBFOLDER = "policy"  # Where a run folder keeps its policy
RULE_SUBFOLDER = "rule"  # And the short rule that imitates it
STRUCTURE = "policy.json"  # Where a policy's folder describes it
FAILURE = "error.txt"  # Where a job of a sweep says why it failed


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path to fill as a file or a folder; on success it becomes `path`."""
    target = Path(path).absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    try:
        draft = scratch / target.name
        yield draft
        for file in draft.iterdir() if draft.is_dir() else [draft]:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        draft.replace(target)
    finally:
        shutil.rmtree(scratch)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")
