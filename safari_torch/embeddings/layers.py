"""Layers that draw their weights from a given generator, and store as plain data."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from safari_torch.runtime.parts import Part

STEP_KNOTS = 64
GATE_PACE = 0.2  # A gate sees few rows, so it learns this much more slowly than the rest.


class Dense(Part, tag="dense"):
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


def hats(steps: int, knots: int, device: torch.device) -> Tensor:
    """`[steps, knots]`: weights that interpolate between knots; at most one knot a step."""
    knots = min(steps, knots)
    places = torch.linspace(0, knots - 1, steps, dtype=torch.float32, device=device)[:, None]
    return (1 - (places - torch.arange(knots, device=device)).abs()).clamp_min(0)


def step_basis(steps: int, device: torch.device) -> Tensor:
    """`[steps, functions of the step]`: hats, a trend, and nearness to the end."""
    places = torch.linspace(0, 1, steps, dtype=torch.float32, device=device)[:, None]
    return torch.cat([hats(steps, STEP_KNOTS, device), 2 * places - 1, places**8], 1)


class Readout(Part, tag="readout"):
    """A linear readout whose weights may change with the step and the crowd: `W·(h + (h + 1) ⊙ g)`.

    The gates g are linear in functions of the step and in the crowd's summary. The features
    themselves see neither, so one regression can serve all steps and all crowds.
    """

    basis: Tensor  # [steps, functions of the step]
    gates: Tensor  # [functions of the step + numbers of the crowd, width]
    readout: Dense

    @classmethod
    def new(
        cls, width: int, outputs: int, steps: int, crowd: int, generator: torch.Generator
    ) -> Readout:
        """One that reads the first `crowd` numbers of the crowd's summary."""
        basis = GATE_PACE * step_basis(steps, generator.device)
        return cls(
            basis=basis,
            gates=nn.Parameter(basis.new_zeros(basis.shape[1] + crowd, width)),
            readout=Dense.new(width, outputs, generator, gain=0.1),
        )

    def forward(self, hidden: Tensor, steps: Tensor, crowd: Tensor | None = None) -> Tensor:
        """`[..., width]` gives `[..., outputs]`. `steps` `[...]` and the `crowd` broadcast."""
        count = self.basis.shape[1]
        gates = self.basis[steps.clamp_max(len(self.basis) - 1)] @ self.gates[:count]
        if crowd is not None and len(self.gates) > count:
            gates = gates + GATE_PACE * crowd[..., : len(self.gates) - count] @ self.gates[count:]
        return self.readout(torch.addcmul(gates, hidden, gates + 1))

    def without_crowd(self) -> Readout:
        """As it is in the log's mean crowd."""
        return self.but(gates=self.gates[: self.basis.shape[1]])
