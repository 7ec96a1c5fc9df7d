"""The state of a training loop, as named tensors."""

from typing import Any

import torch

from safari_torch.runtime.monitor import State
from safari_torch.runtime.seeding import derive_seed


def snapshot(parts: dict[str, Any], generator: torch.Generator, *counters: float) -> State:
    """`parts` are modules and optimisers."""
    state = {
        f"{name}/{key}": value
        for name, part in parts.items()
        for key, value in part.state_dict().items()
    }
    numbers = torch.tensor(counters, dtype=torch.float64, device="cpu")
    return state | {"generator": generator.get_state(), "counters": numbers}


def restore(saved: State, parts: dict[str, Any], generator: torch.Generator) -> list[float]:
    """Undo `snapshot`, and return its counters."""
    for name, part in parts.items():
        own = (key for key in saved if key.startswith(f"{name}/"))
        part.load_state_dict({key.partition("/")[2]: saved[key] for key in own})
    if saved["generator"].shape == generator.get_state().shape:
        generator.set_state(saved["generator"])
    else:  # Each kind of device has its own kind of generator.
        generator.manual_seed(derive_seed(generator.initial_seed(), str(saved["counters"][0])))
    return saved["counters"].tolist()
