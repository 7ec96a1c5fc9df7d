"""Actions that are amounts, such as prices and doses, and their bounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safari_torch.data.checks import as_floats, by_frames, check_size, refuse_infinite
from safari_torch.runtime.errors import LogError

MAX_AMOUNTS = 32


def checked_amounts(raw: Tensor, acted: Tensor) -> Tensor:
    """`[E, T, n, k]`, with NaN wherever no one `acted`."""
    if not raw.is_floating_point():
        raise LogError(
            f"actions has shape {list(raw.shape)} and holds integers. Labels need the axes "
            "[episodes, steps, agents], and amounts must be floats"
        )
    if raw.shape[3] > MAX_AMOUNTS:
        raise LogError(f"an action has {raw.shape[3]} amounts, and the limit is {MAX_AMOUNTS}")
    raw = as_floats("actions", raw)
    refuse_infinite("actions", raw, acted[..., None])

    def is_one_hot(some: Tensor, there: Tensor) -> Tensor:
        return (((some == 1).sum(-1) == 1) & ((some != 0).sum(-1) == 1) | ~there).all(-1)

    if raw.shape[3] > 1 and by_frames(is_one_hot, raw, acted).all():
        raise LogError("every action is one 1 among 0s; give each as the index of its 1")
    if by_frames(lambda some, there: (there | some.isnan().all(-1)).all(-1), raw, acted).all():
        return raw
    check_size(raw.nbytes, "actions", "; store NaN for absent agents")
    return raw.where(acted[..., None], torch.nan)


def read_bounds(given: Any, names: list[str], logged: list[list[float]]) -> list[list[float]]:
    """From one `[low, high]`, one for each amount, or some by name. The rest are as `logged`."""
    if isinstance(given, Mapping):
        named = {str(name).strip().casefold(): pair for name, pair in given.items()}
        if unknown := set(named) - {name.casefold() for name in names}:
            raise LogError(f"bounds names {min(unknown)!r}, but the amounts are {', '.join(names)}")
        given = [named.get(name.casefold(), pair) for name, pair in zip(names, logged, strict=True)]
    try:
        pairs = np.asarray(given, np.float64)
        if pairs.shape not in ((2,), (len(names), 2)):
            raise ValueError
    except (TypeError, ValueError) as error:
        raise LogError(
            f"bounds must be [low, high], or one such pair for each of {', '.join(names)}, "
            f"not {given!r}"
        ) from error
    bounds = np.broadcast_to(pairs, (len(names), 2)).tolist()
    for name, (low, high), (least, most) in zip(names, bounds, logged, strict=True):
        if not max(low, least) <= min(high, most):
            raise LogError(
                f"the bounds of {name!r}, {low:g} to {high:g}, hold none of its logged range, "
                f"{least:g} to {most:g}"
            )
    # No policy leaves the logged range, so it stands for an open end.
    return np.where(np.isinf(bounds), logged, bounds).tolist()
