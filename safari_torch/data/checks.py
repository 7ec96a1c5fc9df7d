"""Checks on a log's arrays. Every message names the array and the place."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from safari_torch.runtime.errors import LogError
from safari_torch.runtime.memory import MAX_BYTES, block_size, spare_bytes, too_large

MAX_ACTIONS = 1024
# A larger array stays read-only. Linux counts a writable mapping as memory, and may refuse it.
LARGE = 1 << 28
VALUES_PER_BLOCK = 1 << 20
NO_COPY = "; float32 states and rewards and int64 actions, in C order, need no copy"
AXES = {
    "observations": ("episode", "step", "agent", "feature"),
    "actions": ("episode", "step", "agent", "amount"),
    "legal": ("episode", "step", "agent", "action"),
    "fixed links": ("episode", "agent"),
    "types": ("episode", "agent"),
}
Block = tuple[slice, slice]


def as_numbers(name: str, values: ArrayLike | Tensor) -> Tensor:
    """View an array of real numbers as a tensor, without a copy where torch allows it."""
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise LogError(f"{name} is ragged: pad it, and mark the padding in present") from error
    if array.dtype.kind not in "biuf":
        raise LogError(f"{name} must hold real numbers, not {array.dtype}")
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u":
        dtype = np.dtype(f"i{min(8, 2 * dtype.itemsize)}")
    if dtype != array.dtype or not array.flags.c_contiguous:
        check_size(array.size * dtype.itemsize, f"a copy of {name}", NO_COPY)
    needs: Any = ["C"] if array.nbytes > LARGE else ["C", "W"]
    with warnings.catch_warnings(action="ignore"):  # Torch warns of read-only memory.
        return torch.from_numpy(np.require(array, dtype, needs))


def as_floats(name: str, values: ArrayLike | Tensor) -> Tensor:
    """As `as_numbers`, in float32 or float64, whichever loses nothing."""
    numbers = as_numbers(name, values)
    exact_in_single = numbers.dtype == torch.float32 or numbers.element_size() < 4
    dtype = torch.float32 if exact_in_single else torch.float64
    if dtype != numbers.dtype:
        check_size(numbers.numel() * dtype.itemsize, f"a copy of {name}", NO_COPY)
    return numbers.to(dtype)


def as_mask(name: str, values: ArrayLike | Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """A boolean tensor of one of `shapes`; zeros and ones count as booleans."""
    mask = as_numbers(name, values)
    check_shape(name, mask, *shapes)
    if mask.dtype != torch.bool:
        refuse(name, mask, lambda part: (mask[part] != 0) & (mask[part] != 1), "is not a boolean")
    return mask.bool()


def check_shape(name: str, values: Tensor, *shapes: tuple[int, ...]) -> None:
    """Refuse an array that has none of `shapes`."""
    if tuple(values.shape) not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise LogError(f"{name} has shape {list(values.shape)}, but the log needs {wanted}")


def check_size(size: int, what: str, advice: str = "") -> None:
    """Refuse, before allocating them, `size` bytes that are more than a reader may take."""
    if size > (limit := min(MAX_BYTES, spare_bytes())):
        raise LogError(too_large(size, what, limit) + advice)


def frame_blocks(values: Tensor) -> Iterator[Block]:
    """Indices that cut `[episodes, steps, ...]` small, so a mapped log is never copied whole."""
    steps = max(1, block_size(VALUES_PER_BLOCK, values.device) // max(1, values[0, 0].numel()))
    episodes = max(1, steps // values.shape[1])
    for first in range(0, len(values), episodes):
        for start in range(0, values.shape[1], steps):
            yield slice(first, first + episodes), slice(start, min(start + steps, values.shape[1]))


def by_frames(function: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    """`[episodes, steps]`: `function(*arrays)`, computed in the first array's `frame_blocks`."""
    parts = [function(*(array[at] for array in arrays)).flatten() for at in frame_blocks(arrays[0])]
    return torch.cat(parts).view(arrays[0].shape[:2])


def refuse(name: str, values: Tensor, is_bad: Callable[[Block], Tensor], fault: str) -> None:
    """Raise at the first place where `is_bad`, which gets each of the `frame_blocks`, holds."""
    for block in frame_blocks(values):
        bad = is_bad(block)
        if bad.any():
            first = [*map(int, np.unravel_index(int(bad.flatten().byte().argmax()), bad.shape))]
            index = (first[0] + block[0].start, first[1] + block[1].start, *first[2:])
            axes = AXES.get(name, ("episode", "step", "agent"))
            place = ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=False))
            raise LogError(f"{name} at {place}: {values[index].tolist()} {fault}")


def refuse_infinite(name: str, values: Tensor, used: Tensor) -> None:
    """Raise at the first `used` value that is infinite or not a number."""
    # A finite sum clears them all, many times faster.
    if not values.sum().isfinite():
        refuse(name, values, lambda at: used[at] & ~values[at].isfinite(), "is not a finite number")


def extremes(values: Tensor, kept: Tensor) -> Tensor:
    """`[2, d]`, float64: the least and the most of `values` `[E, T, n, d]` where `kept`."""
    ends = [
        torch.stack(some.aminmax(dim=0))
        for at in frame_blocks(values)
        if len(some := values[at][kept[at]])
    ]
    return torch.stack(torch.cat(ends).double().aminmax(dim=0))
