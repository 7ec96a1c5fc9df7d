"""A short description of a state, for whatever is learned before the kernel is."""

import torch
from torch import Tensor

from safari_torch.embeddings.scaling import Scaling
from safari_torch.runtime.parts import Part

FARTHEST = 6.0  # Of a derived column, in its deviations


class Sketch(Part, tag="sketch"):
    """A state's linear components, and random Fourier features of them for a kernel."""

    scaling: Scaling
    limits: Tensor  # [2, d]
    axes: Tensor  # [d, p]
    waves: Tensor  # [p + 1, w]; the last row holds the phases.

    def linear(self, states: Tensor) -> Tensor:
        """`[..., d] -> [..., p]`. Further columns are ignored."""
        return self.scaling(states[..., : len(self.axes)]).float().clamp(*self.limits) @ self.axes

    def forward(self, states: Tensor) -> Tensor:
        """`[..., d] -> [..., p + w]`."""
        linear = self.linear(states)
        return torch.cat([linear, (linear @ self.waves[:-1] + self.waves[-1]).cos()], -1)
