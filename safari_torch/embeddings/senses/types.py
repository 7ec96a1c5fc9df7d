"""What an agent's type adds to its state, and takes from its choices."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.runtime.parts import Part


class Types(Part, tag="types"):
    """All K types share the state's columns, and each may have a copy that is 0 for the others.

    So a weight is the sum of a shared part and a type's own, and the crowd's mean holds one mean
    for each type. The copy of a last, constant column is the type's flag.
    """

    seen: Tensor  # [K], in the log
    has: Tensor  # [K, d]
    usual: Tensor  # [d], which stands in where a type lacks a column
    allowed: Tensor  # [K, actions], those that the type ever took
    copies: Tensor | None  # [2, C], each one's type and column
    centres: Tensor | None  # [C]

    @property
    def count(self) -> int:
        """Of the columns that it adds."""
        return 0 if self.centres is None else len(self.centres)

    @property
    def flags(self) -> list[int]:
        """Their places in the wider state."""
        width = len(self.usual)
        return (
            []
            if self.copies is None
            else (width + (self.copies[1] == width).nonzero()[:, 0]).tolist()
        )

    def forward(self, states: Tensor, types: Tensor) -> Tensor:
        """`[..., d]` and `[...]` give `[..., d + C]`."""
        states = states.where(self.has[types], self.usual.to(states))
        if self.copies is None or self.centres is None:
            return states
        own = pad(states, (0, 1), value=1.0)[..., self.copies[1]] - self.centres.to(states)
        return torch.cat([states, own.where(types[..., None] == self.copies[0], 0)], -1)
