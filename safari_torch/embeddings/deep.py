"""The deep kernel: a network over what an agent sees, and the critic's features."""

from itertools import pairwise

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.encoder import Inputs, Projection
from safari_torch.embeddings.finite import FiniteMeanEmbedding
from safari_torch.embeddings.kernels import make_kernel
from safari_torch.embeddings.layers import Dense
from safari_torch.runtime.parts import Part

CROWD_KIND, LAST_KIND = 3, 4  # Among the blocks of `Features`


class Trunk(Part, tag="trunk"):
    """Features of an agent among its neighbours, and then of that agent in its crowd.

    Neighbours enter through a learned function of each pair, pooled by its maximum, which
    does not dilute as the population grows. The last layer passes through GPyTorch's normalised
    linear kernel, so `k(ω, ω) = 1` however strange ω is.
    """

    pairs: list[Dense]  # Own state, offset, their mix, and from the pool; empty without neighbours
    layers: list[Dense]
    kernel: Kernel
    in_crowd: list[Dense]  # From the agent, from the crowd, and their mix

    @classmethod
    def new(cls, example: Inputs, width: int, crowd: int, generator: torch.Generator) -> Trunk:
        """A trunk for inputs shaped like `example`, with `width + width // 2` outputs.

        It reads at most `crowd` numbers of the crowd's summary.
        """
        size, half, (neighbours, shown) = (
            example.own.shape[-1],
            width // 2,
            example.offsets.shape[-2:],
        )
        shapes = {
            "pairs": [(size, half), (shown, half), (half, half), (half, width)] * bool(neighbours),
            "layers": pairwise([size, width, width, width - 1]),
            "in_crowd": [(width, half), (min(crowd, example.crowd.shape[-1]), half), (half, half)],
        }
        layers = {k: [Dense.new(*shape, generator) for shape in v] for k, v in shapes.items()}
        return cls(**layers, kernel=make_kernel("linear").float().to(generator.device))

    def forward(self, inputs: Inputs) -> Tensor:
        """`[..., n, outputs]`."""
        first, second, last = self.layers
        hidden = first(inputs.own)
        if self.pairs:
            hidden = hidden + self.from_neighbours(inputs)
        hidden = self.kernel.features(last(second(hidden.relu_()).relu_()).relu_())
        hidden = hidden * hidden.shape[-1] ** 0.5 / 2
        agent, crowd, mix = self.in_crowd
        both = agent(hidden)
        if crowd.weight.shape[1]:
            both = both + crowd(inputs.crowd[..., None, : crowd.weight.shape[1]])
        return torch.cat([hidden, mix(both.relu_()).tanh()], -1)

    def from_neighbours(self, inputs: Inputs) -> Tensor:
        own, offset, mix, pooled = self.pairs
        # Neighbour-major, so that pooling runs over whole contiguous blocks.
        pairs = offset(inputs.offsets.movedim(-2, 0).contiguous()) + own(inputs.own)
        return pooled(mix(pairs.relu_()).amax(0))

    def without_crowd(self, sample: Inputs) -> Trunk:
        """This trunk, with the crowd's part fixed at its mean over `sample`."""
        agent, crowd, mix = self.in_crowd
        bias = crowd(sample.crowd[..., : crowd.weight.shape[1]]).mean(0)
        return self.but(
            in_crowd=[agent.but(bias=agent.bias + bias), crowd.but(weight=crowd.weight[:, :0]), mix]
        )

    def without_neighbours(self, sample: Inputs) -> Trunk:
        """This trunk, with the neighbours' part fixed at its mean over `sample`."""
        if not self.pairs:
            return self
        first, *rest = self.layers
        bias = first.bias + self.from_neighbours(sample).flatten(0, -2).mean(0)
        return self.but(pairs=[], layers=[first.but(bias=bias), *rest])


class Features(Part, tag="features"):
    """`φ(ω)`: a constant, then blocks that each have their own variance in the posterior.

    The blocks are linear in the state, a GPyTorch kernel on it, the crowd times the state, and
    the trunk without its crowd, whose learned features would unsettle the backups.
    `order` puts every block's strongest features first, so that any
    prefix is a good summary.
    """

    blocks: list[Projection]
    order: Tensor

    def forward(self, embedding: FiniteMeanEmbedding, inputs: Inputs, hidden: Tensor) -> Tensor:
        """`[..., n, D]`."""
        raw = raw_blocks(embedding, self.blocks[0], inputs, hidden)
        parts = [block(part) for block, part in zip(self.blocks, raw, strict=False)]
        return pad(torch.cat(parts, -1)[..., self.order], (1, 0), value=1.0)

    @property
    def kinds(self) -> Tensor:
        """`[D]`: each feature's block, from 1; 0 for the constant."""
        sizes = self.order.new_tensor([block.axes.shape[1] for block in self.blocks])
        return pad(torch.repeat_interleave(sizes)[self.order] + 1, (1, 0))


def raw_blocks(
    embedding: FiniteMeanEmbedding, linear: Projection, inputs: Inputs, hidden: Tensor
) -> list[Tensor]:
    """Each block `[..., n, ·]`, before its projection."""
    kernel = embedding.features(inputs.own.double()).float()
    leading = pad(linear(inputs.own)[..., :7], (1, 0), value=1.0)
    crowd = (leading[..., None] * inputs.crowd[..., None, None, :8]).flatten(-2)
    return [inputs.own, kernel, crowd, hidden[..., : hidden.shape[-1] * 2 // 3]]
