"""Who is linked to whom."""

from typing import Any

import torch
from torch import Tensor

from safari_torch.data.checks import as_numbers, refuse
from safari_torch.runtime.errors import LogError


def checked_links(given: Any, frames: torch.Size, steps: int) -> Tensor:
    """`[E, n, k]` or `[E, frames, n, k]`, for a log whose `present` has the shape `frames`."""
    links, (episodes, count, agents) = as_numbers("links", given), frames
    shapes = (episodes, agents), (episodes, count, agents), (episodes, steps, agents)
    if links.shape[:-1] not in shapes:
        raise LogError(
            f"links has shape {list(links.shape)}, but the log needs [{episodes}, {agents}, k] "
            f"or [{episodes}, {count}, {agents}, k]"
        )
    if not links.numel():
        return links.new_full((episodes, agents, 1), -1, dtype=torch.int32)
    name = "links" if links.ndim == 4 else "fixed links"
    fault = f"is no agent; they run from 0 to {agents - 1}, and -1 pads a list"
    refuse(name, links, lambda at: is_outside(links[at], -1, agents), fault)
    if links.ndim == 4 and links.shape[1] < count:
        links = torch.cat([links, links[:, -1:]], 1)
    return links if links.dtype in (torch.int32, torch.int64) else links.int()


def is_outside(numbers: Tensor, start: int, stop: int) -> Tensor:
    """Where `numbers` are not whole ones in `range(start, stop)`."""
    if not numbers.is_floating_point():
        numbers = numbers.long()
    return (numbers < start) | (numbers >= stop) | (numbers % 1 != 0)


def pairs(links: Tensor) -> Tensor:
    """`[2, links]`: the rows of `links` `[..., n, k]`, flattened, and those that they name."""
    agents, flat = links.shape[-2], links.flatten(0, -2)
    rows, places = (flat >= 0).nonzero().unbind(1)
    found = torch.stack([rows, rows - rows % agents + flat[rows, places]])
    return found[:, found[0] != found[1]]


def passed_back(values: Tensor, ends: Tensor, size: int) -> Tensor:
    """Each agent's sum of the `values` of those that name it, among the `pairs` of `size` rows.

    `values` has any shape whose last axes hold those rows.
    """
    flat = values.reshape(-1, size)
    return torch.zeros_like(flat).index_add_(1, ends[1], flat[:, ends[0]]).view_as(values)
