"""The types' values may differ in level and in scale, and share one regression all the same."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.layers import hats
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.study import Study

LEAST_NOISE = 0.05  # Of a type, against the mean


class ByType(NamedTuple):
    """Without these, the shared weights would follow the few types with the most at stake."""

    precisions: Tensor  # [E, n], 1 over the variance of each agent's type's rewards
    types: Tensor  # [S + 1, E · W], of each slot
    counts: Tensor
    clock: Tensor | None  # [S + 1, knots]; None where agents end, which makes levels matter
    sizes: Tensor  # [S + 1, K], the head counts

    @classmethod
    def of(cls, study: Study) -> ByType | None:
        experience, types = study.experience, study.log.types
        if types is None:
            return None
        count, acted = int(types.max()) + 1, experience.acted
        powers = torch.stack(
            [(experience.rewards**x * acted).sum(0).flatten() for x in range(3)], 1
        )
        rows, sums, squares = powers.new_zeros(count, 3).index_add_(0, types.flatten(), powers).T
        noise = squares - sums**2 / rows.clamp_min(1)
        usual = noise.sum() / rows.sum()
        # A few rows say little of a variance.
        noise = (noise + CONSTANTS.measured * usual) / (rows + CONSTANTS.measured)
        precisions = (1 / (noise / usual + LEAST_NOISE)).nan_to_num(1)
        precisions *= rows.sum() / (precisions @ rows)
        frames, counts = len(experience.counts), experience.counts.flatten(1)
        slots = types.expand(frames, -1, -1).gather(2, experience.agents).flatten(1)
        knots = min(CONSTANTS.block, int(rows[rows > 0].median()) // (2 * CONSTANTS.measured))
        clock = hats(frames, max(1, knots * (experience.horizon is not None)), types.device)
        sizes = counts.new_zeros(frames, count).scatter_add_(1, slots, counts)
        clock_or_none = None if experience.agents_end else clock
        return cls(precisions[types].float(), slots, counts, clock_or_none, sizes)

    def without_levels(self, values: Tensor) -> Tensor:
        """`[N]`: less each type's smooth lead over the others, which no action changes."""
        if self.clock is None:
            return values
        table = values.view_as(self.counts)
        sums = torch.zeros_like(self.sizes).scatter_add_(1, self.types, table.float() * self.counts)
        leads = sums - self.sizes * sums.sum(1, True) / self.sizes.sum(1, True).clamp_min(1)
        leads = self.clock @ (self.clock.T @ leads / (self.clock.T @ self.sizes).clamp_min(1))
        return (table - leads.gather(1, self.types)).flatten()
