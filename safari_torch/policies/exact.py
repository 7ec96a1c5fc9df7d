"""The policy that Algorithm 1 gives."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safari_torch.embeddings.exact import MeanEmbedding
from safari_torch.embeddings.kernels import pairwise
from safari_torch.embeddings.scaling import Scaling
from safari_torch.policies.head import Belief, Decision, PessimisticHead
from safari_torch.policies.policy import Policy, Step
from safari_torch.posteriors.gram import GramPosterior
from safari_torch.runtime.parts import Part

PAIRS_PER_BLOCK = 1 << 22
# A state is familiar while the log leaves it no more than this share of its prior variance.
FAMILIAR_VARIANCE = 0.5


class ExactStep(Part, tag="exact step"):
    """One step's N logged meta states, sorted by action, and each action's posterior."""

    own: Tensor  # [N, d]
    crowds: Tensor  # [N, m, d]
    others: Tensor  # [N, m], who is in each crowd
    posteriors: list[GramPosterior]
    centre: float
    steps_left: int

    def belief(self, cross: Tensor, prior: Tensor, legal: Tensor) -> Belief:
        """From Q queries' kernel values against the log `[Q, N]` and themselves `[Q]`."""
        sizes = [len(posterior.coefficients) for posterior in self.posteriors]
        pairs = list(zip(self.posteriors, cross.split(sizes, 1), strict=True))
        mean = torch.stack([posterior.mean(part) for posterior, part in pairs], -1)
        width = torch.stack([posterior.width(part, prior) for posterior, part in pairs], -1)
        return Belief(mean + self.centre, width, legal, bounds=(0.0, float(self.steps_left)))


class ExactPlan(Policy):
    """Each agent in turn is the representative, and the other present agents are its crowd."""

    scaling: Scaling
    kernel: Kernel
    head: PessimisticHead
    steps: list[ExactStep]
    reward_low: float
    reward_span: float

    def against_log(
        self, observations: Tensor, step: Step, present: Tensor
    ) -> tuple[Any, Tensor, Tensor]:
        """The step's fit, and each agent's kernel values against its log and against itself."""
        fitted = self.steps[min(int(step), len(self.steps) - 1)]
        states = self.scaling(observations).where(present[..., None], 0)
        points, there = states.flatten(0, 1), present.double()
        # Each crowd is the whole population less one agent, so one pass serves every agent.
        removed = there * (there.sum(-1, keepdim=True) > 1)
        size = (there.sum(-1, keepdim=True) - removed).clamp_min(1)

        towards = MeanEmbedding(self.kernel)(points[:, None], fitted.crowds, None, fitted.others)
        towards = towards.unflatten(0, present.shape)
        crowd = (there[:, None] @ towards - removed[..., None] * towards) / size[..., None]
        cross = crowd.flatten(0, 1)
        if len(fitted.own):
            cross = cross * pairwise(self.kernel, points, fitted.own)

        itself = self.kernel(points, diag=True).view(present.shape)
        sums = torch.cat(
            [
                pairwise(self.kernel, some, states) @ there[..., None]
                for some in states.split(max(1, PAIRS_PER_BLOCK // len(points)), 1)
            ],
            1,
        )[..., 0]
        within = (there * sums).sum(-1, keepdim=True) - removed * (2 * sums - itself)
        return fitted, cross, (itself * within / size.square()).flatten()

    def conclude(self, fitted: ExactStep, belief: Belief, prior: Tensor) -> Decision:
        """In the log's reward units."""
        decision = self.head(belief)
        unexplained = fitted.posteriors[0].ridge * belief.width.amin(-1).square() / prior
        shift = self.reward_low * fitted.steps_left
        return decision._replace(
            q=self.reward_span * decision.q + shift,
            uncertainty=self.reward_span * decision.uncertainty,
            value=self.reward_span * decision.value + shift,
            preference=self.reward_span * (belief.mean - decision.uncertainty) + shift,
            novelty=unexplained - FAMILIAR_VARIANCE,
        )


class ExactPolicy(ExactPlan, tag="exact policy"):
    """Algorithm 1's policy for labels."""

    def decide(self, observations: Tensor, step: Step, present: Tensor, legal: Tensor) -> Decision:
        fitted, cross, prior = self.against_log(observations, step, present)
        return self.conclude(fitted, fitted.belief(cross, prior, legal.flatten(0, 1)), prior)
