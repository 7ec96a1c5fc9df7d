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


def allocate(probabilities: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    """As `draw` for `[..., agents, choices]`, with the counts among like agents rounded.

    Each agent keeps its own chances. Of the n agents in a population with the same chances p,
    either ⌊n·p⌋ or ⌈n·p⌉ get each choice, by systematic sampling.
    """
    flat = probabilities.flatten(0, -2)
    places = torch.arange(len(flat), device=flat.device)
    keys = torch.cat(
        [(places // max(1, probabilities.shape[-2]))[:, None], flat.round(decimals=6)], 1
    )
    _, groups, sizes = keys.unique(dim=0, return_inverse=True, return_counts=True)
    device = flat.device if generator is None else generator.device
    uniform = torch.rand(2, len(flat), generator=generator, dtype=torch.float64, device=device)
    uniform = uniform.to(flat.device)
    ranks = (groups + uniform[0]).argsort().argsort() - (sizes.cumsum(0) - sizes)[groups]
    cumulative = flat.cumsum(-1)
    thresholds = (ranks + 1 - uniform[1, groups]) / sizes[groups] * cumulative[:, -1]
    return (cumulative < thresholds[:, None]).sum(-1).view(probabilities.shape[:-1])
