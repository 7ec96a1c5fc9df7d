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
    check_shape("actions", arrays["actions"], (*frames, 1), frames)
    check_shape("reward", rewards, (*frames[:2], 1), frames[:2], frames, (*frames, 1))
    for name in NEEDED[3:]:
        check_shape(name, arrays[name], (*frames[:2], 1), frames[:2])
    terminated, filled = (arrays[name].reshape(frames[:2]).numpy() for name in NEEDED[3:])
    acts = filled[:, 1:] != 0
    return Trajectories(
        observations,
        np.where(acts[..., None], arrays["actions"].reshape(frames)[:, :-1], np.int8(-1)),
        rewards.reshape(*frames[:2], -1).squeeze(-1)[:, :-1],
        np.repeat(filled[..., None] != 0, frames[2], -1),
        (terminated[:, :-1] != 0) & acts,
        arrays.get("avail_actions"),
    )


def _minari(episodes: list[Any]) -> Trajectories:
    """Each episode is one agent's. Observations that are dictionaries or tuples are flattened."""
    longest = max(episodes, key=lambda episode: _array(episode, "actions").size)
    size = sum(8 * part.size for part in _leaves(longest, "observations"))
    check_size(size * len(episodes), "its episodes, padded to the longest,")
    states, actions, rewards, ends = zip(*map(_episode, episodes), strict=True)
    if len({state.shape[1] for state in states}) > 1:
        raise LogError("its episodes have observations of different sizes")
    present = [torch.ones(len(state), dtype=torch.bool, device="cpu") for state in states]

    def padded(parts: Sequence[Tensor], fill: int = 0) -> Tensor:
        return pad_sequence(list(parts), batch_first=True, padding_value=fill)[:, :, None]

    return Trajectories(
        padded(states), padded(actions, -1), padded(rewards), padded(present), padded(ends)[..., 0]
    )


def _episode(group: Any) -> tuple[Tensor, ...]:
    def read(array: Any, *shapes: tuple[int, ...]) -> Tensor:
        found = as_numbers(array.name, array[()])
        check_shape(array.name, found, *shapes)
        return found.reshape(len(found), -1)

    actions, rewards, ends = (_array(group, x) for x in ("actions", "rewards", "terminations"))
    if actions.dtype.kind == "f":
        raise LogError("its actions are continuous; bin them into a few discrete choices")
    steps = (actions.shape or (0,))[0]
    if not steps:
        raise LogError(f"{group.name} has no steps")
    actions, rewards, ends = (read(x, (steps,), (steps, 1))[:, 0] for x in (actions, rewards, ends))
    parts = [read(x, (steps + 1, *x.shape[1:])) for x in _leaves(group, "observations")]
    states = torch.cat([as_floats("observations", part) for part in parts], 1)
    return states, actions.long(), rewards.double(), as_mask("terminations", ends, (steps,))


def _leaves(group: Any, name: str) -> list[Any]:
    if not isinstance(inner := group.get(name), Mapping) or not len(inner):
        return [_array(group, name)]
    return [leaf for key in sorted(inner) for leaf in _leaves(inner, key)]
