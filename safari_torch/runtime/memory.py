"""How much memory a job may take, and how large its blocks of work should be."""

import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

MAX_BYTES = 16 << 30
ROWS_PER_BLOCK = 1 << 13
# A GPU's blocks grow by one CPU block for each of these that it has, up to a limit.
BYTES_PER_WIDENING, WIDEST = 512 << 20, 64
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def spare_bytes(device: torch.device | str = "cpu") -> int:
    """What this process can still allocate, within the machine's and its own limits."""
    if torch.device(device).type == "cuda":
        return _total(device) - torch.cuda.memory_allocated(device)
    if sys.platform != "linux":
        return MAX_BYTES
    import resource

    pages = map(int, Path("/proc/self/statm").read_text().split())
    mapped, resident, shared, _, _, private, _ = (mmap.PAGESIZE * count for count in pages)
    limits_and_uses = (
        (os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, resident - shared),
        *((limit, resident - shared) for limit in _group_limits()),
        (resource.getrlimit(resource.RLIMIT_AS)[0], mapped),
        (resource.getrlimit(resource.RLIMIT_DATA)[0], private),
    )
    return max(0, min(limit - used for limit, used in limits_and_uses if limit >= 0))


def too_large(size: float, what: str, limit: float) -> str:
    return f"{what} would take {size / 2**30:.3g} GiB, and the limit here is {limit / 2**30:.3g}"


def block_size(on_cpu: int, device: torch.device) -> int:
    """A CPU's block stays in its cache. A GPU's is larger, as far as its memory allows."""
    if device.type != "cuda":
        return on_cpu
    return on_cpu * max(1, min(WIDEST, _total(device) // BYTES_PER_WIDENING))


def blocks(rows: Tensor, width: int = 1) -> tuple[Tensor, ...]:
    """`rows` in blocks, where each row stands for `width` agents."""
    return rows.split(max(1, block_size(ROWS_PER_BLOCK, rows.device) // width))


def by_blocks(
    function: Callable[..., Sequence[Tensor]], *columns: Tensor, width: int = 1
) -> Sequence[Tensor]:
    """`function(*columns)`, which treats each row alone, computed a block of rows at a time."""
    if torch.compiler.is_exporting() or len(blocks(columns[0], width)) == 1:
        return function(*columns)
    results: list[Tensor] = []
    start = 0
    for block in zip(*(blocks(column, width) for column in columns), strict=True):
        parts = function(*block)
        results = results or [part.new_empty(len(columns[0]), *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[start : start + len(part)] = part
        start += len(block[0])
    return results


def _group_limits() -> Iterator[int]:
    """Of this process's control groups and all above them, as Slurm limits the job's group."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # Versions 1 and 2
        own = Path(path.lstrip("/"))
        for file in (CGROUPS / controllers / group / name for group in (own, *own.parents)):
            if file.exists() and (limit := file.read_text().strip()) != "max":
                yield int(limit)


def _total(device: torch.device | str) -> int:
    return torch.cuda.get_device_properties(device).total_memory
