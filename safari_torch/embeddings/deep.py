"""The features that the default learner's closed-form head regresses on."""

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.finite import blur, choose_landmarks
from safari_torch.embeddings.kernels import pairwise
from safari_torch.parts import Part

# Logged states keep a little unexplained variance too; only what exceeds it counts as novel.
FAMILIAR_QUANTILE = 0.99
CROWD_LENGTHSCALE = 1.5
SMALLEST_SPREAD = 0.01


class MetaStateFeatures(Part):
    """Nyström features of `k(s, t) · exp(-|m - m'|² / 2ℓ²)`, for own states and crowd summaries."""

    kernel: Kernel
    own: Tensor  # [landmarks, d]
    crowd: Tensor  # [landmarks, summary]
    crowd_scale: float
    whitener: Tensor
    familiar: float

    @classmethod
    def fit(cls, kernel: Kernel, own: Tensor, crowd: Tensor, count: int) -> MetaStateFeatures:
        """Choose at most `count` landmarks near a sample of logged meta states."""
        own, crowd = own.double(), crowd.double()
        spread = float(crowd.var(0, correction=0).sum().sqrt()) if crowd.shape[1] else 0.0
        scale = CROWD_LENGTHSCALE * spread or 1.0

        # The spread of own states is about √d, and should count as much as the crowd's.
        weight = own.shape[1] ** 0.5
        pool = blur(torch.cat([own, weight * crowd / scale], 1))
        owns, crowds = pool[:, : own.shape[1]], pool[:, own.shape[1] :] / weight

        def column(at: int) -> Tensor:
            return _product(kernel, owns, crowds, owns[[at]], crowds[[at]])[:, 0]

        picks, whitener = choose_landmarks(kernel(owns, diag=True), column, count)
        fitted = cls(
            kernel=kernel,
            own=owns[picks],
            crowd=crowds[picks],
            crowd_scale=scale,
            whitener=whitener,
            familiar=0.0,
        )
        return fitted.but(familiar=float(fitted(own, crowd)[1].quantile(FAMILIAR_QUANTILE)))

    def forward(self, own: Tensor, crowd: Tensor) -> tuple[Tensor, Tensor]:
        """Features `[N, landmarks]`, and the share of prior variance `[N]` that is novel."""
        own, crowd = own.double(), crowd.double() / self.crowd_scale
        features = _product(self.kernel, own, crowd, self.own, self.crowd) @ self.whitener
        prior = self.kernel(own, diag=True).clamp_min(1e-30)
        missed = 1 - features.square().sum(-1) / prior
        return features.float(), (missed - self.familiar).clamp_min(0).float()


def _product(kernel: Kernel, own: Tensor, crowd: Tensor, owns: Tensor, crowds: Tensor) -> Tensor:
    # Landmarks first: GPyTorch centres on its first argument, which must not vary with a batch.
    values = pairwise(kernel, owns, own).T
    if not crowd.shape[1]:
        return values
    distances = (
        crowd.square().sum(-1, keepdim=True) - 2 * crowd @ crowds.T + crowds.square().sum(-1)
    )
    return values * (-distances / 2).exp()


class DeepFeatures(Part):
    """Features of `K = <h(ω), h(ω')> + k(ω, ω') + 1`, each term scaled to about the same size.

    `h` is a network's last hidden layer, and `k` the GPyTorch kernel on the raw meta state. The
    network can map a strange state onto familiar features; `k` cannot, so Γ still grows there.
    """

    fixed: MetaStateFeatures
    learned: bool
    centre: Tensor
    rotation: Tensor

    @classmethod
    def fit(
        cls, fixed: MetaStateFeatures, own: Tensor, crowd: Tensor, hidden: Tensor | None
    ) -> DeepFeatures:
        """Centre and scale on a sample. Without `hidden`, the kernel is the fixed one alone."""
        parts = [fixed(own, crowd)[0], *([] if hidden is None else [hidden])]
        spreads = [part.var(0, correction=0).sum().sqrt().expand(part.shape[1]) for part in parts]
        scale = 1 / torch.cat(spreads).clamp_min(SMALLEST_SPREAD)
        features = torch.cat(parts, 1)
        scaled = ((features - features.mean(0)) * scale).double()
        axes = torch.linalg.eigh(scaled.T @ scaled)[1].flip(1).float()
        return cls(
            fixed=fixed,
            learned=hidden is not None,
            centre=features.mean(0),
            rotation=scale[:, None] * axes,
        )

    def forward(self, own: Tensor, crowd: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Features `[N, D]` and the novel variance `[N]`.

        The first feature is 1, and the rest fall in variance, so any prefix is a good summary.
        """
        features, novelty = self.fixed(own, crowd)
        if self.learned:
            features = torch.cat([features, hidden], 1)
        return pad((features - self.centre) @ self.rotation, (1, 0), value=1.0), novelty
