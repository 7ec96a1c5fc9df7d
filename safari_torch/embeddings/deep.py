"""The deep kernel: a network over what an agent sees, and the critic's features."""

from itertools import pairwise

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.encoder import Inputs, Projection
from safari_torch.embeddings.finite import FiniteMeanEmbedding
from safari_torch.embeddings.layers import Dense
from safari_torch.runtime.parts import Part

CURVED = 4  # Components whose products are features
CROWD_KIND, LAST_KIND = 3, 4  # Among the blocks of `Features`


class Trunk(Part, tag="trunk"):
    """Features of an agent among its neighbours.

    Neighbours enter through a learned function of each pair, pooled by its maximum, which
    does not dilute as the population grows.
    """

    scales: Tensor  # [d], of the agent's own state
    pairs: list[Dense]  # Own state, offset, and their mix; empty without neighbours
    layers: list[Dense]

    @classmethod
    def new(cls, example: Inputs, scales: Tensor, width: int, generator: torch.Generator) -> Trunk:
        """A trunk for inputs shaped like `example`, with `width` outputs."""
        size, (neighbours, shown) = example.own.shape[-1], example.offsets.shape[-2:]
        half = width // 2 * bool(neighbours)
        shapes = {
            "pairs": [(size, half), (shown, half), (half, half)] * bool(neighbours),
            "layers": pairwise([size + half, width, width, width]),
        }
        layers = {k: [Dense.new(*shape, generator) for shape in v] for k, v in shapes.items()}
        return cls(scales=scales, **layers)

    def forward(self, inputs: Inputs) -> Tensor:
        """`[..., n, width]`."""
        hidden = inputs.own * self.scales
        if self.pairs:
            hidden = torch.cat([hidden, self.from_neighbours(inputs)], -1)
        for layer in self.layers:
            hidden = layer(hidden).relu_()
        return hidden

    def from_neighbours(self, inputs: Inputs) -> Tensor:
        own, offset, mix = self.pairs
        # Neighbour-major, so that pooling runs over whole contiguous blocks.
        pairs = offset(inputs.offsets.movedim(-2, 0).contiguous()).add_(
            own(inputs.own * self.scales)
        )
        return mix(pairs.relu_()).amax(0)

    def without_neighbours(self, sample: Inputs) -> Trunk:
        """This trunk, with the neighbours' part fixed at its mean over `sample`."""
        if not self.pairs:
            return self
        first, *rest = self.layers
        own, near = first.weight.tensor_split([sample.own.shape[-1]], 1)
        bias = first.bias + near @ self.from_neighbours(sample).flatten(0, -2).mean(0)
        return self.but(pairs=[], layers=[first.but(weight=own.contiguous(), bias=bias), *rest])


class Features(Part, tag="features"):
    """`φ(ω)`: a constant, then blocks that each have their own variance in the posterior.

    The blocks are linear in the state, a GPyTorch kernel on it, the crowd times the state, and any
    learned features under GPyTorch's normalised linear `kernel`, which bounds them however strange
    ω is. `order` puts every block's strongest features first, so any prefix is a good summary.
    """

    blocks: list[Projection]
    kernel: Kernel
    order: Tensor

    def forward(self, embedding: FiniteMeanEmbedding, inputs: Inputs, hidden: Tensor) -> Tensor:
        """`[..., n, D]`."""
        raw = inputs.own, *self.fixed_blocks(embedding, self.blocks[0], inputs), hidden
        parts = [block(part) for block, part in zip(self.blocks, raw, strict=False)]
        # The kernel's last feature is its constant, which φ already has.
        parts[3:] = [self.kernel.features(x)[..., :-1] * self.kernel.lengthscale for x in parts[3:]]
        return pad(torch.cat(parts, -1)[..., self.order], (1, 0), value=1.0)

    @property
    def kinds(self) -> Tensor:
        """`[D]`: each feature's block, from 1; 0 for the constant."""
        sizes = self.order.new_tensor([block.axes.shape[1] for block in self.blocks])
        return pad(torch.repeat_interleave(sizes)[self.order] + 1, (1, 0))

    @staticmethod
    def fixed_blocks(
        embedding: FiniteMeanEmbedding, linear: Projection, inputs: Inputs
    ) -> tuple[Tensor, Tensor]:
        """The kernel's block and the crowd's, `[..., n, ·]`, before their projections."""
        kernel = embedding.features(inputs.own.double()).float()
        leading = pad(linear(inputs.own)[..., :7], (1, 0), value=1.0)
        crowd = (leading[..., None] * inputs.crowd[..., None, None, :8]).flatten(-2)
        return kernel, crowd


class CurvedFeatures(Features, tag="curved features"):
    """With the products of the state's leading components, and of the crowd's.

    The best amount follows the slope of a value, which a bounded kernel loses in the tails.
    """

    @staticmethod
    def fixed_blocks(
        embedding: FiniteMeanEmbedding, linear: Projection, inputs: Inputs
    ) -> tuple[Tensor, Tensor]:
        kernel, leading = embedding.features(inputs.own.double()).float(), linear(inputs.own)
        crowd = CurvedFeatures.of_crowd(leading, inputs.crowd[..., None, : 2 * CURVED : 2])
        return torch.cat([kernel, products(*[leading[..., :CURVED]] * 2) / 4], -1), crowd

    @staticmethod
    def of_crowd(leading: Tensor, components: Tensor) -> Tensor:
        """The crowd's block, from `[..., n, ·]` and `[..., 1, ·]`. It is smooth in both."""
        shared = components.expand(*leading.shape[:-1], -1)
        return products(pad(torch.cat([leading[..., :7], shared], -1), (1, 0), value=1.0), shared)


def products(first: Tensor, second: Tensor) -> Tensor:
    return (first[..., None] * second[..., None, :]).flatten(-2)
