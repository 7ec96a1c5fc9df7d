"""Reduced-rank ridge regression, whose two halves of the rows judge each other."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

GROUPS, RIDGES = 16, (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


def directions(inputs: Tensor, targets: Tensor, groups: Tensor, most: int) -> tuple[Tensor, ...]:
    """The R ≤ `most` directions in `inputs` `[N, K]` that best predict `targets` `[N, T]`.

    Args:
        groups: `[N]`, below `GROUPS`, which are independent. The even ones are one half.

    Returns:
        Their weights `[K, R]`, each one's fall in the held-out squared error, and its deviation.
    """
    halves = [(inputs[x], targets[x], groups[x]) for x in (groups % 2 == 0, groups % 2 == 1)]
    sums = [(x.T @ x, x.T @ y) for x, y, _ in halves]
    identity = len(inputs) / 2 * torch.eye(inputs.shape[1], device=inputs.device)

    def solved(gram: Tensor, moment: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        weights = torch.linalg.solve(gram + ridge * identity, moment)
        turns = torch.linalg.eigh(moment.T @ weights)[1].flip(1)[:, :most]
        return weights @ turns, turns

    def gains(ridge: float, fold: int) -> Tensor:
        """`[GROUPS, R]`."""
        (x, y, owners), (weights, turns) = halves[fold], solved(*sums[1 - fold], ridge)
        guesses = x @ weights
        return one_hot(owners, GROUPS).T.to(x) @ (guesses * (2 * y @ turns - guesses))

    tried = {ridge: (gains(ridge, 0) + gains(ridge, 1)) / len(inputs) for ridge in RIDGES}
    ridge = max(tried, key=lambda x: float(tried[x].sum(0).relu().sum()))
    gram, moment = (first + second for first, second in zip(*sums, strict=True))
    return solved(gram, moment, ridge)[0], tried[ridge].sum(0), tried[ridge].std(0) * GROUPS**0.5
