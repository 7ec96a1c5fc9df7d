"""The policy that the default learner gives for amounts."""

import torch
from torch import Tensor

from safari_torch.policies.amounts import AmountPolicy, Choice
from safari_torch.policies.climbing import Climber, Landscape
from safari_torch.policies.head import Belief, PessimisticHead
from safari_torch.policies.policy import Step
from safari_torch.policies.selectors import Split
from safari_torch.policies.team import TeamPlan
from safari_torch.runtime.memory import by_blocks


def climbed(
    landscape: Landscape, head: PessimisticHead, split: Split | None, given: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The best or the `given` scaled amounts `[N, k]`, and their contrast and its width `[N]`."""
    amounts = landscape.climb(head, split) if given is None else given
    mean, width = landscape.at(amounts)
    if split is not None:
        shares = landscape.shares(amounts).unflatten(0, split.shares.shape)
        marginal, refund = split.charges(shares)
        mean = mean + (refund - (marginal * shares).sum(-1)).flatten()
    return amounts, mean, width


class TeamAmountPolicy(AmountPolicy, TeamPlan, tag="team amount policy"):
    """The plan for amounts. `weights[step, 0]` gives the value of the log's usual ones."""

    climber: Climber

    def choose(
        self, observations: Tensor, step: Step, present: Tensor, given: Tensor | None = None
    ) -> Choice:
        inputs, excess = self.representation.encoder(observations, present)
        step, weights, (now, later, noise) = self.row(step)
        described = self.representation.outputs(inputs, step)
        features, cloned = (part.flatten(0, 1) for part in described)
        shares, split = present / present.sum(-1, keepdim=True).clamp_min(1), None
        if self.crowding is not None:
            split = Split(self.crowding, described[0][..., self.crowding.columns], shares, step)
        # The two posteriors are independent, so the sum of their draws is a draw.
        slopes = self.climber.slopes(weights, now * self.draws[0] + later * self.draws[1])
        scale = self.climber.scale

        def choose(features: Tensor, cloned: Tensor, *scaled: Tensor) -> tuple[Tensor, ...]:
            landscape = Landscape(self.climber, features, cloned, slopes, noise)
            return climbed(landscape, self.head, split, *scaled)

        columns = [features, cloned] + ([] if given is None else [scale(given.flatten(0, 1))])
        scaled, mean, width = by_blocks(choose, *columns) if split is None else choose(*columns)
        novelty = self.representation.novelty(features) + excess.flatten()
        mean, width = mean + features.double() @ weights[0], width + noise * novelty.sqrt()
        belief = Belief(mean[:, None], width.double()[:, None])
        decision = self.head(self.bounded(belief, shares, step))
        amounts = scale.restored(scaled) if given is None else given.flatten(0, 1)
        figures = torch.stack([decision.value, decision.uncertainty[:, 0]]) * self.unit
        return Choice(amounts, figures[0], figures[1], novelty)
