"""Independent random streams from one seed."""

import hashlib

import torch


def derive_seed(seed: int, purpose: str) -> int:
    """A 31-bit seed for one purpose, so that no draw shifts another purpose's draws."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:4]) >> 1


def stream(seed: int, purpose: str, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator seeded by `derive_seed`."""
    return torch.Generator(device).manual_seed(derive_seed(seed, purpose))


def draw(probabilities: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    """Sample an index from each row: `[..., choices] -> [...]`. Rows need not sum to 1."""
    device = probabilities.device if generator is None else generator.device
    cumulative = probabilities.cumsum(-1)
    uniform = torch.rand(
        (*cumulative.shape[:-1], 1), generator=generator, dtype=cumulative.dtype, device=device
    )
    # The threshold lies in (0, total], so a choice of probability 0 is never drawn.
    threshold = (1 - uniform.to(cumulative.device)) * cumulative[..., -1:]
    return (cumulative < threshold).sum(-1)
