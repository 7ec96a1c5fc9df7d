"""What a kernel and a log measure up to: Assumptions 2 to 4, and Lemma 3."""

import math
from collections.abc import Sequence

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safari_torch.embeddings.kernels import pairwise
from safari_torch.policies.exact import ExactPlan, ExactStep


def spectrum(step: ExactStep) -> Tensor:
    """`[N]`: the eigenvalues of `K_h / N`, largest first, which estimate the operator's."""
    values = torch.cat([torch.linalg.svdvals(p.factor).square() - p.ridge for p in step.posteriors])
    return values.clamp_min(0).sort(descending=True).values / max(1, len(values))


def effective_dimension(policy: ExactPlan) -> float:
    """`max_h log det(I + K_h/λ)`."""
    return max(sum(p.effective_dimension() for p in step.posteriors) for step in policy.steps)


def coverage_constant(policy: ExactPlan, dimension: int) -> float:
    """Assumption 4's `c_min`, for embeddings that span `dimension` dimensions.

    It is the smallest eigenvalue of the log's `E[μ ⊗ μ]` on that span, at the worst step.
    """
    spectra = map(spectrum, policy.steps)
    return min(
        float(values[dimension - 1]) if len(values) >= dimension else 0.0 for values in spectra
    )


def embedding_errors(
    kernel: Kernel,
    crowd: Tensor,
    agents: Sequence[int],
    generator: torch.Generator,
    draws: int = 200,
) -> Tensor:
    """`[len(agents), draws]`: `|μ(sample) - μ(crowd)|`, for samples of `crowd` `[size, d]`."""
    gram, errors = pairwise(kernel, crowd, crowd), []
    for count in agents:
        picks = torch.randint(len(crowd), (draws, count), generator=generator, device=crowd.device)
        weights = gram.new_full((draws, len(crowd)), -1 / len(crowd))
        weights.scatter_add_(1, picks, gram.new_full(picks.shape, 1 / count))
        errors.append((weights @ gram * weights).sum(1).clamp_min(0).sqrt())
    return torch.stack(errors)


def embedding_bound(agents: int, delta: float = 0.05) -> float:
    """Lemma 3's `√(2/m) + √(2·log(1/δ)/m)`."""
    return math.sqrt(2 / agents) + math.sqrt(2 * math.log(1 / delta) / agents)
