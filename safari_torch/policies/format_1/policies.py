"""The default learner's and the baselines' policies of format 1."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.layers import Dense, Readout
from safari_torch.embeddings.scaling import Scaling
from safari_torch.policies.format_1.features import DeepFeatures, Network
from safari_torch.policies.format_1.inputs import Encoder, Inputs
from safari_torch.policies.head import Belief, Decision, PessimisticHead
from safari_torch.policies.policy import DIVERGED, Policy, Step
from safari_torch.runtime.errors import PolicyError
from safari_torch.runtime.memory import by_blocks
from safari_torch.runtime.parts import Part

SMALLEST_LOG_PRIOR = -14.0
RUNAWAY = 1e5


class Cells(Part, tag="1/Cells"):
    """An agent is in the cell with the nearest centre. Shared columns are the team's context."""

    columns: Tensor
    centres: Tensor  # [cells, columns]
    shared: Tensor  # The columns on which a population's agents always agree

    def forward(self, own: Tensor) -> Tensor:
        """Standardised states `[..., d]` give cells `[...]`."""
        if len(self.centres) == 1:
            return torch.zeros_like(own[..., 0], dtype=torch.long)
        return _nearest(own[..., self.columns], self.centres)


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return (centres.square().sum(1) - 2 * points @ centres.T).argmin(-1)


class Splitter(Part, tag="1/Splitter"):
    cells: Cells
    head_count: float
    limits: Tensor  # [2, state], the logged range
    centre: Tensor
    scale: Tensor
    hidden: Dense
    readout: Readout
    slopes: Tensor  # [state, cells · actions]
    plan: Tensor  # [functions of the step, cells · actions]
    usual: Tensor  # [steps, cells, actions], the log's own log-shares

    def forward(self, states: Tensor, present: Tensor, steps: Tensor, legal: Tensor) -> Tensor:
        """Standardised `[batch, n, d]` at `steps` `[batch]` give `[batch, n, actions]`."""
        own, there = states.float(), present[..., None].float()
        cells, heads = self.cells(own), there.sum(1).clamp_min(1)
        members = cells[..., None] == torch.arange(self.usual.shape[1], device=cells.device)
        means = (torch.cat([members.float(), own[..., self.cells.shared]], -1) * there).sum(
            1
        ) / heads
        logits = self.logits(torch.cat([means, (heads / self.head_count).log()], 1), steps)
        logits = members.float() @ logits
        return logits.where(legal, -1e4).double().softmax(-1)

    def logits(self, state: Tensor, steps: Tensor) -> Tensor:
        """A team's state `[batch, state]` gives `[batch, cells, actions]`."""
        inputs = (state.clamp(*self.limits) - self.centre) / self.scale
        logits = self.readout(self.hidden(inputs).relu(), steps) + inputs @ self.slopes
        logits = logits + 3 * self.readout.basis[steps] @ self.plan
        return logits.unflatten(1, self.usual.shape[1:]) + self.usual[steps]


class Described(NamedTuple):
    """What the head needs of N states."""

    features: Tensor  # [N, D]
    novelty: Tensor  # [N], prior variance that the features miss
    log_prior: Tensor  # [N, actions], the clone's log-probabilities


def widths(features: Tensor, novelty: Tensor, roots: Tensor) -> Tensor:
    """`(φᵀ S_a φ + novelty)^(1/2)` for `S_a = root_a root_aᵀ`: `[N, actions]`."""
    variances = torch.stack([(features @ root).square_().sum(-1) for root in roots], -1)
    return (variances + novelty[:, None]).sqrt()


class Describer(Part, tag="1/Describer"):
    """The clone of the logging policy, and the kernel's features on the clone's trunk."""

    clone: Network
    features: DeepFeatures

    def forward(self, own: Tensor, seen: Inputs, steps: Tensor, legal: Tensor) -> Described:
        hidden = self.clone.trunk(seen)
        logits = self.clone.readout(hidden, steps).where(legal, -1e4)
        features, novelty = self.features(own, seen.crowd, hidden)
        return Described(features, novelty, logits.log_softmax(-1).clamp_min(SMALLEST_LOG_PRIOR))


class TeamPolicy(Policy, tag="1/TeamPolicy"):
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

    @property
    def splits(self) -> bool:
        return self.splitter is not None

    def check(self) -> None:
        super().check()
        # The noise was held within what the rewards imply, and the weights were not.
        if self.weights[..., 1:].abs().max() > RUNAWAY * self.noise.max() > 0:
            raise PolicyError(f"{DIVERGED}: its values are far beyond its log's rewards")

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


class NetworkPolicy(Policy, tag="1/NetworkPolicy"):
    """`Q = offset + unit · network(ω)`. There is no posterior, so Γ is 0."""

    scaling: Scaling
    encoder: Encoder
    network: Network
    offset: float
    unit: float

    def decide(self, observations: Tensor, step: Step, present: Tensor, legal: Tensor) -> Decision:
        seen, excess = self.encoder(
            self.scaling(observations).where(present[..., None], 0), present
        )
        steps = torch.zeros_like(excess, dtype=torch.long) + step
        q = self.offset + self.unit * self.network(seen, steps).double()
        head = PessimisticHead(beta=0.0, prior_weight=0.0)
        return head(Belief(q, torch.zeros_like(q), legal.flatten(0, 1)))._replace(novelty=excess)
