"""Nearest neighbours within each population of a batch."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from safari_torch.runtime.memory import block_size

# Above this many points, a power of 2, a k-d tree's n·log n beats comparing all pairs.
DENSE_LIMIT = 256
PAIRS_PER_BLOCK = 1 << 18
APART = 1e-9  # Relative, and so below what float32 holds


@torch.no_grad()
def nearest(queries: Tensor, points: Tensor, count: int) -> Tensor:
    """Index the `count` points nearest each query, nearest first.

    Args:
        queries: `[batch, q, d]`.
        points: `[batch, p, d]`, with `p >= count`.

    Returns:
        `[batch, q, count]`.
    """
    if torch.compiler.is_exporting():
        return _dense(queries, points, count)
    if points.shape[1] > DENSE_LIMIT and points.device.type == "cpu":
        ranks = list(range(1, count + 1))
        # A tree cannot split coincident points, and would compare all their pairs.
        apart = torch.linspace(0, APART, points.shape[1], dtype=torch.float64, device="cpu")
        points = points + (1 + points.abs()) * apart[:, None]
        found = [
            KDTree(among).query(asked, ranks, workers=torch.get_num_threads())[1]
            for asked, among in zip(queries.detach().numpy(), points.detach().numpy(), strict=True)
        ]
        return torch.from_numpy(np.stack(found))
    rows = max(1, block_size(PAIRS_PER_BLOCK, points.device) // points.shape[1])
    batch = max(1, rows // queries.shape[1])
    return torch.cat(
        [
            torch.cat([_dense(some, among, count) for some in asked.split(rows, 1)], 1)
            for asked, among in zip(queries.split(batch), points.split(batch), strict=True)
        ]
    )


def nearest_others(points: Tensor, count: int) -> Tensor:
    """As `nearest` among the points themselves, leaving each point out of its own list."""
    found = nearest(points, points, count + 1)
    own = torch.arange(points.shape[1], device=points.device)[:, None]
    # Among coincident points, a point need not come first in its own list.
    past_own = (found[..., :-1] == own).cumsum(-1) > 0
    return torch.where(past_own, found[..., 1:], found[..., :-1])


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Look up neighbours: `[batch, p, d]` at `[batch, q, k]` gives `[batch, q, k, d]`."""
    batch, size, width = values.shape
    starts = torch.arange(batch, device=values.device)[:, None, None] * size
    rows = values.reshape(-1, width).index_select(0, (indices + starts).flatten())
    return rows.view(*indices.shape, width)


def _dense(queries: Tensor, points: Tensor, count: int) -> Tensor:
    distances = _squared_distances(queries, points)
    if torch.compiler.is_exporting() or points.device.type != "cpu":
        return distances.topk(count, largest=False).indices
    # NumPy's vectorised sort is four times as fast as topk. Each index rides in its distance's
    # last bits, which a float32 leaves empty.
    keys = distances.double().view(torch.int64).bitwise_and_(-DENSE_LIMIT)
    keys.bitwise_or_(torch.arange(points.shape[1], device=points.device)).numpy().sort()
    return keys[..., :count] & (DENSE_LIMIT - 1)


def _squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    # Differences, not the expanded square, which loses small distances to rounding.
    total = queries.new_zeros((*queries.shape[:2], points.shape[1]))
    for asked, among in zip(
        queries.unbind(-1), points.movedim(-1, 0).contiguous().unbind(), strict=True
    ):
        difference = asked[:, :, None] - among[:, None, :]
        total.addcmul_(difference, difference)
    return total
