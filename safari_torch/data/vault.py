"""OG-MARL vaults, read with tensorstore alone."""

from pathlib import Path
from typing import Any

import numpy as np

from safari_torch.data.checks import check_size
from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.errors import LogError, import_extra

MANIFEST = "manifest.ocdbt"


def vault_parts(folder: Path) -> list[Path]:
    """The stores in `NAME.vlt` or `NAME.vlt/UID`."""
    return [file.parent for file in (*folder.glob(MANIFEST), *folder.glob(f"*/{MANIFEST}"))]


def read_vault(folder: Path) -> Trajectories:
    """Cut the vault's long records into episodes."""
    store, *others = sorted(vault_parts(folder))
    if others:
        names = ", ".join(part.name for part in (store, *others))
        raise LogError(f"it holds several logs; add the name of one to the path: {names}")
    arrays = _read_arrays(store)
    length = arrays["actions"].shape[1]
    arrays = {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}
    terminals, truncations = arrays["terminals"] != 0, arrays["truncations"] != 0
    ends = (terminals | truncations).all(-1)
    ends[length - 1 :: length] = True  # Each record of the batch was cut there.
    episodes = ends.cumsum() - ends
    steps = np.arange(len(ends)) - np.searchsorted(episodes, episodes)
    shape = episodes[-1] + 1, steps.max() + 1
    check_size(shape[0] * shape[1] * arrays["observations"][0].nbytes, "its padded episodes")

    def padded(values: np.ndarray) -> np.ndarray:
        result = np.zeros((*shape, *values.shape[1:]), values.dtype)
        result[episodes, steps] = values
        return result

    # An agent is gone after its own flag, and -inf pads the observations that are short.
    flags = padded(terminals | truncations)
    observations = arrays["observations"]
    return Trajectories(
        padded(np.where(np.isneginf(observations), 0, observations)),
        padded(arrays["actions"]),
        padded(arrays["rewards"]),
        padded(np.ones_like(terminals)) & (flags.cumsum(1) == flags),
        padded(terminals.all(-1) & ~truncations.any(-1)),
        padded(arrays["infos.legals"]) if "infos.legals" in arrays else None,
    )


def _read_arrays(store: Path) -> dict[str, np.ndarray]:
    tensorstore = import_extra("tensorstore", "vault")
    base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{store.absolute()}/"}}

    def opened(path: str) -> Any:
        return tensorstore.open({"driver": "zarr", "kvstore": base | {"path": path}}).result()

    try:
        keys = tensorstore.KvStore.open(base).result().list().result()
        names = ["observations", "actions", "rewards", "terminals", "truncations"]
        is_labelled = opened("actions.").ndim == 3
        names += ["infos.legals"] * (is_labelled and b"infos.legals./.zarray" in keys)
        # The declared time axis is endless; this is how much of it was written.
        length = int(opened("vault_index").read().result()[0])
        arrays = {name: opened(f"{name}.")[:, :length] for name in names}
        check_size(
            sum(a.size * a.dtype.numpy_dtype.itemsize for a in arrays.values()), "its arrays"
        )
        if not length:
            raise LogError("the vault is empty")
        return {name: array.read().result() for name, array in arrays.items()}
    except LogError:
        raise
    except (ValueError, IndexError) as error:
        raise LogError(f"the vault is damaged or incomplete: {str(error)[:200]}") from error
