"""Where actions lead, as weights on logged moves: a conditional mean embedding."""

import torch
from torch import Tensor


class Flow:
    """`E[f(next) | φ, a] ≈ Σ_j φᵀ G_a⁻¹ φ_j · f(next_j)`, over the moves j that took action a.

    Args:
        features: `[P, D]`, of the states that P moves start from.
        actions: `[P]`, below `count`.
    """

    def __init__(self, features: Tensor, actions: Tensor, count: int) -> None:
        self.actions, self.count, self.lifts = actions, count, torch.zeros_like(features)
        for action in actions.unique():
            rows = features[actions == action].double()
            gram = rows.T @ rows + torch.eye(rows.shape[1], device=rows.device)
            self.lifts[actions == action] = torch.linalg.solve(gram, rows.T).T.to(features)

    def ahead(self, values: Tensor) -> Tensor:
        """`[P] -> [actions, D]`: the weights that predict `values` after each action."""
        weights = self.lifts.new_zeros(self.count, self.lifts.shape[1])
        return weights.index_add_(0, self.actions, self.lifts * values[:, None])

    def onwards(self, sums: Tensor) -> Tensor:
        """`[actions, D] -> [P]`: where agents go whose features have these `sums` by action."""
        return (self.lifts * sums[self.actions]).sum(1).relu()
