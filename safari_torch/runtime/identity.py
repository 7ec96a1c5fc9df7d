"""What a job's result depends on: its settings, its data and the source. It imports no torch."""

import hashlib
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# These change how a job is run or shown, and not its result.
INCIDENTAL = (
    "hydra",
    "cache",
    "checkpoint_seconds",
    "figure",
    "objective",
    "threads",
    "small",
    "trial",
)
# A sweep reads so large a log once, and again only if it changes.
WORTH_REMEMBERING = 1 << 26
PATH_KEYS = (("data", "path"), ("data", "links"), ("data", "policy"), ("data", "columns", "file"))
CODE_KEYS = (("env", "factory"), ("kernel", "_target_"), ("data", "policy"))


def identity(config: dict[str, Any]) -> str:
    """A hash of a resolved config, the files that it names, and the package's and user's code."""
    kept = {key: value for key, value in config.items() if key not in INCIDENTAL}
    digest = hashlib.sha256(json.dumps(kept, sort_keys=True, default=str).encode())
    sources = [(Path(__file__).parents[1], "**/*.py")]
    sources += [(Path(name), part) for name in _values(config, PATH_KEYS) for part in _parts(name)]
    sources += [(place, "**/*.py") for name in named_code(config) for place in _homes(name)]
    for place, pattern in sources:
        for file in sorted(place.glob(pattern)) if place.is_dir() else [place]:
            if file.is_file():
                found = file.stat()
                read = _digest if found.st_size > WORTH_REMEMBERING else _digest.__wrapped__
                digest.update(read(file.absolute(), found.st_size, found.st_ctime_ns))
    return digest.hexdigest()[:16]


def named_code(config: dict[str, Any]) -> list[str]:
    """The user's own tasks, kernels and logging policies that a config names."""
    return _values(config, CODE_KEYS)


@cache
def _digest(file: Path, *version: int) -> bytes:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").digest()


def _parts(name: str) -> tuple[str, ...]:
    """Patterns for what is read of a folder, which may hold much else."""
    if Path(name).is_file() or ".vlt" in str(Path(name).absolute()):
        return ("**/*",)
    return (
        "*.npy",
        "*.txt",
        "*.ocdbt",
        "**/main_data.hdf5",
        "**/*.parquet",
        "policy.json",
        "policy/policy.json",
    )


def _values(config: dict[str, Any], paths: tuple[tuple[str, ...], ...]) -> list[str]:
    found = []
    for path in paths:
        node: Any = config
        for key in path:
            node = node.get(key) if isinstance(node, dict) else None
        found += [node] * isinstance(node, str)
    return found


def _homes(name: str) -> list[Path]:
    """The file or folder of the top-level module in `module.sub:name`, without importing it."""
    top = name.partition(":")[0].partition(".")[0]
    spec = find_spec(top) if top.isidentifier() else None
    if spec is None:
        return []
    return [
        Path(place) for place in spec.submodule_search_locations or [spec.origin or ""] if place
    ]
