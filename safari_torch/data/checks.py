"""Checks on a log's arrays. Every message names the array and the place."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from safari_torch.errors import LogError

MAX_ACTIONS = 1024
MAX_BYTES = 16 << 30
VALUES_PER_BLOCK = 1 << 24
AXES = {
    "observations": ("episode", "step", "agent", "feature"),
    "legal": ("episode", "step", "agent", "action"),
}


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
    dtype = np.dtype(np.int64) if array.dtype.kind == "u" else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def as_floats(name: str, values: ArrayLike | Tensor) -> Tensor:
    """As `as_numbers`, in float32 or float64, whichever loses nothing."""
    numbers = as_numbers(name, values)
    exact_in_single = numbers.dtype == torch.float32 or numbers.element_size() < 4
    return numbers.float() if exact_in_single else numbers.double()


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
    if size > MAX_BYTES:
        raise LogError(
            f"{what} would take {size / 2**30:.3g} GiB, and the limit is {MAX_BYTES >> 30}{advice}"
        )


def refuse(name: str, values: Tensor, is_bad: Callable[[slice], Tensor], fault: str) -> None:
    """Raise at the first place where `is_bad` holds.

    `is_bad` gets a slice of episodes at a time, so a memory-mapped log is never copied whole.
    """
    block = max(1, VALUES_PER_BLOCK // max(1, values[0].numel()))
    for start in range(0, len(values), block):
        bad = is_bad(slice(start, start + block))
        if bad.any():
            first = np.unravel_index(int(bad.flatten().byte().argmax()), bad.shape)
            index = (int(first[0]) + start, *map(int, first[1:]))
            axes = AXES.get(name, ("episode", "step", "agent"))
            place = ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=False))
            raise LogError(f"{name} at {place}: {values[index].tolist()} {fault}")
