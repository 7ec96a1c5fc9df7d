"""What an agent's state is worth to the others, through the crowd that it is part of."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.deep import CROWD_KIND, CURVED, CurvedFeatures, Features
from safari_torch.embeddings.encoder import NOISE
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.study import Study
from safari_torch.runtime.memory import by_blocks


class Spillover(NamedTuple):
    """The team's value is `mean_j Q(s_j, c)`, so one agent's state adds `∂/∂c · (c(s_i) - c)`.

    With that in each agent's value, comparing agents shows what an action does to the whole team
    through the next state. Comparing teams cannot, where many agents' luck averages out.
    """

    components: Tensor  # [S + 1, E, 1, K], the crowd's c
    pulls: Tensor  # [S + 1, E, W, K], `c(s_i) - c`

    @classmethod
    def of(cls, study: Study, linear: Tensor) -> Spillover | None:
        """Along the components in which the log's crowds differ enough to show a slope.

        Crowds mostly differ by shifts, so a pull keeps only the part that is linear, within its
        team, in the features `linear` `[S + 1, E, W, ·]`.
        """
        experience, encoder = study.experience, study.encoder
        if encoder.crowd is None or experience.confounds_periods:
            return None
        axes, counts = encoder.crowd.projection.axes[:-1, :CURVED], experience.counts[..., None]
        own = study.inputs.own.flatten(0, 1)
        (pulls,) = by_blocks(lambda some: [(encoder.terms(some) @ axes).float()], own)
        pulls, heads = pulls.view(*counts.shape[:3], -1), counts.sum(2, True)
        means, there = (counts * pulls).sum(2, True) / heads.clamp_min(1), heads > 0
        over = (0, 1) if experience.horizon is None else (1,)  # The clock explains the rest.
        usual = means.sum(over, True) / there.sum(over, True).clamp_min(1)
        between = ((means - usual).square() * there).sum((0, 1, 2))
        within = ((pulls - means).square() * counts).sum((0, 1, 2)) / counts.sum()
        if not (is_shown := between > CONSTANTS.block * within).any():
            return None
        components = study.inputs.crowd[:, : 2 * CURVED : 2].view_as(means)
        tables = (x.flatten(0, 1) for x in (linear, pulls - means, counts / heads.clamp_min(1)))
        (straight,) = by_blocks(_straightened, *tables, width=counts.shape[2])
        return cls(components, straight.view_as(pulls) * is_shown)

    def values(self, blocks: Features, features: Tensor, weights: Tensor, shares: Tensor) -> Tensor:
        """`[teams, W]`, for some teams' own tables.

        Args:
            features: `[teams, W, D]`.
            weights: `[teams, W, ·]`, of the crowd's features under each agent's action.
        """
        leading = features[..., blocks.kinds == 1]
        with torch.enable_grad():
            components = self.components.clone().requires_grad_()
            found = blocks.blocks[CROWD_KIND - 1](CurvedFeatures.of_crowd(leading, components))
            (slopes,) = torch.autograd.grad(((found * weights).sum(-1) * shares).sum(), components)
        return (self.pulls * slopes).sum(-1)


def _straightened(states: Tensor, pulls: Tensor, shares: Tensor) -> list[Tensor]:
    """Each team's least-squares fit of its `pulls` `[teams, W, K]`."""
    states = states - (shares * states).sum(1, True)
    weighted, identity = (shares * states).mT, torch.eye(states.shape[2], device=states.device)
    return [states @ torch.linalg.solve(weighted @ states + NOISE * identity, weighted @ pulls)]
