"""How well the log's own policy can be learned from the log."""

import torch
from torch import Tensor

from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.features import Described


def narrowness(described: Described) -> float:
    """The share of the logged actions' entropy that the clone explains."""
    taken = described.experience.by_cell(described.experience.acted.float())
    entropy = torch.special.entr(taken.sum((0, 1, 2)) / taken.sum()).sum()
    surprise = -(taken * described.log_prior[:-1]).sum() / taken.sum()
    return float((1 - surprise / entropy).nan_to_num(0).clamp(0, 1))


def has_habits(described: Described) -> bool:
    """Whether agents repeat their own actions clearly more often than the clone expects."""
    acted, cells = described.experience.acted, described.experience.cells
    pairs, taken = acted[1:] & acted[:-1], cells % described.experience.n_actions
    chances, slots = described.log_prior[:-1].exp().flatten(2), cells - taken

    def surplus(earlier: Tensor) -> Tensor:
        expected = chances[1:].gather(2, slots[1:] + earlier)
        return ((taken[1:] == earlier).float() - expected)[pairs].mean()

    # What all agents follow together, such as a roll-out, is the period's doing.
    together = surplus(taken[:-1].roll(1, 2)).relu() * (taken.shape[2] > 1)
    return bool(surplus(taken[:-1]) - together > CONSTANTS.habit + 2 / pairs.sum().sqrt())
