"""The user's own names for what a log holds as numbers."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Labels:
    """Plain JSON values, stored with native logs and with policies.

    Attributes:
        state: Each state column, in order, with its categories or `None`. A category is one
            feature, which is 0 or 1.
        actions: The label of each action index, or the name of each amount.
        cost: The rewards are negated costs.
        clock: The first step and the period, where episodes count their steps alike.
        options: The `TableOptions` that it was read with, for further tables like it.
        bounds: `[low, high]` for each amount, or `None` where actions are labels.
        types: Each type of agent, in order, with the state columns and amounts that it lacks.
    """

    state: dict[str, list[str] | None]
    actions: list[str]
    cost: bool = False
    clock: list[float] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    bounds: list[list[float]] | None = None
    types: dict[str, list[str]] | None = None

    def __post_init__(self) -> None:
        # Labels come with other people's logs and policies, which must not make us open a file.
        columns = dict(self.options).get("columns", {})
        if not isinstance(columns, dict) or columns.get("file") is not None:
            raise ValueError("its labels name a file of columns")

    @classmethod
    def numbered(cls, n_features: int, n_actions: int, bounds: Any = None) -> Labels:
        """For a log of bare arrays: columns `state_0`, `state_1`, ... and actions 0, 1, ..."""
        state: dict[str, list[str] | None] = {f"state_{at}": None for at in range(n_features)}
        names = [f"{'' if bounds is None else 'amount_'}{at}" for at in range(n_actions)]
        return cls(state, names, clock=[0, 1], bounds=bounds)

    @property
    def choices(self) -> str:
        """What agents choose among, in words."""
        kind = "action" if self.bounds is None else "amount"
        return f"{len(self.actions)} {kind}{'s' * (len(self.actions) != 1)}"

    @property
    def numbers(self) -> list[float] | None:
        """The actions' labels as numbers, if they are different finite ones."""
        try:
            numbers = [float(label.replace(",", ".")) for label in self.actions]
        except ValueError:
            return None
        return numbers if len({*filter(math.isfinite, numbers)}) == len(numbers) else None

    @property
    def owners(self) -> list[str]:
        """Each feature's column."""
        return [name for name, categories in self.state.items() for _ in categories or "x"]

    def lacking(self, columns: list[str]) -> list[list[bool]]:
        """For each type, which of some `columns` it lacks."""
        return [[name in lacks for name in columns] for lacks in (self.types or {}).values()]

    @property
    def features(self) -> list[str]:
        """One name for each feature."""
        return [
            name if category is None else f"{name}={category}"
            for name, categories in self.state.items()
            for category in ([None] if categories is None else categories)
        ]
