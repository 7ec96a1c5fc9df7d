"""A log's rewards by the unit that a trial randomises: agents, episodes or periods."""

from typing import NamedTuple

import numpy as np

from safari_torch.data.names import Names
from safari_torch.data.table.text import fold
from safari_torch.data.trajectories import Trajectories

SEPARATOR = "\x1f"


def key(*ids: str) -> str:
    """One unit's name, whatever the letter case of its `ids`."""
    return SEPARATOR.join(map(fold, ids))


def names_of(log: Trajectories) -> Names:
    """Bare arrays are numbered from 0."""
    if log.names is not None:
        return log.names()
    (episodes, _, agents), frames = log.acted.shape, log.present.shape[1]
    numbers = [*map(str, range(max(episodes, agents)))]
    seats = np.arange(episodes)[:, None] if log.is_one_step else np.arange(agents)[None]
    named = [] if episodes == 1 or log.is_one_step else numbers[:episodes]
    seats, stamps = np.broadcast_to(seats, (episodes, agents)), np.full((episodes, frames), -1)
    return Names(named, numbers, [], seats, stamps, np.arange(episodes))


class Ledger(NamedTuple):
    """U units over T steps."""

    paid: np.ndarray  # [U, T]; 0 where absent
    there: np.ndarray  # [U, T]
    places: np.ndarray  # [U, 2], each one's episode and seat; the seat is -1 for a whole team

    @classmethod
    def of(cls, log: Trajectories, unit: str, steps: slice = slice(None)) -> Ledger:
        if unit != "agents":
            paid, there = (x[:, steps].cpu().numpy() for x in (log.team_rewards, log.active))
            places = np.stack([np.arange(len(paid)), np.full(len(paid), -1)], 1)
            return cls(paid, there, places)
        there = log.acted[:, steps].cpu().numpy().transpose(0, 2, 1)
        paid = log.rewards[:, steps].cpu().numpy().reshape(len(there), there.shape[2], -1)
        seen = there.any(2)
        paid = np.where(there, paid.transpose(0, 2, 1), 0)[seen].astype(np.float64)
        return cls(paid, there[seen], np.argwhere(seen))

    def keys(self, names: Names) -> list[str]:
        """As `key` gives them."""
        episodes, seats = self.places.T
        parts = [np.array(names.episodes, object)[episodes]] if names.episodes else []
        if (seats >= 0).all():
            parts.append(np.array(names.agents, object)[names.seats[episodes, seats]])
        return [*map(key, *parts, strict=True)]

    def at(self, units: np.ndarray | slice, steps: slice = slice(None)) -> Ledger:
        return Ledger(self.paid[units][:, steps], self.there[units][:, steps], self.places[units])

    @property
    def means(self) -> np.ndarray:
        """`[T]`, over those who are there."""
        return self.paid.sum(0) / self.there.sum(0).clip(1)

    @property
    def leads(self) -> np.ndarray:
        """`[U, T]`: over each step's mean."""
        return self.paid - self.means * self.there
