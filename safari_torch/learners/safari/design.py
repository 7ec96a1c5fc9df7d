"""Which weights a regression has, and which of them share a variance."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.embeddings.amounts import LINEAR, WAVE
from safari_torch.embeddings.deep import CROWD_KIND
from safari_torch.learners.constants import CONSTANTS


class Smooth(NamedTuple):
    """C columns `g_t(a) · φ_f`, where the g are the T terms of a kernel on actions."""

    code: Tensor  # [T, actions]: g is linear in an action's code.
    orders: Tensor  # [T]
    terms: Tensor  # [C], each column's t
    features: Tensor  # [C], and its f

    @classmethod
    def of(cls, code: Tensor, orders: Tensor, features: Sequence[Tensor]) -> Smooth:
        """Each term goes with the `features` of its order."""
        paired = [features[order] for order in orders.tolist()]
        terms = torch.repeat_interleave(orders.new_tensor([len(some) for some in paired]))
        return cls(code, orders, terms, torch.cat([orders[:0], *paired]))


class Design(NamedTuple):
    """`x(ω, a) = (φ, [a = b] · φ[picked], g(a) · φ)`: shared, each label's own, and smooth."""

    kinds: Tensor  # [D], each feature's block
    picked: Tensor
    n_actions: int
    smooth: Smooth
    material: float = CONSTANTS.material

    @property
    def size(self) -> int:
        return len(self.kinds) + self.n_actions * len(self.picked) + len(self.smooth.terms)

    def expand(self, by_action: Tensor) -> Tensor:
        """Sums of φ by action `[..., actions, D]` give sums of x."""
        code, _, terms, features = self.smooth
        smooth = (code.to(by_action) @ by_action)[..., terms, features]
        return torch.cat([by_action.sum(-2), by_action[..., self.picked].flatten(-2), smooth], -1)

    def rows(self, features: Tensor, codes: Tensor) -> Tensor:
        """x, `[N, size]`, from `[N, D]` and `[N, actions]`, where nothing is picked."""
        code, _, terms, columns = self.smooth
        smooth = (code @ codes.T)[terms] * features.T.contiguous()[columns]
        return torch.cat([features.T, smooth]).T

    def collapse(self, weights: Tensor) -> Tensor:
        """Weights of x give weights of φ, `[..., actions, D]`."""
        (code, _, terms, features), size = self.smooth, len(self.kinds)
        shared, own, smooth = weights.tensor_split([size, self.size - len(terms)], -1)
        by_term = weights.new_zeros(*weights.shape[:-1], len(code), size)
        by_term[..., terms, features] = smooth
        shared = shared[..., None, :] + code.T.to(weights) @ by_term
        own = own.unflatten(-1, (self.n_actions, len(self.picked)))
        return shared.index_add(-1, self.picked, own)

    def blocks(self, apart: bool) -> tuple[Tensor, Tensor]:
        """A block `[blocks, x]` for each kind of feature: shared, for all the labels' own, and for
        each order of the smooth ones. The first after the shared is of the actions' plain effects.

        With `apart`, each label and amount has further blocks of its own. Also gives the blocks'
        hurdles: a crowd lasts through its episode, so it can seem to explain the episode's luck.
        """
        kinds, (_, orders, terms, features) = one_hot(self.kinds).T.double(), self.smooth
        own = [kinds[:, self.picked].repeat(1, self.n_actions)]
        own += [torch.block_diag(*[kinds[1:, self.picked]] * self.n_actions)] * apart
        groups = [orders[terms] == order for order in range(WAVE + 1)]
        linear = (orders == LINEAR).nonzero()[:, 0]
        groups += [terms == term for term in linear if apart and len(linear) > 1]
        parts = kinds, torch.cat(own), torch.cat([kinds[:, features] * x for x in groups])
        blocks = torch.block_diag(*(part for part in parts if part.shape[1]))
        columns = torch.cat([self.picked.repeat(self.n_actions), features])
        of_crowd = torch.cat([self.kinds, self.kinds[columns]]) == CROWD_KIND
        return blocks, torch.where(blocks @ of_crowd.double() > 0, self.material, 0.0)
