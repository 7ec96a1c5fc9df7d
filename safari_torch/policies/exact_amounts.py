"""Algorithm 1's policy for amounts, which chooses on a grid."""

from collections.abc import Iterable

import torch
from torch import Tensor

from safari_torch.embeddings.amounts import AmountScale
from safari_torch.policies.amounts import AmountPolicy, Choice
from safari_torch.policies.exact import ExactPlan, ExactStep
from safari_torch.policies.head import Belief
from safari_torch.policies.policy import Step

POINTS = (17, 7, 4)  # Along each amount, for one, two or three
SCATTERED = 64  # For more


def grid(scale: AmountScale) -> Tensor:
    """`[candidates, k]`, scaled, within the bounds."""
    count, (low, high) = len(scale.low), scale.bounds
    if count > len(POINTS):
        places = torch.quasirandom.SobolEngine(count).draw(SCATTERED).to(low)
    else:
        line = torch.linspace(0, 1, POINTS[count - 1], dtype=low.dtype, device=low.device)
        places = torch.cartesian_prod(*[line] * count).view(-1, count)
    amounts = low + (high - low) * places
    return scale(amounts.round().where(scale.whole, amounts).unique(dim=0)).double()


def likeness(first: Tensor, second: Tensor) -> Tensor:
    """`exp(-2 · mean (a - b)²)` of scaled amounts `[P, k]` and `[Q, k]`, in place of `[a = b]`."""
    return (-2 * (first[:, None] - second).square().mean(-1)).exp()


class ExactAmountStep(ExactStep, tag="exact amount step"):
    """One posterior serves all amounts."""

    amounts: Tensor  # [N, k], scaled
    candidates: Tensor

    def belief(self, cross: Tensor, prior: Tensor, legal: Tensor) -> Belief:
        return self.belief_at(cross, prior, self.candidates[:, None])

    def belief_at(self, cross: Tensor, prior: Tensor, offers: Iterable[Tensor]) -> Belief:
        """Each of the `offers` holds one row of amounts for all queries, or one for each."""
        (posterior,) = self.posteriors
        crosses = (cross * likeness(offer, self.amounts) for offer in offers)
        found = [torch.stack([posterior.mean(x), posterior.width(x, prior)]) for x in crosses]
        mean, width = torch.stack(found, -1)
        return Belief(mean + self.centre, width, bounds=(0.0, float(self.steps_left)))


class ExactAmountPolicy(AmountPolicy, ExactPlan, tag="exact amount policy"):
    scale: AmountScale

    def choose(
        self, observations: Tensor, step: Step, present: Tensor, given: Tensor | None = None
    ) -> Choice:
        fitted, cross, prior = self.against_log(observations, step, present)
        offers = fitted.candidates[:, None]
        if given is not None:
            offers = self.scale(given.flatten(0, 1)).double()[None]
        found = self.conclude(fitted, fitted.belief_at(cross, prior, offers), prior)
        own = self.scale.restored(fitted.candidates[found.action])
        doubt = found.uncertainty.gather(1, found.action[:, None])[:, 0]
        assert found.novelty is not None
        return Choice(
            own if given is None else given.flatten(0, 1), found.value, doubt, found.novelty
        )
