"""A distribution of amounts that can have several modes: a mixture of Gaussians."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.amounts import AmountKernel, AmountScale

MODES = 3
LEAST_REACH = 2 * math.log(MODES)  # The likeliest mode's own mean is never more remote.
# Scaled amounts are never taken to be surer than this, or than this share of a whole step.
LEAST_SPREAD, LEAST_STEP = 0.01, 0.3


def least_spreads(scale: AmountScale) -> Tensor:
    """`[k]`."""
    return (LEAST_STEP * scale.strides).clamp_min(LEAST_SPREAD)


class Modes(NamedTuple):
    """Of k scaled amounts in N states. States are the last axis, over which sums are fastest.

    Methods take G amounts for each state, `[k, G, N]`, and give `[G, N]`.
    """

    log_weights: Tensor  # [modes, 1, N]
    means: Tensor  # [modes, k, 1, N]
    spreads: Tensor

    @staticmethod
    def outputs(count: int) -> int:
        """How many numbers describe `count` amounts."""
        return MODES * (1 + 2 * count)

    @classmethod
    def of(cls, outputs: Tensor, scale: AmountScale) -> Modes:
        """From a network's `outputs` `[N, ·]`. At 0, the modes lie apart and cover the range."""
        count, parts = len(scale.low), outputs.T.contiguous().unflatten(0, (MODES, -1))[:, :, None]
        apart = torch.linspace(-0.3, 0.3, MODES, device=outputs.device).view(-1, 1, 1, 1)
        return cls(
            parts[:, 0].log_softmax(0),
            parts[:, 1 : 1 + count] / 2 + apart,
            (parts[:, 1 + count :] - 1).clamp_max(1).exp() + least_spreads(scale)[:, None, None],
        )

    def judge(self, amounts: Tensor) -> tuple[Tensor, Tensor]:
        """The log density, less a constant, and how remote the amounts are from every mode.

        Remoteness is `z² - 2·log weight` of the nearest mode, for the amount with the largest z.
        """
        squares = ((amounts - self.means) / self.spreads).square()
        heights = self.log_weights - self.spreads.log().sum(1)
        remoteness = (squares.amax(1) - 2 * self.log_weights).amin(0)
        return (heights - squares.sum(1) / 2).logsumexp(0), remoteness

    def hull(self, reach: Tensor | float) -> tuple[Tensor, Tensor]:
        """`[k, 1, N]` twice: the least and the most of the amounts no more remote than `reach`."""
        room = (reach + 2 * self.log_weights)[:, None]
        margins = (self.spreads * room.relu().sqrt()).where(room > 0, -1e3)
        return (self.means - margins).amin(0), (self.means + margins).amax(0)

    def usual(self, kernel: AmountKernel) -> Tensor:
        """`[T, 1, N]`: the mean of the kernel's plain functions."""
        plain = kernel.plain(self.means.transpose(0, 1), self.spreads.square().transpose(0, 1))
        return (plain * self.log_weights.exp()).sum(1)

    def around(self, offsets: Tensor) -> Tensor:
        """`[k, modes · G, N]`: each mode's mean plus `offsets` `[k, G]` of its deviations."""
        return (self.means + self.spreads * offsets[..., None]).transpose(0, 1).flatten(1, 2)

    def likeliest(self) -> Tensor:
        """`[N, k]`: the mean at which the density is highest."""
        centres = self.means[:, :, 0].transpose(0, 1)
        return best_of(centres, self.judge(centres)[0]).T


def best_of(amounts: Tensor, preference: Tensor) -> Tensor:
    """`[k, G, N]` and `[G, N]` give `[k, N]`."""
    return amounts.gather(1, preference.max(0, keepdim=True).indices.expand_as(amounts[:, :1]))[
        :, 0
    ]
