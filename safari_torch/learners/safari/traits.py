"""What never changes for an agent, and so is worth the same after any action."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.encoder import Projection
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.study import SAMPLE, Study, some
from safari_torch.runtime.memory import by_blocks
from safari_torch.runtime.seeding import stream


class Traits(NamedTuple):
    """Over the long run their worth adds up without end, and its errors would drown the rest."""

    features: Tensor  # [N, K], of the fixed columns in every slot
    sample: Tensor  # Some of the slots
    lift: Tensor  # [K, sample], the least-squares fit

    @classmethod
    def of(cls, study: Study) -> Traits | None:
        """For an ongoing log with fixed columns, whose agents do not end."""
        experience, log = study.experience, study.log
        if experience.horizon is not None or experience.agents_end or not experience.known.any():
            return None
        stays = log.present[:, 1:] & log.present[:, :-1]
        moves = ((log.observations[:, 1:] != log.observations[:, :-1]) & stays[..., None]).any(
            (0, 1, 2)
        )
        own = study.inputs.own.flatten(0, 1) * ~moves
        there = (experience.counts.flatten() > 0).nonzero()[:, 0]
        sample = some(there, SAMPLE, stream(0, "traits", own.device))
        if not stays.any() or not (own[sample] != own[sample[0]]).any():
            return None

        def terms(own: Tensor) -> Tensor:
            return torch.cat([own / 8, study.encoder.embedding.features(own.double()).float()], 1)

        projection = Projection.fit(terms(own[sample]), CONSTANTS.block)
        (features,) = by_blocks(lambda some: [projection(terms(some))], own)
        rows = pad(features[sample], (0, 1), value=1.0).double()
        return cls(features, sample, torch.linalg.pinv(rows)[:-1].float())

    def without(self, values: Tensor) -> Tensor:
        """`[N]`: `values`, less the part that the traits explain."""
        return values - self.features @ (self.lift @ values[self.sample])
