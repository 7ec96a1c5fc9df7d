"""How a learner shows its work without knowing who is watching."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from safari_torch.runtime.pool import ALONE

State = dict[str, Tensor]


class Stage:
    """A long loop that can be taken up again. `saved` is where a stopped run left it."""

    saved: State | None = None

    def offer(self, state: Callable[[], State], last: bool = False) -> None:
        """Take all that the loop needs to go on from here; `state` need not be called."""


class Monitor:
    """Watches a fit, and says which processes share it. This one ignores everything."""

    pool = ALONE

    def stage(self, name: str) -> AbstractContextManager[Stage]:
        return nullcontext(Stage())

    def remember(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """`compute()`, or what it gave in a stopped run, perhaps on another device."""
        return compute()

    def settle(self, name: str, decided: Callable[[], State]) -> State | None:
        """What a stopped run or the first process decided instead, if anything, on the CPU.

        A stage's checkpoint only fits the decisions that came before it, and repeating those may
        give others: on another device, or on a GPU, whose sums vary in their last digits.
        """
        return None

    def track[Item](self, items: Sequence[Item], description: str) -> Iterable[Item]:
        """Iterate over a long piece of work."""
        return items

    def record(self, figures: dict[str, float], step: int) -> None:
        """Take one point of each named curve."""

    def preview(self, build: Callable[[], Any], updates: int, done: float) -> None:
        """Take the policy as it stands, `done` of the way; `build` need not be called."""

    def chose(self, settings: dict[str, float]) -> None:
        """Take the settings that the learner chose from the log."""

    def note(self, text: str) -> None:
        """Take something that the user should know about the log."""


class Logging(Monitor):
    """What a fit gets where none is given: its notes go to the `safari_torch` logger."""

    def note(self, text: str) -> None:
        logging.getLogger("safari_torch").warning(text)
