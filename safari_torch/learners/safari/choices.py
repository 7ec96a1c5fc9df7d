"""What a network's training needs to know of the actions, be they labels or amounts."""

import math
from typing import Protocol

import torch
from torch import Tensor

from safari_torch.embeddings.amounts import WAVE, AmountKernel, AmountScale
from safari_torch.embeddings.encoder import NOISE
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.batches import Batch
from safari_torch.learners.safari.study import Study
from safari_torch.policies.modes import Modes, least_spreads


class Choices(Protocol):
    """A network gives c figures of an action as `outputs` `[B, w, terms · c]`."""

    terms: int

    def taken(self, batch: Batch, outputs: Tensor) -> Tensor:
        """`[B, n, c]`, of the logged actions."""
        ...

    def best(self, outputs: Tensor, cloned: Tensor, legal: Tensor) -> Tensor:
        """`[B, w, c]`: each figure's largest, among the actions that the clone makes likely."""
        ...

    def surprise(self, batch: Batch, cloned: Tensor) -> Tensor:
        """The clone's loss, which is 0 or more."""
        ...

    def variety(self, cloned: Tensor) -> Tensor:
        """How much the clone differs between states, against its own noise."""
        ...


def choices_of(study: Study) -> Choices:
    return Labelled(study.log.n_actions) if study.amounts is None else Measured(*study.amounts)


class Labelled:
    def __init__(self, count: int) -> None:
        self.terms = count

    def taken(self, batch: Batch, outputs: Tensor) -> Tensor:
        outputs = outputs.view(len(outputs), batch.legal[0].numel(), -1)
        return outputs.gather(1, batch.cells[..., None].expand(-1, -1, outputs.shape[2]))

    def best(self, outputs: Tensor, cloned: Tensor, legal: Tensor) -> Tensor:
        # Reductions over a short last axis are slow.
        logits = cloned.where(legal, -1e4).mT.contiguous()
        unlikely = logits < logits.amax(1, keepdim=True) + math.log(CONSTANTS.support)
        return (outputs.mT.unflatten(1, (self.terms, -1)) - 1e4 * unlikely[:, :, None]).amax(1).mT

    def surprise(self, batch: Batch, cloned: Tensor) -> Tensor:
        return batch.surprise(cloned)

    def variety(self, cloned: Tensor) -> Tensor:
        chances = cloned.flatten(0, 1).T.softmax(0)
        return (chances.var(1, correction=0) / chances.mean(1).clamp_min(NOISE)).sum()


class Measured:
    """The network's figures are quadratic in the amounts."""

    def __init__(self, scale: AmountScale, kernel: AmountKernel) -> None:
        self.scale, self.kernel, count = scale, kernel, int((kernel.orders < WAVE).sum())
        self.terms, self.centre, self.mix = (
            1 + count,
            kernel.centre[:count],
            kernel.mix[:count, :count],
        )
        spaced = torch.quasirandom.SobolEngine(len(scale.low)).draw(9)[1:]
        self.offsets = (16 / 3 * spaced.T - 8 / 3).to(scale.low.device)

    def taken(self, batch: Batch, outputs: Tensor) -> Tensor:
        assert batch.amounts is not None
        found = self._at(batch.amounts.flatten(0, 1).T[:, None], outputs)[:, 0]
        return found.T.unflatten(0, outputs.shape[:2]).take_along_dim(batch.cells[..., None], 1)

    def best(self, outputs: Tensor, cloned: Tensor, legal: Tensor) -> Tensor:
        modes = Modes.of(cloned.flatten(0, 1), self.scale)
        unlikely = modes.log_weights[:, 0] < math.log(CONSTANTS.support)
        values = self._at(modes.around(self.offsets).clamp(-1, 1), outputs)
        values = values.unflatten(1, (len(unlikely), -1)).amax(2) - 1e4 * unlikely
        return values.amax(1).T.unflatten(0, outputs.shape[:2])

    def surprise(self, batch: Batch, cloned: Tensor) -> Tensor:
        assert batch.amounts is not None
        modes, logged = Modes.of(cloned.flatten(0, 1), self.scale), batch.amounts.flatten(0, 1)
        surprises = -modes.judge(logged.T[:, None])[0] - least_spreads(self.scale).log().sum()
        return batch.mean(batch.of_moves(surprises.view(*cloned.shape[:2], 1)))

    def variety(self, cloned: Tensor) -> Tensor:
        log_weights, means, spreads = Modes.of(cloned.flatten(0, 1), self.scale)
        weights = log_weights.exp()[:, None]
        mean = (weights * means).sum(0)
        noise = (weights * (spreads**2 + (means - mean) ** 2)).sum(0).mean(-1)
        return (mean.var(-1, correction=0) / noise).sum()

    def _at(self, amounts: Tensor, outputs: Tensor) -> Tensor:
        """`[k, G, N] -> [c, G, N]`."""
        weights = outputs.flatten(0, 1).T.unflatten(0, (self.terms, -1))
        slopes = (self.mix @ weights[1:].flatten(1)).view_as(weights[1:])
        plain = self.kernel.polynomial(amounts) - self.centre[:, None, None]
        return weights[0, :, None] + (slopes[:, :, None] * plain[:, None]).sum(0)
