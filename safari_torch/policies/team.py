"""The policy that the default learner gives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safari_torch.embeddings.deep import Features, Trunk
from safari_torch.embeddings.encoder import Encoder, Inputs
from safari_torch.embeddings.layers import Readout
from safari_torch.policies.head import Belief, Decision, PessimisticHead
from safari_torch.policies.policy import Policy, Step
from safari_torch.policies.selectors import Crowding, Split
from safari_torch.runtime.memory import by_blocks
from safari_torch.runtime.parts import Part

# No action is taken to be rarer than this under the logging policy.
SMALLEST_LOG_PRIOR = -14.0


class Representation(Part, tag="representation"):
    """From a population to each agent's features, and the cloned logging policy."""

    encoder: Encoder
    trunk: Trunk
    clone: Readout
    features: Features
    familiar: Tensor  # [D]: `Σ familiar · φ²` is at most about 1 in the log.

    def forward(self, inputs: Inputs, steps: Tensor, legal: Tensor) -> tuple[Tensor, Tensor]:
        """`φ` `[..., n, D]` and `log π_b` `[..., n, actions]`, at `steps` `[..., 1]`."""
        features, logits = self.outputs(inputs, steps)
        return features, logits.where(legal, -1e4).log_softmax(-1).clamp_min(SMALLEST_LOG_PRIOR)

    def outputs(self, inputs: Inputs, steps: Tensor) -> tuple[Tensor, Tensor]:
        """`φ`, and the clone's outputs as they are."""
        hidden = self.trunk(inputs)
        cloned = self.clone(hidden, steps, inputs.crowd[..., None, :])
        return self.features(self.encoder.embedding, inputs, hidden), cloned

    def novelty(self, features: Tensor) -> Tensor:
        """`[..., D] -> [...]`: 0 among the logged states."""
        return (features.square() @ self.familiar - 1).relu()


def contrast_variances(features: Tensor, log_prior: Tensor, draws: Tensor) -> Tensor:
    """`Var[Q̃(ω, a) - Σ_b π_b(b) · Q̃(ω, b)]`, `[N, actions]`, from `draws` `[P, draws, actions]`.

    What is unknown about a state's level is the same for all actions, and so drops out.
    """
    # States come last, as sums over a short last axis are slow.
    errors = (draws.flatten(1).T @ features[:, : len(draws)].T).unflatten(0, draws.shape[1:])
    errors = errors - (errors * log_prior.exp().T).sum(1, True)
    return errors.square_().mean(0).T


def weigh(variances: Tensor, log_prior: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Γ's width, and the prior in the same units, so that its pull falls as evidence grows."""
    usual = (variances * log_prior.exp()).sum(-1, keepdim=True).sqrt()
    return variances.sqrt(), (usual + 1e-3 * noise) * log_prior


class TeamPlan(Policy):
    """Maximises the team's `Q̃ - Γ`, plus the prior.

    The team's Q̃ is the mean of the agents' `weights[step, action] · φ(ω)`, less any crowding.
    With a `reward_range`, only that mean is clipped. Tables by step end in the row for all later
    steps, and values are in units of `unit`.
    """

    representation: Representation
    head: PessimisticHead
    weights: Tensor  # [steps, actions, D], float64
    draws: Tensor  # [2, P, draws, actions], errors in the reward's weights and the future's
    scales: Tensor  # [steps, 3], of those two, and the noise
    crowding: Crowding | None
    bounds: Tensor | None  # [steps, 2], the range of the team's value
    unit: float

    @property
    def splits(self) -> bool:
        return self.crowding is not None

    def row(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """The step's row `[1]`, its weights and its scales."""
        row = (self.scales.new_zeros(1).long() + step).clamp_max(len(self.weights) - 1)
        return row, self.weights[row][0], self.scales[row][0]

    def bounded(self, belief: Belief, shares: Tensor, row: Tensor) -> Belief:
        """`belief`, with the range of the value of teams whose agents have `shares`."""
        if self.bounds is None:
            return belief
        low, high = self.bounds[row].expand(shares.shape[0], 2).unbind(1)
        teams = torch.arange(shares.shape[0], device=shares.device)[:, None].expand_as(shares)
        return belief._replace(bounds=(low, high), shares=shares, teams=teams.flatten())


class TeamPolicy(TeamPlan, tag="team policy"):
    """The plan for actions that are labels."""

    def decide(self, observations: Tensor, step: Step, present: Tensor, legal: Tensor) -> Decision:
        inputs, excess = self.representation.encoder(observations, present)
        step, weights, (now, later, noise) = self.row(step)
        columns = step[:0] if self.crowding is None else self.crowding.columns

        def believe(allowed: Tensor, *seen: Tensor) -> Sequence[Tensor]:
            described = self.representation(Inputs(*seen), step, allowed)
            features, log_prior = (part[:, 0] for part in described)
            first, second = (contrast_variances(features, log_prior, d) for d in self.draws)
            return (
                features.double() @ weights.T,
                *weigh(now**2 * first + later**2 * second, log_prior, noise),
                self.representation.novelty(features),
                features[:, columns],
            )

        # Each agent is a population of its own from here on, so that blocks can be of any size.
        crowd = inputs.crowd[:, None].expand(*present.shape, -1).flatten(0, 1)
        legal, own, offsets = (
            x.flatten(0, 1)[:, None] for x in (legal, inputs.own, inputs.offsets)
        )
        mean, width, prior, novelty, shown = by_blocks(believe, legal, own, crowd, offsets)
        novelty = novelty + excess.flatten()
        width = width + noise * novelty.sqrt()[:, None]
        belief = Belief(mean, width.double(), legal[:, 0], prior.double())
        shares = present / present.sum(-1, keepdim=True).clamp_min(1)
        if self.crowding is not None:
            split = Split(self.crowding, shown.unflatten(0, present.shape), shares, step)
            belief = belief._replace(selector=split.within(self.budget, present.sum(-1)))
        decision = self.head(self.bounded(belief, shares, step))
        figures = "q", "uncertainty", "preference"
        scaled = {name: self.unit * getattr(decision, name) for name in figures}
        return decision._replace(**scaled, novelty=novelty)
