"""A run's board that also keeps checkpoints, with the curves drawn so far."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from safari_torch.cli.folder import CHECKPOINTS
from safari_torch.evaluation.simulate import Evaluator
from safari_torch.reporting.board import Board
from safari_torch.runtime.checkpoints import SavedStage, read_checkpoint, write_checkpoint
from safari_torch.runtime.monitor import Monitor, Stage, State
from safari_torch.runtime.pool import Pool

WORTH_KEEPING_SECONDS = 1.0


class ResumableBoard(Board):
    def __init__(
        self, folder: Path, previewer: Evaluator | None, previews: int, period: float, pool: Pool
    ) -> None:
        super().__init__(folder, previewer, previews)
        self.period, self.pool, self.earlier_seconds = period, pool, 0.0
        self.names: Counter[str] = Counter()
        self.unwritten: dict[Path, State] = {}
        self.is_afresh = False  # Whether a decision was lost, and so all that built on it

    @contextmanager
    def stage(self, name: str) -> Iterator[Stage]:
        file, began = self._file(name), time.perf_counter() - self.preview_seconds
        found = None if self.is_afresh else read_checkpoint(file)
        saved, notes = found or (None, {"seconds": 0.0})
        self.earlier_seconds += notes["seconds"]
        if saved is not None:
            print(f"resuming from {file}", flush=True)
            self.restore(notes["board"])

        def save(state: State) -> None:
            seconds = notes["seconds"] + time.perf_counter() - self.preview_seconds - began
            if self.unwritten:
                file.unlink(missing_ok=True)
            while self.unwritten:
                write_checkpoint(*self.unwritten.popitem(), {})
            write_checkpoint(file, state, {"seconds": seconds, "board": self.drawn()})

        with SavedStage(self.pool.first(saved), save, self.period).guarded() as stage:
            yield stage

    def settle(self, name: str, decided: Callable[[], State]) -> State | None:
        file = self._file(name)
        found = None if self.is_afresh else read_checkpoint(file)
        state = found[0] if found else {key: value.cpu() for key, value in decided().items()}
        if not found:
            # Until there is a stage to resume, the folder stays free for another job.
            self.unwritten[file], self.is_afresh = state, True
        self.pool.first(state)
        return found and state

    def remember(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        file, began = self._file(name), time.perf_counter()
        if found := read_checkpoint(file):
            self.earlier_seconds += found[1]["seconds"]
            return found[0]["value"]
        value, seconds = compute(), time.perf_counter() - began
        if seconds >= min(self.period, WORTH_KEEPING_SECONDS):
            write_checkpoint(file, {"value": value}, {"seconds": seconds})
        return value

    def _file(self, name: str) -> Path:
        self.names[name] += 1
        return self.folder / CHECKPOINTS / f"{name}-{self.names[name]}.safetensors"


class Assistant(Monitor):
    """What the other processes of a fit get: they write nothing, and resume from the first's."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    def settle(self, name: str, decided: Callable[[], State]) -> State | None:
        return self.pool.first(None)

    @contextmanager
    def stage(self, name: str) -> Iterator[Stage]:
        stage = Stage()
        stage.saved = self.pool.first(None)
        yield stage
