"""PyMARL's episode batches, in HDF5."""

from pathlib import Path

import numpy as np

from safari_torch.data.checks import as_numbers, check_shape, check_size
from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.errors import LogError, import_extra

NEEDED = ("obs", "actions", "reward", "terminated", "filled")


def read_pymarl(file: Path) -> Trajectories:
    """The last filled row of an episode is its final observation."""
    h5py = import_extra("h5py", "hdf5")
    try:
        with h5py.File(file, "r") as stored:
            for name in NEEDED:
                if not isinstance(stored.get(name), h5py.Dataset):
                    raise LogError(f"it has no array named {name}; it holds {sorted(stored)}")
            names = [name for name in (*NEEDED, "avail_actions") if name in stored]
            check_size(sum(stored[name].nbytes for name in names), "its arrays")
            arrays = {name: as_numbers(name, stored[name][()]) for name in names}
    except OSError as error:
        raise LogError(f"it is truncated or not an HDF5 file ({error})") from error
    observations = arrays["obs"]
    if observations.ndim != 4:
        raise LogError(f"obs has shape {list(observations.shape)}, but needs four axes")
    frames = tuple(observations.shape[:3])
    check_shape("actions", arrays["actions"], (*frames, 1), frames)
    for name in NEEDED[2:]:
        check_shape(name, arrays[name], (*frames[:2], 1), frames[:2])
    rewards, terminated, filled = (arrays[name].reshape(frames[:2]).numpy() for name in NEEDED[2:])
    acts = filled[:, 1:] != 0
    return Trajectories(
        observations,
        np.where(acts[..., None], arrays["actions"].reshape(frames)[:, :-1], np.int8(-1)),
        rewards[:, :-1],
        np.repeat(filled[..., None] != 0, frames[2], -1),
        (terminated[:, :-1] != 0) & acts,
        arrays.get("avail_actions"),
    )
