"""Which weights a regression has, and which of them share a variance."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.embeddings.deep import CROWD_KIND
from safari_torch.learners.constants import CONSTANTS


class Design(NamedTuple):
    """`x(ω, a) = (φ, [a = b] · φ[picked])`: weights that all actions share, and each one's own."""

    kinds: Tensor  # [D], each feature's block
    picked: Tensor
    n_actions: int
    material: float = CONSTANTS.material

    @property
    def size(self) -> int:
        return len(self.kinds) + self.n_actions * len(self.picked)

    def expand(self, by_action: Tensor) -> Tensor:
        """Sums of φ by action `[..., actions, D]` give sums of x."""
        return torch.cat([by_action.sum(-2), by_action[..., self.picked].flatten(-2)], -1)

    def collapse(self, weights: Tensor) -> Tensor:
        """Weights of x give weights of φ, `[..., actions, D]`."""
        shared, own = weights.tensor_split([len(self.kinds)], -1)
        shared = shared[..., None, :].expand(*shared.shape[:-1], self.n_actions, -1)
        return shared.index_add(-1, self.picked, own.unflatten(-1, (self.n_actions, -1)))

    def blocks(self, apart: bool) -> tuple[Tensor, Tensor]:
        """A block `[blocks, x]` for each kind of feature: shared, and for all the actions' own.

        With `apart`, each action has further blocks of its own. Also gives the blocks' hurdles: a
        crowd lasts through its episode, so it can seem to explain the episode's luck.
        """
        kinds = one_hot(self.kinds).T.double()
        own = [kinds[:, self.picked].repeat(1, self.n_actions)]
        own += [torch.block_diag(*[kinds[1:, self.picked]] * self.n_actions)] * apart
        blocks = torch.block_diag(kinds, torch.cat(own))
        of_crowd = self.expand((self.kinds == CROWD_KIND).expand(self.n_actions, -1).double())
        return blocks, torch.where(blocks @ of_crowd > 0, self.material, 0.0)
