"""A run's TensorBoard events, and its progress bars."""

import io
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams
from tqdm import tqdm

from safari_torch.data.trajectories import Trajectories
from safari_torch.envs import Simulator
from safari_torch.evaluation.simulate import Evaluator
from safari_torch.policies.policy import Policy
from safari_torch.reporting.keys import flatten
from safari_torch.reporting.pictures import draw_policy
from safari_torch.runtime.files import atomic
from safari_torch.runtime.monitor import Monitor

FILM_MILLISECONDS = 5000
BY_STEP = "by_step/"


def progress[Item](items: Sequence[Item], description: str) -> Iterable[Item]:
    """A progress bar, once the work has taken a moment."""
    # A cluster's log file gets an update now and then, not several a second.
    interval = 0.2 if sys.stderr.isatty() else 5.0
    return tqdm(items, description, leave=False, delay=1, mininterval=interval)


class Progress(Monitor):
    def track[Item](self, items: Sequence[Item], description: str) -> Iterable[Item]:
        return progress(items, description)


class Board(Progress):
    """Writes what a learner reports, and plays `previews` of its policies while it trains."""

    def __init__(self, folder: Path, previewer: Evaluator | None, previews: int) -> None:
        self.folder, self.writer = folder, SummaryWriter(str(folder))
        self.previewer, self.previews, self.previewed = previewer, previews, 0
        self.preview_seconds = 0.0
        self.chosen: dict[str, float] = {}
        self.notes: list[str] = []
        self.curve: list[dict[str, Any]] = []
        self.points: dict[str, dict[int, float]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.writer.close()

    def record(self, figures: dict[str, float], step: int) -> None:
        for tag, value in figures.items():
            points = self.points.setdefault(tag, {})
            # Curves by step arrive last step first, which TensorBoard would read as a restart.
            if step not in points and not tag.startswith(BY_STEP):
                self.writer.add_scalar(tag, value, step)
            points.setdefault(step, value)

    def drawn(self) -> dict[str, Any]:
        """What `restore` needs, as JSON values."""
        return {"points": self.points, "curve": self.curve, "previewed": self.previewed}

    def restore(self, drawn: dict[str, Any]) -> None:
        """Draw a stopped run's points again, each once."""
        self.curve, self.previewed = drawn["curve"], drawn["previewed"]
        for tag, points in drawn["points"].items():
            for step, value in points.items():
                self.record({tag: value}, int(step))

    def preview(self, build: Callable[[], Policy], updates: int, done: float) -> None:
        if self.previewer is None or int(done * self.previews) <= self.previewed:
            return
        began, self.previewed = time.perf_counter(), int(done * self.previews)
        metrics = self.previewer(build()).metrics()
        self._scalars("training", metrics, updates)
        self.curve.append(
            {"updates": updates, "return": metrics["return"], "score": metrics["score"]}
        )
        self.preview_seconds += time.perf_counter() - began

    def chose(self, settings: dict[str, float]) -> None:
        self.chosen.update(settings)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def evaluation(self, metrics: dict[str, Any], episodes: int) -> None:
        """One point of the `eval/` curves, whose axis is the number of episodes used."""
        self._scalars("eval", metrics, episodes)

    def finish(self, config: dict[str, Any], metrics: dict[str, Any], episodes: int) -> None:
        """Write the curves by step, the final figures and the hyperparameters."""
        for tag, points in self.points.items():
            for step, value in sorted(points.items()) if tag.startswith(BY_STEP) else ():
                self.writer.add_scalar(tag, value, step)
        found = {f"estimate/{key}": value for key, value in (metrics["estimate"] or {}).items()}
        found["estimate"] = found.pop("estimate/value", None)
        self._scalars("theory", metrics.get("theory", {}), episodes)
        figures = self._scalars("eval", metrics | found, episodes)
        settings = flatten(config | {"chosen": self.chosen, "figure": {}}).items()
        shown = {key: v if isinstance(v, int | float) else str(v) for key, v in settings}
        # Not `add_hparams`, which would write each figure a second time. The first summary lists
        # the columns, and TensorBoard would take one run's list for all.
        for summary in hparams(shown, figures)[1:]:
            self._add(summary)

    def picture(
        self, policy: Policy, simulator: Simulator | None, log: Trajectories | None, seed: int
    ) -> None:
        """Show the policy at work, in TensorBoard and as `policy.gif` or `policy.png`."""
        first, *rest = draw_policy(policy, simulator, log, seed)
        encoded, kind = io.BytesIO(), "gif" if rest else "png"
        pace = FILM_MILLISECONDS // (1 + len(rest))
        film = {"save_all": True, "append_images": rest, "duration": pace, "loop": 0}
        first.save(encoded, kind, **(film if rest else {}))
        with atomic(self.folder / f"policy.{kind}") as draft:
            draft.write_bytes(encoded.getvalue())
        image = Summary.Image(
            height=first.height, width=first.width, encoded_image_string=encoded.getvalue()
        )
        self._add(Summary(value=[Summary.Value(tag="policy", image=image)]))

    def _add(self, summary: Summary) -> None:
        assert self.writer.file_writer is not None
        self.writer.file_writer.add_summary(summary)

    def _scalars(self, group: str, metrics: dict[str, Any], step: int) -> dict[str, float]:
        figures = {f"{group}/{key}": v for key, v in metrics.items() if isinstance(v, float)}
        self.record(figures, step)
        return figures
