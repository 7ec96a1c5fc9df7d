"""Splitting binned rows into a few boxes, in each of which some targets are alike."""

from typing import NamedTuple

import numpy as np

MOST_COLUMNS = 3  # In one box's conditions
SMALLEST = 0.002  # Of the rows


class Box(NamedTuple):
    """By column, the bins `low ≤ bin < high`."""

    ranges: dict[int, tuple[int, int]]

    def holds(self, bins: np.ndarray) -> np.ndarray:
        """`[columns, N] -> [N]`."""
        inside = np.ones(bins.shape[1], bool)
        for column, (low, high) in self.ranges.items():
            inside &= (bins[column] >= low) & (bins[column] < high)
        return inside

    def with_end(self, column: int, side: int, end: int) -> Box:
        """With another low (0) or high (1) end. A column that is left open is dropped."""
        low, high = self.ranges.get(column, OPEN)
        ranges = self.ranges | {column: (low, end) if side else (end, high)}
        return Box({at: ends for at, ends in ranges.items() if ends != OPEN})

    def opened(self, column: int, side: int) -> Box:
        return self.with_end(column, side, OPEN[side])


OPEN = 0, 255


class _Leaf(NamedTuple):
    box: Box
    rows: np.ndarray
    gain: float = 0.0  # Of its best split
    column: int = 0
    cut: int = 0


def split(
    bins: np.ndarray, targets: np.ndarray, weights: np.ndarray, count: int
) -> list[list[Box]]:
    """A regression tree's leaves after each split, up to `count`. The best split comes first.

    Args:
        bins: `[columns, N]`, bytes.
        targets: `[N, T]`.
        weights: `[N]`, of their squared errors.
    """
    sums = np.concatenate([np.ones((1, len(weights))), weights[None], weights * targets.T])

    def leaf(box: Box, rows: np.ndarray) -> _Leaf:
        best, own = _Leaf(box, rows), sums[:, rows]
        for column in range(len(bins)) if len(box.ranges) < MOST_COLUMNS else box.ranges:
            codes = bins[column, rows].astype(np.intp)
            left = np.stack([np.bincount(codes, x) for x in own]).cumsum(1)
            right = left[:, -1:] - left
            gains = np.add(*((x[2:] ** 2).sum(0) / x[1].clip(1e-300) for x in (left, right)))
            gains = (gains - gains[-1]) * (np.minimum(left[0], right[0]) > SMALLEST * len(weights))
            if gains.max() > max(best.gain, 1e-9 * weights.sum()):
                best = _Leaf(box, rows, gains.max(), column, int(gains.argmax()) + 1)
        return best

    leaves = [leaf(Box({}), np.arange(len(weights)))]
    stages = [[leaves[0].box]]
    while len(leaves) < count and max(x.gain for x in leaves) > 0:
        box, rows, _, column, cut = leaves.pop(int(np.argmax([x.gain for x in leaves])))
        is_low = bins[column, rows] < cut
        leaves += [leaf(box.with_end(column, x, cut), rows[is_low == x]) for x in (1, 0)]
        stages.append([x.box for x in leaves])
    return stages
