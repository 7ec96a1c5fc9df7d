"""From boxes to a short list of lines, of which the first that holds decides."""

from typing import NamedTuple

import numpy as np

from safari_torch.evaluation.imitation.boxes import OPEN, Box

MOST_LINES = 8
ROUNDS = 2


class Entry(NamedTuple):
    box: Box
    choice: np.ndarray  # [actions]
    losses: np.ndarray  # [N], if that choice were made in every row


def loss(entries: list[Entry], bins: np.ndarray) -> np.ndarray:
    """`[N]`. The last entry holds everywhere."""
    found = entries[-1].losses
    for box, _, losses in entries[-2::-1]:
        found = np.where(box.holds(bins), losses, found)
    return found


def listed(entries: list[Entry]) -> list[Entry]:
    """The boxes that share the commonest choice become one last line."""
    usual = max(entries, key=lambda x: sum((x.choice == y.choice).all() for y in entries))
    return [*(x for x in entries if (x.choice != usual.choice).any()), usual._replace(box=Box({}))]


def polished(entries: list[Entry], bins: np.ndarray, price: float) -> list[Entry]:
    """Move each condition to where the loss is least. One must be worth its `price` to stay."""
    entries = list(entries)
    for _ in range(ROUNDS):
        for at in range(len(entries) - 2, -1, -1):
            reaches = ~np.logical_or.reduce(
                [bins[0] < 0, *(x.box.holds(bins) for x in entries[:at])]
            )
            saved = (loss(entries[at + 1 :], bins) - entries[at].losses) * reaches
            box = entries[at].box
            for column in list(box.ranges):
                for side in (0, 1):
                    box = _best_end(box, column, side, bins, saved, price)
            entries[at] = entries[at]._replace(box=box)
            if saved[box.holds(bins)].sum() <= price * len(box.ranges):
                del entries[at]
            elif not box.ranges:
                del entries[at + 1 :]
    return entries


def _best_end(
    box: Box, column: int, side: int, bins: np.ndarray, saved: np.ndarray, price: float
) -> Box:
    end, opened = box.ranges.get(column, OPEN)[side], box.opened(column, side)
    inside = opened.holds(bins)
    below = np.bincount(bins[column, inside] + 1, saved[inside], OPEN[1] + 1).cumsum()
    totals = below if side else below[-1] - below
    totals[OPEN[side]] += price
    return box if totals[end] >= totals.max() else box.with_end(column, side, int(totals.argmax()))
