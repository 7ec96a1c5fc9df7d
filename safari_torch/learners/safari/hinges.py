"""Learning a convex cost of the team's embedding."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from safari_torch.embeddings.layers import Dense, step_basis
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.training.descent import Schedule, train
from safari_torch.runtime.monitor import Monitor


class Hinges(nn.Module):
    """`linear(m, the critic's fit) + level[step] - Σ_k size_k · softplus(u_k·m + kink_k[step])`."""

    basis: Tensor

    def __init__(self, inputs: int, steps: int, generator: torch.Generator) -> None:
        super().__init__()
        count = CONSTANTS.width // 2
        self.loads = Dense.new(inputs - 1, count, generator, gain=inputs**0.5 / 2)
        self.linear = Dense.new(inputs, 1, generator, gain=0.0)
        self.register_buffer("basis", step_basis(steps, generator.device))
        self.kinks = nn.Parameter(self.basis.new_zeros(self.basis.shape[1], count))
        self.levels = nn.Parameter(self.basis.new_zeros(self.basis.shape[1]))
        self.sizes = nn.Parameter(self.basis.new_full((count,), -3.0))

    def forward(self, inputs: Tensor, steps: Tensor) -> Tensor:
        basis = self.basis[steps]
        hinges = softplus(self.loads(inputs[:, :-1]) + basis @ self.kinks)
        return self.linear(inputs)[:, 0] + basis @ self.levels - hinges @ self.sizes.exp()

    def bends(self, inputs: Tensor, steps: Tensor) -> Tensor:
        """What the hinges cost beyond their best straight line at each step."""
        loads = self.loads(inputs[:, :-1]) + self.basis[steps] @ self.kinks
        sums, rows = loads.new_zeros(len(self.basis), loads.shape[1]), steps.bincount()[steps, None]
        value, slope, centre = (
            sums.index_add(0, steps, x)[steps] / rows
            for x in (softplus(loads), loads.sigmoid(), loads)
        )
        return (softplus(loads) - value - slope * (loads - centre)) @ self.sizes.exp()


def fit_hinges(
    inputs: Tensor,
    steps: Tensor,
    wanted: Tensor,
    held: Tensor,
    horizon: int,
    generator: torch.Generator,
) -> Hinges | None:
    """Hinges for `wanted` `[teams]`, if their bends clearly help on the teams that are `held`."""
    rows, size = (~held).nonzero()[:, 0], (CONSTANTS.batch // 4,)

    def loss(model: Hinges, at: Tensor) -> Tensor:
        return (model(inputs[at], steps[at]) - wanted[at]).square().mean()

    def drawn() -> Tensor:
        return rows[torch.randint(len(rows), size, generator=generator, device=rows.device)]

    model = train(
        Hinges(inputs.shape[1], horizon, generator),
        lambda model, _: loss(model, drawn()),
        lambda model: float(loss(model, held)),
        Schedule("crowding", min(CONSTANTS.updates // 2, len(rows)), 2 * CONSTANTS.rate, 0.01),
        Monitor(),
        generator,
    )
    missed = model(inputs, steps) - wanted
    # Kinks that move with the step can also fit slopes that do, which is no crowding.
    for plain in (wanted[held], (missed + model.bends(inputs, steps))[held]):
        gains = plain.square() - missed[held].square()
        surely = gains.mean() - CONSTANTS.caution * gains.std() / len(gains) ** 0.5
        if not surely > CONSTANTS.clearly * wanted[held].square().mean():
            return None
    return model
