"""Episodes in HDF5, as PyMARL, EPyMARL and Minari write them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from safari_torch.data.checks import as_floats, as_mask, as_numbers, check_shape, check_size
from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.errors import LogError, import_extra

NEEDED = ("obs", "actions", "reward", "terminated", "filled")
EPISODE = re.compile(r"episode_(\d+)")


def minari_file(folder: Path) -> Path | None:
    """The episodes in a Minari data set's folder, or in its `data` folder."""
    files = (folder / "main_data.hdf5", folder / "data" / "main_data.hdf5")
    return next(filter(Path.exists, files), None)


def read_hdf5(path: Path) -> Trajectories:
    h5py = import_extra("h5py", "hdf5")
    try:
        with h5py.File(minari_file(path) or path, "r") as stored:
            numbers = sorted((int(m[1]), m[0]) for m in map(EPISODE.fullmatch, stored) if m)
            return _minari([stored[name] for _, name in numbers]) if numbers else _pymarl(stored)
    except (OSError, KeyError) as error:
        raise LogError(f"it is truncated or not an HDF5 file ({error})") from error


def _array(group: Any, name: str) -> Any:
    if not isinstance(group, Mapping) or not hasattr(group.get(name), "shape"):
        held = sorted(group)[:20] if isinstance(group, Mapping) else "one array"
        raise LogError(
            f"{group.name.strip('/') or 'it'} has no array named {name}; it holds {held}"
        )
    return group[name]


def _pymarl(stored: Any) -> Trajectories:
    """The last filled row of an episode is its final observation."""
    names = [*NEEDED, *["avail_actions"] * ("avail_actions" in stored)]
    check_size(sum(_array(stored, name).nbytes for name in names), "its arrays")
    arrays = {name: as_numbers(name, stored[name][()]) for name in names}
    observations, rewards = arrays["obs"], arrays["reward"]
    if observations.ndim != 4:
        raise LogError(f"obs has shape {list(observations.shape)}, but needs four axes")
    frames = tuple(observations.shape[:3])
    actions = arrays["actions"]
    has_amounts = actions.is_floating_point() and actions.ndim == 4 and bool(actions.frac().any())
    check_shape("actions", actions, (*frames, actions.shape[3] if has_amounts else 1), frames)
    check_shape("reward", rewards, (*frames[:2], 1), frames[:2], frames, (*frames, 1))
    for name in NEEDED[3:]:
        check_shape(name, arrays[name], (*frames[:2], 1), frames[:2])
    terminated, filled = (arrays[name].reshape(frames[:2]).numpy() for name in NEEDED[3:])
    acts = filled[:, 1:] != 0
    if has_amounts:
        taken = np.where(acts[..., None, None], actions[:, :-1], np.nan)
    else:
        taken = np.where(acts[..., None], actions.reshape(frames)[:, :-1], np.int8(-1))
    return Trajectories(
        observations,
        taken,
        rewards.reshape(*frames[:2], -1).squeeze(-1)[:, :-1],
        np.repeat(filled[..., None] != 0, frames[2], -1),
        (terminated[:, :-1] != 0) & acts,
        None if has_amounts else arrays.get("avail_actions"),
    )


def _minari(episodes: list[Any]) -> Trajectories:
    """Each episode is one agent's. Observations that are dictionaries or tuples are flattened."""
    longest = max(episodes, key=lambda episode: _array(episode, "actions").size)
    size = sum(8 * part.size for part in _leaves(longest, "observations"))
    check_size(size * len(episodes), "its episodes, padded to the longest,")
    states, actions, rewards, ends = zip(*map(_episode, episodes), strict=True)
    for name, parts in (("observations", states), ("actions", actions)):
        if len({part.shape[1:] for part in parts}) > 1:
            raise LogError(f"its episodes have {name} of different sizes")
    present = [torch.ones(len(state), dtype=torch.bool, device="cpu") for state in states]

    def padded(parts: Sequence[Tensor], fill: float = 0) -> Tensor:
        return pad_sequence(list(parts), batch_first=True, padding_value=fill)[:, :, None]

    taken = padded(actions, torch.nan if actions[0].ndim == 2 else -1)
    return Trajectories(
        padded(states), taken, padded(rewards), padded(present), padded(ends)[..., 0]
    )


def _episode(group: Any) -> tuple[Tensor, ...]:
    def read(array: Any, *shapes: tuple[int, ...]) -> Tensor:
        found = as_numbers(array.name, array[()])
        check_shape(array.name, found, *shapes)
        return found.reshape(len(found), -1)

    actions, rewards, ends = (_array(group, x) for x in ("actions", "rewards", "terminations"))
    steps = (actions.shape or (0,))[0]
    if not steps:
        raise LogError(f"{group.name} has no steps")
    rewards, ends = (read(x, (steps,), (steps, 1))[:, 0] for x in (rewards, ends))
    # A Box is stored as floats, and a MultiDiscrete as several integers.
    is_labelled = actions.dtype.kind != "f" and actions.size == steps
    actions = read(actions, actions.shape)
    actions = actions[:, 0].long() if is_labelled else actions.double()
    parts = [read(x, (steps + 1, *x.shape[1:])) for x in _leaves(group, "observations")]
    states = torch.cat([as_floats("observations", part) for part in parts], 1)
    return states, actions, rewards.double(), as_mask("terminations", ends[None], (1, steps))[0]


def _leaves(group: Any, name: str) -> list[Any]:
    if not isinstance(inner := group.get(name), Mapping) or not len(inner):
        return [_array(group, name)]
    return [leaf for key in sorted(inner) for leaf in _leaves(inner, key)]
