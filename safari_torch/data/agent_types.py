"""Agents of several types, which need not have all of a log's columns."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safari_torch.data.checks import as_numbers, check_shape, check_size, frame_blocks, refuse
from safari_torch.data.labels import Labels
from safari_torch.data.links import is_outside
from safari_torch.runtime.errors import LogError

MAX_TYPES = 256


def checked_types(given: Any, labels: Labels, present: Tensor) -> tuple[Tensor, list[str]]:
    """`[E, n]`, as indices of the types' names, and those names. `given` may be text."""
    names = list(labels.types or ())
    if not isinstance(given, Tensor) and np.asarray(given).dtype.kind in "UO":
        found, codes = np.unique(np.asarray(given, str), return_inverse=True)
        names, given = found.tolist(), torch.from_numpy(codes).to(present.device)
        if len(names) > MAX_TYPES:
            raise LogError(f"there are {len(names)} types, and the limit is {MAX_TYPES}")
    types, limit = as_numbers("types", given), len(names) or MAX_TYPES
    check_shape("types", types, (len(present), present.shape[2]))
    types = types.where(present.any(1), 0)
    fault = f"is no type; they run from 0 to {'' if names else 'at most '}{limit - 1}"
    refuse("types", types, lambda at: is_outside(types[at], 0, limit), fault)
    return types.long(), names or [str(at) for at in range(int(types.max()) + 1)]


def renumbered(types: Tensor, acted: Tensor, own: Labels, known: Labels, seen: Tensor) -> Tensor:
    """A log's `types`, as a policy numbers those that it has `seen`: by name, if they have one."""
    names, wanted = list(own.types or ()), list(known.types or ())
    is_bare = not own.options and names == [*map(str, range(len(names)))]
    places = {str(at) if is_bare else name: at for at, name in enumerate(wanted) if seen[at]}
    for at in types[acted.any(1)].unique().tolist():
        if names[at] not in places:
            raise LogError(f"the type {names[at]!r} is not in the policy's log")
    return types.new_tensor([places.get(name, 0) for name in names])[types]


def always_empty(values: Tensor, used: Tensor, types: Tensor, count: int) -> Tensor:
    """`[count, d]`: the columns of `values` `[E, T, n, d]` that are NaN throughout a type."""
    tallies = types.new_zeros(count, 2, values.shape[-1])
    for at in () if values.sum().isfinite() else frame_blocks(values):
        empty = values[at][used[at]].isnan()
        owners = types[at[0], None].expand_as(used[at])[used[at]]
        tallies.index_add_(0, owners, torch.stack([empty, ~empty], 1).long())
    return (tallies[:, 0] > 0) & (tallies[:, 1] == 0) & (tallies[:, 1] > 0).any(0)


def with_types(labels: Labels, names: list[str], *empty: Tensor) -> Labels:
    """With what each type lacks, from the `empty` `[types, ·]` features and any amounts."""
    columns = [*labels.owners, *labels.actions]
    lacks = torch.cat(empty, 1).tolist()
    found = ([x for x, flag in zip(columns, row, strict=False) if flag] for row in lacks)
    return replace(labels, types=dict(zip(names, found, strict=True)))


def filled(values: Tensor, used: Tensor, types: Tensor, lacks: list[list[bool]]) -> Tensor:
    """`values` `[E, T, n, d]`, with a usual value in place of the NaN that a type `lacks`."""
    lacking = used.new_tensor(lacks)
    if not lacking.any():
        return values
    holes = lacking[types][:, None] & used[..., None] & values.isnan()
    if not holes.any():
        return values
    check_size(2 * values.nbytes, "the columns that some types lack")
    return values.where(~holes, values[used].nanmedian(0).values.nan_to_num(0))
