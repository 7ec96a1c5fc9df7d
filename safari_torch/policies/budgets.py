"""What a population may use at one step: caps on actions, and one purse."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

from safari_torch.data.labels import Labels
from safari_torch.runtime.errors import SettingError, require
from safari_torch.runtime.parts import Part

ByAction = Mapping[Any, float]  # Keys are indices or labels.
MOST_CAPS, MOST_PRICES = 64, 16  # Of the latter, different ones
SLACK = 1e-12  # Relative, so that thirty prices of 0.1 fit a spend of 3


class Limit(NamedTuple):
    """`Σ_i uses[a_i] ≤ size`, times the number of agents present if it is a share."""

    action: int | None  # None for the purse
    name: str
    uses: list[float]
    size: float
    is_share: bool

    @property
    def amount(self) -> str:
        return f"{100 * self.size:g}%" if self.is_share else f"{self.size:,.10g}"


class Budget(Part, tag="budget"):
    """K limits on A actions. The purse, if there is one, comes last."""

    rows: list[list[Any]]  # Each is a `Limit`.

    @classmethod
    def of(cls, limits: list[Limit]) -> Budget:
        return cls(rows=[list(limit) for limit in limits])

    @property
    def limits(self) -> list[Limit]:
        return [Limit(*row) for row in self.rows]

    def uses(self, like: Tensor) -> Tensor:
        """`[K, A]`."""
        return like.new_tensor([limit.uses for limit in self.limits])

    def room(self, heads: Tensor) -> Tensor:
        """`[...] -> [..., K]`, float64: the limits of populations with so many agents."""
        heads = heads.double()[..., None]
        sizes = heads.new_tensor([limit.size * (1 + SLACK) for limit in self.limits])
        shares, caps = heads.new_tensor(
            [[limit.is_share, limit.action is not None] for limit in self.limits]
        ).unbind(1)
        room = sizes * (heads * shares + 1 - shares)
        return room.floor().where(caps > 0, room)

    def room_each(self, heads: Tensor) -> Tensor:
        """As `room`, for each of those agents."""
        return self.room(heads) / heads.clamp_min(1)[..., None]

    def resized(self, at: int, size: float) -> Budget:
        """With another size for one limit."""
        limits = self.limits
        limits[at] = limits[at]._replace(size=size)
        return Budget.of(limits)

    def as_shares(self, heads: int) -> Budget:
        """The same for `heads` agents, and in proportion for any other number."""
        return Budget.of(
            [
                x if x.is_share else x._replace(size=x.size / heads, is_share=True)
                for x in self.limits
            ]
        )

    @property
    def words(self) -> str:
        return " and ".join(
            f"{x.name!r} for {x.amount}" if x.action is not None else f"a spend of {x.amount}"
            for x in self.limits
        )


def read_budget(
    labels: Labels,
    budget: ByAction | None = None,
    prices: ByAction | None = None,
    spend: float | None = None,
    earlier: Budget | None = None,
) -> Budget | None:
    """From a user's settings. What they leave out stays as in `earlier`, and `inf` lifts it."""
    if budget is None and prices is None and spend is None:
        return earlier
    require(labels.bounds is None, "a budget limits labels, but these actions are amounts")
    count = len(labels.actions)
    limits = {limit.action: limit for limit in (earlier.limits if earlier else [])}
    for action, size in _by_index("budget", budget, labels).items():
        require(
            size < 1 or not size % 1 > 0,
            f"the budget of {labels.actions[action]!r} must be a whole number of agents, "
            f"or a share below 1, not {size:g}",
        )
        uses = [float(other == action) for other in range(count)]
        limits[action] = Limit(action, labels.actions[action], uses, size, 0 < size < 1)
    purse = limits.pop(None, None)
    kept = [limits[action] for action in range(count) if action in limits]
    require(len(kept) <= MOST_CAPS, f"a budget caps {len(kept)} actions; the limit is {MOST_CAPS}")
    if prices is not None or spend is not None:
        require(bool(prices or purse), "spend needs prices, such as {call: 2, visit: 5}")
        require(
            spend is not None or purse is not None, "prices needs spend, the purse for one step"
        )
        purse = purse or Limit(None, "spend", [0.0] * count, 0.0, False)
        given = _by_index("prices", prices, labels)
        uses = [given.get(action, price) for action, price in enumerate(purse.uses)]
        require(0 < max(uses) < math.inf, "prices must be finite, and one must be above 0")
        require(len({*uses} - {0}) <= MOST_PRICES, f"the limit is {MOST_PRICES} different prices")
        purse = purse._replace(
            uses=uses, size=purse.size if spend is None else _size("spend", spend)
        )
    kept = [limit for limit in (*kept, purse) if limit and limit.size < math.inf]
    return Budget.of(kept) if kept else None


def _size(name: str, value: Any) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    require(is_number and value >= 0, f"{name} must be a number from 0, not {value!r}")
    return float(value)


def _by_index(name: str, given: ByAction | None, labels: Labels) -> dict[int, float]:
    if given is None:
        return {}
    require(
        isinstance(given, Mapping),
        f"{name} must map actions to numbers, as {{{labels.actions[-1]}: 20}} does, not {given!r}",
    )
    found = {_index(name, key, labels): _size(f"{name} of {key!r}", x) for key, x in given.items()}
    require(len(found) == len(given), f"{name} names one action twice")
    return found


def _index(name: str, key: Any, labels: Labels) -> int:
    """Text is a label if it can be. An integer must not be one label and another's index."""
    text, spellings = str(key).strip().casefold(), [x.casefold() for x in labels.actions]
    index = int(text) if text.isdecimal() and int(text) < len(spellings) else None
    labelled = spellings.index(text) if text in spellings else index
    if labelled is None:
        shown = ", ".join(labels.actions[:MOST_PRICES]) + ", ..." * (len(spellings) > MOST_PRICES)
        raise SettingError(f"{name} names {key!r}, but the actions are {shown}")
    if isinstance(key, Integral) and index not in (None, labelled):
        raise SettingError(
            f"{name} names {key}, which is one action's label and another's index; "
            f"write the label as text, {text!r} or {labels.actions[int(key)]!r}"
        )
    return labelled
