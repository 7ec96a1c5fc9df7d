"""Plain ridge regression, where no uncertainty is needed."""

import torch
from torch import Tensor


def least_squares(inputs: Tensor, targets: Tensor) -> Tensor:
    """`[N, D]` and `[N, T]` give the weights `[D, T]`, with a ridge of one row."""
    gram = inputs.T @ inputs + torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(gram, inputs.T @ targets)
