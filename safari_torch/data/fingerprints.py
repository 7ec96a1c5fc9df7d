"""Recognising the steps of a log again, without keeping them."""

import torch
from torch import Tensor

from safari_torch.data.checks import by_frames
from safari_torch.data.trajectories import Trajectories

MOST_KEPT = 1 << 17
# Where more of a log's own steps than this repeat, a match with another log may be chance.
REPEATED_SHARE = 0.01
MULTIPLIER = 0x2545F4914F6CDD1D


def fingerprints(log: Trajectories) -> Tensor:
    """A 64-bit hash of the whole log, then of each step where steps can be told apart."""
    # The hash of one agent's step could be undone, or matched by guessing its record.
    hashes = _hashes(log)
    whole, shared = hashes[log.active].sum() * (log.heads.sum() > 1), hashes[log.heads > 1]
    distinct = shared.unique()
    telling = len(distinct) >= (1 - REPEATED_SHARE) * len(shared)
    return torch.cat([whole[None], distinct[: MOST_KEPT * telling]])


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

    def hashed(states: Tensor, actions: Tensor, acted: Tensor) -> Tensor:
        mixed = _mix(acted.cumsum(-1)) + (0 if log.has_amounts else actions)
        if log.has_amounts:
            states = torch.cat([states, actions], -1)
        for column in (states.float() + 0).view(torch.int32).unbind(-1):
            mixed = _mix(mixed).add_(column)
        return (_mix(mixed) * acted).sum(-1)

    return by_frames(hashed, log.observations[:, : log.n_steps], log.actions, log.acted)


def _mix(values: Tensor) -> Tensor:
    return values.mul_(MULTIPLIER).bitwise_xor_(values >> 29)
