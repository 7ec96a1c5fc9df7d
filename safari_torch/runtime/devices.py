"""Which device a job runs on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from safari_torch.runtime.errors import SettingError, require


def resolve_device(name: str | torch.device) -> torch.device:
    """`auto` is the GPU where there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise SettingError(f"device must be auto, cpu or cuda, not {name!r}") from error
    why = "; Apple's GPUs lack the float64 that the posterior needs" * (device.type == "mps")
    require(device.type in ("cpu", "cuda"), f"device must be auto, cpu or cuda, not {name}{why}")
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        found = f"only {count}, numbered from 0" if count else "no GPU here"
        require((device.index or 0) < count, f"device={name}, but PyTorch finds {found}")
    return device


@contextmanager
def without_subnormals() -> Iterator[None]:
    """Round the tiniest numbers to 0 in this thread. Decaying averages fill up with them, and an
    Intel processor then multiplies several times more slowly."""
    was_flushing = not torch.full((), 1e-30, dtype=torch.float32, device="cpu") * 1e-10
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
