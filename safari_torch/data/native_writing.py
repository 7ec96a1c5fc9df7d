"""Writing a log in the native format."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from safari_torch.data.labels import Labels
from safari_torch.runtime.errors import require
from safari_torch.runtime.files import atomic

if TYPE_CHECKING:
    from safari_torch.data.trajectories import Trajectories

FORMAT_VERSION = 3


def write_native(log: Trajectories, path: str | os.PathLike[str]) -> None:
    """Write an `.npz` file, or without that suffix a folder, leaving out masks that do nothing."""
    arrays: dict[str, Any] = {name: array.cpu().numpy() for name, array in log.arrays().items()}
    for name, default in (("present", True), ("terminated", False), ("legal", True)):
        if (arrays[name] == default).all() and (name != "present" or log.acted.all()):
            del arrays[name]
    arrays.update(format_version=FORMAT_VERSION, n_actions=log.n_actions, ongoing=log.ongoing)
    if log.labels != Labels.numbered(log.n_features, log.n_actions):
        arrays["labels"] = json.dumps(asdict(log.labels))
    as_file = Path(path).suffix.lower() == ".npz"
    require(as_file or not Path(path).suffix, f"{path}: a native log is an .npz file or a folder")
    with atomic(path) as draft:
        if as_file:
            with draft.open("wb") as handle:
                np.savez(handle, **arrays)
            return
        draft.mkdir()
        for name, array in arrays.items():
            np.save(draft / f"{name}.npy", array)
