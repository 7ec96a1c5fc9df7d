"""What every learner offers."""

from typing import Protocol, runtime_checkable

from safari_torch.policies.policy import Policy
from safari_torch.runtime.monitor import Monitor


@runtime_checkable
class Learner[Source](Protocol):
    """A frozen dataclass of settings. `Source` is a log or, for the online baselines, a task."""

    @property
    def seed(self) -> int: ...

    def fit(self, source: Source, monitor: Monitor | None = None, /) -> Policy:
        """The same settings and source give the same policy, and leave global state alone."""
        ...
