"""Saying which file or frame a fault is in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safari_torch.runtime.errors import LogError


@contextmanager
def named_errors(source: Any, name: str = "the table") -> Iterator[Any]:
    """Yield a path or a frame, and put its name before any fault that is found in it."""
    if isinstance(source, str | os.PathLike):
        source, name = Path(source), str(source)
        if not source.exists():
            raise LogError(f"there is no file at {source}")
    elif not hasattr(source, "__arrow_c_stream__"):
        raise LogError(f"a log is a path or a data frame, not {type(source).__name__}")
    try:
        yield source
    except LogError as error:
        raise LogError(f"{name}: {error}") from error
