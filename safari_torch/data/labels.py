"""The user's own names for what a log holds as numbers."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Labels:
    """Plain JSON values, stored with native logs and with policies.

    Attributes:
        state: Each state column, in order, with its categories or `None`. A category is one
            feature, which is 0 or 1.
        actions: The label of each action index.
        cost: The rewards are negated costs.
        clock: The first step and the period, where episodes count their steps alike.
        options: The `TableOptions` that it was read with, for further tables like it.
    """

    state: dict[str, list[str] | None]
    actions: list[str]
    cost: bool = False
    clock: list[float] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Labels come with other people's logs and policies, which must not make us open a file.
        columns = dict(self.options).get("columns", {})
        if not isinstance(columns, dict) or columns.get("file") is not None:
            raise ValueError("its labels name a file of columns")

    @classmethod
    def numbered(cls, n_features: int, n_actions: int) -> Labels:
        """For a log of bare arrays: columns `state_0`, `state_1`, ... and actions 0, 1, ..."""
        state: dict[str, list[str] | None] = {f"state_{at}": None for at in range(n_features)}
        return cls(state, [str(action) for action in range(n_actions)], clock=[0, 1])

    @property
    def features(self) -> list[str]:
        """One name for each feature."""
        return [
            name if category is None else f"{name}={category}"
            for name, categories in self.state.items()
            for category in ([None] if categories is None else categories)
        ]
