"""The networks and kernel features of format 1."""

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.kernels import pairwise
from safari_torch.embeddings.layers import Dense, Readout
from safari_torch.policies.format_1.inputs import Inputs
from safari_torch.runtime.parts import Part


class Trunk(Part, tag="1/Trunk"):
    """Features of (own state, mean field), invariant to the order of the other agents.

    Neighbours enter through a learned function of each pair, pooled by its maximum, which does
    not dilute as the population grows.
    """

    pair_layers: list[Dense]  # Own state, offset, and their mix; empty without neighbours.
    layers: list[Dense]

    def forward(self, inputs: Inputs, *extra: Tensor) -> Tensor:
        columns = [inputs.own, inputs.crowd, *extra]
        if self.pair_layers:
            own, offset, mix = self.pair_layers
            # Neighbour-major, so that pooling runs over whole contiguous blocks.
            pairs = offset(inputs.offsets[:, :-1].transpose(0, 1)) + own(inputs.own)
            columns += [mix(pairs.relu_()).amax(0), inputs.offsets[:, -1]]
        hidden = torch.cat(columns, -1)
        for layer in self.layers:
            hidden = layer(hidden).relu_()
        return hidden


class Network(Part, tag="1/Network"):
    trunk: Trunk
    readout: Readout

    def forward(self, inputs: Inputs, steps: Tensor | None, *extra: Tensor) -> Tensor:
        return self.readout(self.trunk(inputs, *extra), steps)


class MetaStateFeatures(Part, tag="1/MetaStateFeatures"):
    """Nyström features of `k(s, t) · exp(-|m - m'|² / 2ℓ²)`, for own states and crowd summaries."""

    kernel: Kernel
    own: Tensor  # [landmarks, d]
    crowd: Tensor  # [landmarks, summary]
    crowd_scale: float
    whitener: Tensor
    familiar: float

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


class DeepFeatures(Part, tag="1/DeepFeatures"):
    """Features of `K = <h(ω), h(ω')> + k(ω, ω') + 1`, each term scaled to about the same size.

    `h` is a network's last hidden layer, and `k` the GPyTorch kernel on the raw meta state. The
    network can map a strange state onto familiar features; `k` cannot, so Γ still grows there.
    """

    fixed: MetaStateFeatures
    learned: bool
    centre: Tensor
    rotation: Tensor

    def forward(self, own: Tensor, crowd: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Features `[N, D]` and the novel variance `[N]`.

        The first feature is 1, and the rest fall in variance, so any prefix is a good summary.
        """
        features, novelty = self.fixed(own, crowd)
        if self.learned:
            features = torch.cat([features, hidden], 1)
        return pad((features - self.centre) @ self.rotation, (1, 0), value=1.0), novelty
