"""What a table calls its episodes, agents and steps."""

from typing import NamedTuple

import numpy as np


class Names(NamedTuple):
    """A list is empty where the table has no such column."""

    episodes: list[str]
    agents: list[str]
    stamps: list[str]
    seats: np.ndarray  # [E, n], indices of `agents`, or -1
    frames: np.ndarray  # [E, frames], indices of `stamps`, or -1
    order: np.ndarray  # [E], each episode's first row
