"""The policy that the default learner gives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.deep import DeepFeatures
from safari_torch.embeddings.encoder import Encoder
from safari_torch.embeddings.scaling import Scaling
from safari_torch.learners.head import Belief, Decision, PessimisticHead
from safari_torch.learners.policy import Policy, Step
from safari_torch.learners.split.splitter import Splitter
from safari_torch.memory import by_blocks
from safari_torch.networks.layers import Inputs, Network
from safari_torch.parts import Part

# No action is taken to be rarer than this under the logging policy.
SMALLEST_LOG_PRIOR = -14.0


class Described(NamedTuple):
    """What the head needs of N states."""

    features: Tensor  # [N, D]
    novelty: Tensor  # [N], prior variance that the features miss
    log_prior: Tensor  # [N, actions], the clone's log-probabilities


def widths(features: Tensor, novelty: Tensor, roots: Tensor) -> Tensor:
    """`(φᵀ S_a φ + novelty)^(1/2)` for `S_a = root_a root_aᵀ`: `[N, actions]`."""
    variances = torch.stack([(features @ root).square_().sum(-1) for root in roots], -1)
    return (variances + novelty[:, None]).sqrt()


class Describer(Part):
    """The clone of the logging policy, and the kernel's features on the clone's trunk."""

    clone: Network
    features: DeepFeatures

    def forward(self, own: Tensor, seen: Inputs, steps: Tensor, legal: Tensor) -> Described:
        hidden = self.clone.trunk(seen)
        logits = self.clone.readout(hidden, steps).where(legal, -1e4)
        features, novelty = self.features(own, seen.crowd, hidden)
        return Described(features, novelty, logits.log_softmax(-1).clamp_min(SMALLEST_LOG_PRIOR))


class TeamPolicy(Policy):
    """Each agent maximises its own term of a lower bound on the team's value.

    The team's Q̃ is the mean of the agents' `weights[step, action] · φ(ω)`, and its Γ is at most
    the mean of theirs. With a `reward_range`, only that mean is clipped.
    """

    scaling: Scaling
    encoder: Encoder
    describer: Describer
    head: PessimisticHead
    weights: Tensor  # [steps, actions, D], float64, in reward units
    noise: Tensor  # [steps], in reward units
    roots: Tensor  # [actions, D, D]
    bounds: Tensor | None  # [steps, 2], the range of the team's value
    splitter: Splitter | None  # Where there is one, it chooses instead.

    def decide(self, observations: Tensor, step: Step, present: Tensor, legal: Tensor) -> Decision:
        states = self.scaling(observations).clamp(-1e6, 1e6).where(present[..., None], 0)
        seen, excess = self.encoder(states, present)
        chances = None
        if self.splitter is not None:
            at = torch.zeros_like(present[:, 0], dtype=torch.long) + step
            chances = self.splitter(states, present, at, legal).flatten(0, 1)
        own, legal = self.encoder.visible(states.flatten(0, 1).float()), legal.flatten(0, 1)
        steps = torch.zeros_like(excess, dtype=torch.long) + step
        weights, noise = self.weights[steps[:1]][0], self.noise[steps[:1]]

        def believe(
            own: Tensor, steps: Tensor, legal: Tensor, excess: Tensor, *seen: Tensor
        ) -> Sequence[Tensor]:
            features, novelty, log_prior = self.describer(own, Inputs(*seen), steps, legal)
            novelty = novelty + excess
            return (
                features.double() @ weights.T,
                widths(features, novelty, self.roots),
                log_prior,
                novelty,
            )

        mean, width, log_prior, novelty = by_blocks(believe, own, steps, legal, excess, *seen)
        belief = Belief(mean, noise * width.double(), legal, noise * log_prior.double())
        if self.bounds is not None:
            low, high = self.bounds[steps[:1]].expand(present.shape[0], 2).unbind(1)
            teams = torch.arange(present.shape[0], device=present.device)[:, None].expand_as(
                present
            )
            shares = present / present.sum(-1, keepdim=True).clamp_min(1)
            belief = belief._replace(bounds=(low, high), shares=shares, teams=teams.flatten())
        return self.head(belief)._replace(novelty=novelty, chances=chances)
