"""A short summary of a population's mean embedding, for a network to read."""

import torch
from torch import Tensor

from safari_torch.parts import Part

COMPONENTS, RANKED, KNOTS = 32, 4, 16
# Spreads below this are rounding noise: states are standardised, and features at most 1.
NOISE = 1e-4
SMALLEST_PILE = 0.01


class CrowdSummary(Part):
    """The leading principal components of the embedding over the log, and their ranks.

    A rank is piecewise linear between logged quantiles, and resolves what the log holds often.
    Where populations pile up at the end of a range, such as at "none infected", a flag says so.
    """

    centre: Tensor  # [embedding]
    projection: Tensor  # [embedding, components]
    knots: Tensor  # [ranked, KNOTS + 1]
    limits: Tensor  # [2, components], the logged range
    piles: Tensor  # Which ends of the ranked components' ranges get a flag

    @classmethod
    def fit(cls, embeddings: Tensor) -> CrowdSummary:
        """From the logged populations' embeddings `[teams, embedding]`, in float64."""
        centre = embeddings.mean(0)
        centred = embeddings - centre
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
        spreads, axes = variances.flip(0).clamp_min(0).sqrt(), axes.flip(1)
        kept = min(COMPONENTS, int((spreads > max(NOISE, 0.01 * float(spreads[0]))).sum()))
        # Half whitened, so that faint components are visible but do not drown the strong.
        projection = axes[:, :kept] / (spreads[:kept] * spreads[0]).sqrt()
        components = centred @ projection
        places = torch.linspace(0, len(centred) - 1, KNOTS + 1, device=centred.device).long()
        limits = torch.stack([components.amin(0), components.amax(0)])
        piled = _at_ends(components, limits).sum(0)
        return cls(
            centre=centre,
            projection=projection,
            knots=components[:, :RANKED].sort(0).values[places].T.contiguous(),
            limits=limits,
            piles=(piled > max(2, SMALLEST_PILE * len(components))).nonzero()[:, 0].clone(),
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        """`[..., embedding] -> [..., summary]`, held within the logged range."""
        components = ((embeddings - self.centre) @ self.projection).clamp(*self.limits)
        starts, gaps = self.knots[:, :-1] + NOISE, self.knots.diff(dim=1) + NOISE
        ranks = ((components[..., :RANKED, None] - starts) / gaps).clamp(0, 1).mean(-1)
        flags = _at_ends(components, self.limits)[..., self.piles]
        return torch.cat([components, 3 * ranks - 1.5, 2 * flags], -1)

    def excess(self, embeddings: Tensor) -> Tensor:
        """`[...]`: the squared distance by which the components leave the logged range."""
        components = (embeddings - self.centre) @ self.projection
        return (components - components.clamp(*self.limits)).square().sum(-1)


def _at_ends(components: Tensor, limits: Tensor) -> Tensor:
    gaps = torch.cat([(components - limit)[..., :RANKED] for limit in limits], -1)
    return (gaps.abs() < NOISE).to(components.dtype)
