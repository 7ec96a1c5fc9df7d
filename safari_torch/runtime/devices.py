"""Which device a job runs on."""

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
    require(
        device.type != "cuda" or torch.cuda.is_available(),
        f"device={name}, but PyTorch finds no GPU here",
    )
    return device
