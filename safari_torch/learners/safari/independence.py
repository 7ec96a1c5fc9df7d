"""Whether anything unseen moves all agents' amounts together."""

import torch
from torch.nn.functional import pad

from safari_torch.embeddings.encoder import Inputs
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.experience import Experience
from safari_torch.posteriors.ridge import least_squares


def acts_alone(experience: Experience, inputs: Inputs) -> bool:
    """Whether what states and agents leave of the amounts averages out as independent noise would.

    The teams' mean amounts then vary by luck alone, and show what agents do to each other.
    """
    assert experience.amounts is not None
    acted, slots = experience.acted, experience.cells[..., None]
    own = inputs.own.unflatten(0, experience.counts.shape[:2])[:-1, ..., : CONSTANTS.width]
    own, amounts = (x.take_along_dim(slots, 2)[acted].double() for x in (own, experience.amounts))
    terms = pad(torch.cat([own, own.square()], 1), (1, 0), value=1.0)
    left = amounts.new_zeros(*acted.shape, amounts.shape[1])
    left[acted] = amounts - terms @ least_squares(terms, amounts)
    left = (left - left.sum(0) / acted.sum(0).clamp_min(1)[..., None]) * acted[..., None]
    chance = CONSTANTS.caution * (2 / experience.active.sum()).sqrt()
    return bool(
        (left.sum(2).square().sum((0, 1)) <= (1 + chance) * left.square().sum((0, 1, 2))).all()
    )
