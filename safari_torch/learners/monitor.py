"""How a learner shows its work without knowing who is watching."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from safari_torch.learners.policy import Policy

Item = TypeVar("Item")


class Monitor:
    """Watches a fit. This one ignores everything, and nothing flows back to the learner."""

    def track(self, items: Sequence[Item], description: str) -> Iterable[Item]:
        """Iterate over a long piece of work."""
        return items

    def record(self, figures: dict[str, float], step: int) -> None:
        """Take one point of each named curve."""

    def preview(self, build: Callable[[], Policy], updates: int, done: float) -> None:
        """Take the policy as it stands, `done` of the way; `build` need not be called."""

    def chose(self, settings: dict[str, float]) -> None:
        """Take the settings that the learner chose from the log."""
