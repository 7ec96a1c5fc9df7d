"""The pessimistic head: from a posterior to Q̂, a choice and a value."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from safari_torch.runtime.parts import Part


class Selector(Protocol):
    """Chooses for agents whose values do not simply add up."""

    def __call__(self, preference: Tensor) -> tuple[Tensor, Tensor]:
        """Preferences `[N, actions]`, -inf where illegal, give chances, and what to add to Q̂."""
        ...


class Belief(NamedTuple):
    """A posterior at some states. Tensors are `[..., actions]`.

    `bounds` is the range that a value can take. With `shares` `[...]`, the states are agents in
    `teams` `[...]`, and only a team's summed value is a value, so only that is clipped; the
    bounds may then be tensors with one entry a team.
    """

    mean: Tensor
    width: Tensor
    legal: Tensor | None = None
    log_prior: Tensor | None = None
    bounds: tuple[float, float] | tuple[Tensor, Tensor] | None = None
    shares: Tensor | None = None
    teams: Tensor | None = None
    selector: Selector | None = None  # By default each agent takes its most preferred action.


class Decision(NamedTuple):
    q: Tensor  # [..., actions], the pessimistic Q̂
    uncertainty: Tensor  # [..., actions], Γ
    action: Tensor  # [...]
    value: Tensor  # [...], Q̂ of the action
    clipped: Tensor  # Whether a bound changed Q̂; broadcasts against `q`.
    novelty: Tensor | None = None  # [...], 0 among the logged states, and growing away from them
    chances: Tensor | None = None  # [..., actions], where the action is drawn
    preference: Tensor | None = None  # [..., actions], what the choice maximises; by default `q`


def at_actions(values: Tensor, actions: Tensor) -> Tensor:
    """`[..., actions]` at `[...]` gives `[...]`."""
    return values.gather(-1, actions[..., None])[..., 0]


def best_legal(preference: Tensor, legal: Tensor | None) -> Tensor:
    """The most preferred legal action: `[..., actions] -> [...]`."""
    return (preference if legal is None else preference.where(legal, -torch.inf)).max(-1).indices


class PessimisticHead(Part, tag="head"):
    """`Q̂ = clip(Q̃ - Γ)` with `Γ = β · width`.

    The action maximises `Q̃ - Γ + prior_weight · log π_b`. That is the unclipped value, which
    also settles the ties that clipping makes.
    """

    beta: float
    prior_weight: float

    def forward(self, belief: Belief) -> Decision:
        uncertainty = self.beta * belief.width
        lower = preference = belief.mean - uncertainty
        if belief.log_prior is not None and self.prior_weight:
            preference = lower.add(belief.log_prior, alpha=self.prior_weight)
        action = best_legal(preference, belief.legal)
        chances = None
        if belief.selector is not None:
            assert belief.legal is not None
            chances, tolls = belief.selector(preference.where(belief.legal, -torch.inf))
            lower, preference = lower + tolls, preference + tolls

        def value(q: Tensor) -> Tensor:
            return at_actions(q, action) if chances is None else (chances * q).sum(-1)

        q, clipped = lower, lower.new_zeros((), dtype=torch.bool)
        if belief.bounds is not None:
            q = _clip(lower, value(lower), belief)
            clipped = q != lower
        return Decision(
            q, uncertainty, action, value(q), clipped, chances=chances, preference=preference
        )


def _clip(lower: Tensor, chosen: Tensor, belief: Belief) -> Tensor:
    assert belief.bounds is not None
    low, high = (
        torch.as_tensor(bound, dtype=lower.dtype, device=lower.device) for bound in belief.bounds
    )
    if belief.shares is None or belief.teams is None:
        return lower.clamp(low, high)
    teams, shares = belief.teams.flatten(), belief.shares.flatten().to(lower)
    totals = torch.zeros_like(low).index_add(0, teams, shares * chosen.flatten())
    sizes = torch.zeros_like(low).index_add(0, teams, shares).clamp_min(1e-12)
    return lower + ((totals.clamp(low, high) - totals) / sizes)[belief.teams][..., None]
