"""The network over one agent's own state, its crowd and its neighbours."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from safari_torch.parts import Part

PAIR_WIDTH = 32
STEP_KNOTS = 64


class Inputs(NamedTuple):
    """What N agents see. A part that is not used has size 0 on its second axis."""

    own: Tensor  # [N, d]
    crowd: Tensor  # [N, m]
    offsets: Tensor  # [N, k, d], from the agent's state to each neighbour's


class Dense(Part):
    weight: Tensor
    bias: Tensor

    @classmethod
    def new(cls, inputs: int, outputs: int, generator: torch.Generator, gain: float = 1) -> Dense:
        """Uniform weights within `gain / √inputs`, on the generator's device."""
        draws = torch.empty(outputs, inputs + 1, dtype=torch.float32, device=generator.device)
        draws = draws.uniform_(-1, 1, generator=generator) * gain / max(inputs, 1) ** 0.5
        weight, bias = draws[:, 1:].clone(), draws[:, 0].clone()
        return cls(weight=nn.Parameter(weight.contiguous()), bias=nn.Parameter(bias))

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class Trunk(Part):
    """Features of (own state, mean field), invariant to the order of the other agents.

    Neighbours enter through a learned function of each pair, pooled by its maximum, which does
    not dilute as the population grows.
    """

    pair_layers: list[Dense]  # Own state, offset, and their mix; empty without neighbours.
    layers: list[Dense]

    @classmethod
    def new(
        cls, example: Inputs, widths: list[int], generator: torch.Generator, extra: int = 0
    ) -> Trunk:
        """A trunk for inputs shaped like `example`, plus `extra` further columns."""
        size = example.own.shape[1]
        sources = (size, size, PAIR_WIDTH) if example.offsets.shape[1] else ()
        first = size + example.crowd.shape[1] + (PAIR_WIDTH + size) * bool(sources) + extra
        return cls(
            pair_layers=[Dense.new(source, PAIR_WIDTH, generator) for source in sources],
            layers=[Dense.new(*shape, generator) for shape in pairwise([first, *widths])],
        )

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


def step_basis(steps: int, device: torch.device) -> Tensor:
    """`[steps, functions of the step]`: hats, a trend, and nearness to the end."""
    knots = min(steps, STEP_KNOTS)
    places = torch.linspace(0, 1, steps, dtype=torch.float32, device=device)[:, None]
    hats = 1 - (places * (knots - 1) - torch.arange(knots, device=device)).abs()
    return torch.cat([hats.clamp_min(0), 2 * places - 1, places**8], 1)


class StepReadout(Part):
    """A linear readout whose weights may change with the step: `W·((h + 1) ⊙ g_step + h)`.

    The features themselves never see the step, so one regression can serve all steps.
    """

    basis: Tensor  # [steps, functions of the step]
    gates: Tensor  # [functions of the step, width]
    readout: Dense

    @classmethod
    def new(cls, width: int, outputs: int, steps: int, generator: torch.Generator) -> StepReadout:
        basis = step_basis(steps, generator.device)
        return cls(
            basis=basis,
            gates=nn.Parameter(basis.new_zeros(basis.shape[1], width)),
            readout=Dense.new(width, outputs, generator, gain=0.1),
        )

    def forward(self, hidden: Tensor, steps: Tensor | None) -> Tensor:
        """`[N, width]` at `steps` `[N]` gives `[N, outputs]`; `None` ignores the step."""
        if steps is None or len(self.basis) == 1:
            return self.readout(hidden)
        gates = (self.basis @ self.gates).index_select(0, steps)
        return self.readout(torch.addcmul(hidden, hidden + 1, gates))


class Network(Part):
    trunk: Trunk
    readout: StepReadout

    @classmethod
    def new(
        cls,
        example: Inputs,
        widths: list[int],
        outputs: int,
        steps: int,
        generator: torch.Generator,
        extra: int = 0,
    ) -> Network:
        return cls(
            trunk=Trunk.new(example, widths, generator, extra),
            readout=StepReadout.new(widths[-1], outputs, steps, generator),
        )

    def forward(self, inputs: Inputs, steps: Tensor | None, *extra: Tensor) -> Tensor:
        return self.readout(self.trunk(inputs, *extra), steps)
