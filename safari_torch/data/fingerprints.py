"""Recognising the steps of a log again, without keeping them."""

import torch
from torch import Tensor

from safari_torch.data.trajectories import Trajectories

VALUES_PER_BLOCK = 1 << 20
MOST_KEPT = 1 << 17
# Where more of a log's own steps than this repeat, a match with another log may be chance.
REPEATED_SHARE = 0.01
MULTIPLIER = 0x2545F4914F6CDD1D


def fingerprints(log: Trajectories) -> Tensor:
    """A 64-bit hash of the whole log, then of each step where steps can be told apart."""
    hashes = _hashes(log)[log.active]
    distinct = hashes.unique()
    telling = len(distinct) >= (1 - REPEATED_SHARE) * len(hashes)
    return torch.cat([hashes.sum()[None], distinct[: MOST_KEPT * telling]])


def seen_steps(log: Trajectories, known: Tensor) -> Tensor:
    """`[E, T]`: the steps of `log` that may be among those behind the `known` fingerprints."""
    hashes, known = _hashes(log), known.to(log.device)
    if hashes[log.active].sum() == known[0]:
        return log.active
    seen = torch.isin(hashes, known[1:]) & log.active
    if len(known) > MOST_KEPT and seen.any():
        # Only a sample was kept, so all that lies between its matches counts too.
        flat = seen.flatten() if log.ongoing else seen.any(1)
        between = (flat.cumsum(0) > 0) & (flat.flip(0).cumsum(0).flip(0) > 0)
        return between.view(len(log), -1) & log.active
    return seen


def _hashes(log: Trajectories) -> Tensor:
    """`[E, T]`, from the states and actions of those who act, in their order."""
    steps = max(1, VALUES_PER_BLOCK // log.observations[0, 0].numel())
    episodes = max(1, steps // log.n_steps)
    hashes = log.actions.new_zeros(log.active.shape)
    for first in range(0, len(log), episodes):
        for start in range(0, log.n_steps, steps):
            at = slice(first, first + episodes), slice(start, min(start + steps, log.n_steps))
            acted, mixed = log.acted[at], _mix(log.acted[at].cumsum(-1)) + log.actions[at]
            for column in (log.observations[at].float() + 0).view(torch.int32).unbind(-1):
                mixed = _mix(mixed) + column
            hashes[at] = (_mix(mixed) * acted).sum(-1)
    return hashes


def _mix(values: Tensor) -> Tensor:
    values = values * MULTIPLIER
    return values ^ (values >> 29)
