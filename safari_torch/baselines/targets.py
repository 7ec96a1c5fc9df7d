"""The temporal-difference targets that the baselines share."""

import math
from collections.abc import Callable

from torch import Tensor

from safari_torch.embeddings.encoder import Inputs
from safari_torch.learners.safari.batches import Batch, Batches


class Targets:
    """Values are relative to `level`, that of the mean reward."""

    def __init__(self, batches: Batches, discount: float) -> None:
        self.batches, self.discount, experience = batches, discount, batches.study.experience
        # A shift would pay agents for staying or for leaving.
        centre = float(experience.rewards[experience.acted].mean()) * (not experience.agents_end)
        self.rewards = (experience.rewards - centre).flatten(0, 1).float()
        self.level = centre * min(1 / max(1 - discount, 1e-9), experience.horizon or math.inf)

    def errors(
        self, batch: Batch, q: Tensor, value: Callable[[Inputs, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """`q - reward - γ · next value` for `q` `[B, n, ·]`, and 0 where the last is unknown."""
        study = self.batches.study
        is_last = batch.steps == (study.experience.horizon or 0) - 1
        is_last = is_last & (not study.fields["open_ended"])
        future, known = self.batches.next_values(batch, value)
        errors = q - self.discount * future * ~is_last[..., None]
        return (errors - self.rewards[batch.teams, :, None]) * (known | is_last)[..., None]
