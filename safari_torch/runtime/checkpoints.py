"""Surviving being killed.

A resumed fit starts from the top again, takes over what it had decided, and skips the long stages
that it finds here. Each is one safetensors file, with a checksum and a format version.
"""

import hashlib
import json
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from safari_torch.runtime.errors import require
from safari_torch.runtime.files import atomic
from safari_torch.runtime.monitor import Stage, State

FORMAT_VERSION = 1
# Slurm warns with one of the user signals; submitit uses the second.
WARNINGS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


def write_checkpoint(file: Path, state: State, notes: Any) -> None:
    tensors = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, value in state.items()
    }
    text = json.dumps(notes)
    header = {
        "format_version": str(FORMAT_VERSION),
        "notes": text,
        "sha256": _digest(tensors, text),
    }
    with atomic(file) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, header))


def read_checkpoint(file: Path) -> tuple[State, Any] | None:
    """`None` if there is none, or if it is damaged, as the stage can then be redone."""
    if not file.exists():
        return None
    try:
        with safetensors.safe_open(file, "pt") as stored:
            header, names = stored.metadata(), stored.keys()
            tensors = {name: stored.get_tensor(name).clone() for name in names}
        version, whole = (
            int(header["format_version"]),
            _digest(tensors, header["notes"]) == header["sha256"],
        )
    except safetensors.SafetensorError, LookupError, TypeError, ValueError:
        version, whole = FORMAT_VERSION, False
    require(version <= FORMAT_VERSION, f"{file} was written by a newer safari-torch; upgrade it")
    if not whole:
        print(f"{file} is damaged, so that stage starts again", file=sys.stderr)
    return (tensors, json.loads(header["notes"])) if whole else None


def _digest(tensors: State, text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, value in sorted(tensors.items()):
        digest.update(f"{name} {value.dtype} {value.shape}".encode())
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()


class SavedStage(Stage):
    """Saves every `period` seconds, at its end, and before a warning signal takes effect."""

    def __init__(self, saved: State | None, save: Callable[[State], None], period: float) -> None:
        self.saved, self.save, self.period = saved, save, period
        self.due = time.monotonic() + period
        self.caught: list[int] = []
        self.handlers: dict[int, Any] = {}

    def offer(self, state: Callable[[], State], last: bool = False) -> None:
        warned = bool(self.caught)
        if last or warned or time.monotonic() >= self.due:
            self.save(state())
            self.due = time.monotonic() + self.period
        if warned:
            self._pass_on()
            self._catch()

    @contextmanager
    def guarded(self) -> Iterator[SavedStage]:
        self._catch()
        try:
            yield self
        finally:
            self._pass_on()

    def _catch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in WARNINGS:
                self.handlers[number] = signal.signal(
                    number, lambda got, _: self.caught.append(got)
                )

    def _pass_on(self) -> None:
        """Whoever handled the signal before, such as submitit's requeue, now gets it."""
        while self.handlers:
            number, handler = self.handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        while self.caught:
            signal.raise_signal(self.caught.pop(0))
