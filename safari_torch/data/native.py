"""The native log: an `.npz` file, or a folder of `.npy` files, which is memory-mapped."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from safari_torch.data.checks import LARGE, check_size
from safari_torch.data.labels import Labels
from safari_torch.data.native_writing import FORMAT_VERSION
from safari_torch.data.trajectories import ARRAYS, Trajectories
from safari_torch.runtime.errors import LogError

HEADER = 1 << 16  # More than an .npy file holds before its array
REQUIRED = ARRAYS[:3]
SCALARS = ("format_version", "n_actions", "ongoing")
OTHER_NAMES = {
    **dict.fromkeys(("terminal", "terminals", "terminations", "done", "dones"), "terminated"),
    **dict.fromkeys(("alive", "mask", "masks", "presence"), "present"),
    **dict.fromkeys(("action_mask", "action_masks", "avail_actions", "legals"), "legal"),
}
DAMAGE = (ValueError, OSError, EOFError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error)


def read_native(path: Path) -> Trajectories:
    """Read an `.npz` file or a folder of `.npy` files."""
    arrays = _read_folder(path) if path.is_dir() else _read_archive(path)
    scalars = {name: _scalar(name, arrays.pop(name)) for name in SCALARS if name in arrays}
    if scalars.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise LogError("it was written by a newer safari-torch; upgrade to read it")
    try:
        labels = Labels(**json.loads(arrays.pop("labels").item())) if "labels" in arrays else None
    except (ValueError, TypeError) as error:
        raise LogError(
            f"labels is not what safari-torch stores under that name: {error}"
        ) from error
    return Trajectories(
        **arrays,
        n_actions=scalars.get("n_actions"),
        ongoing=bool(scalars.get("ongoing")),
        labels=labels,
    )


def _read_folder(folder: Path) -> dict[str, Any]:
    names = [file.stem for file in folder.glob("*.npy")]

    def mapped(name: str) -> Any:
        file = folder / f"{name}.npy"
        return np.load(file, mmap_mode="r" if file.stat().st_size > LARGE + HEADER else "c")

    return _read_arrays(names, mapped)


def _read_archive(file: Path) -> dict[str, Any]:
    with file.open("rb") as handle:
        try:
            archive = np.lib.npyio.NpzFile(handle, allow_pickle=False)
        except DAMAGE as error:
            raise LogError(
                f"it is truncated or not an .npz file: its {file.stat().st_size} bytes end "
                "without the archive's list of arrays"
            ) from error
        assert archive.zip is not None
        declared = sum(_declared(archive.zip, member) for member in archive.zip.infolist())
        check_size(declared, "its arrays", "; a folder of .npy files is memory-mapped instead")
        return _read_arrays(archive.files, archive.__getitem__)


def _declared(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """What NumPy would allocate for a member, which its header decides, however short it is."""
    # Damage is named when the array is read.
    with suppress(*DAMAGE), archive.open(member) as handle:
        old = npy.read_magic(handle) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(handle)
        return max(member.file_size, math.prod(shape) * dtype.itemsize)
    return member.file_size


def _read_arrays(names: list[str], read: Callable[[str], Any]) -> dict[str, Any]:
    arrays = {}
    for name in names:
        key = name.strip().lower()
        if key in arrays:
            raise LogError(f"it holds two arrays named {key}")
        if key in (*ARRAYS, *SCALARS, "labels"):
            try:
                arrays[key] = read(name)
            except DAMAGE as error:
                raise LogError(f"{name} is truncated, damaged or not numbers ({error})") from error
    for name in names:
        # Ignoring a mask under another name would silently change the result.
        meant = OTHER_NAMES.get(name.strip().lower())
        if meant is not None and meant not in arrays:
            raise LogError(f"it holds {name}, which is not read: name it {meant}, or remove it")
    for name in REQUIRED:
        if name not in arrays:
            raise LogError(f"it has no array named {name}; it holds {sorted(names) or 'nothing'}")
    return arrays


def _scalar(name: str, array: Any) -> int:
    value = np.asarray(array)
    if value.size != 1 or value.dtype.kind not in "biu" or value.item() < 0:
        raise LogError(f"{name} must be one whole number, 0 or more")
    return int(value.item())
