"""Whatever picks actions in a simulator: policies, controllers and logging habits."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.policies.selectors import plurality
from safari_torch.runtime.seeding import draw


class View(NamedTuple):
    """One step of a batch of episodes. Only reference controllers read the hidden `state`."""

    observations: Tensor  # [episodes, agents, features]
    step: int
    present: Tensor  # [episodes, agents]
    legal: Tensor  # [episodes, agents, actions]
    state: Any = None


Actor = Callable[[View, torch.Generator], Tensor]


class Playable(Protocol):
    """What a simulator needs of a policy."""

    def probabilities(
        self, observations: Any, step: Any = None, *, present: Any = None, legal: Any = None
    ) -> Any: ...


def act_randomly(view: View, generator: torch.Generator) -> Tensor:
    """Pick uniformly among the legal actions."""
    return draw(view.legal.float(), generator)


def follow(policy: Playable) -> Actor:
    """The actor that samples from a policy's probabilities."""

    def act(view: View, generator: torch.Generator) -> Tensor:
        chances = policy.probabilities(
            view.observations, step=view.step, present=view.present, legal=view.legal
        )
        return draw(torch.as_tensor(chances, device=view.legal.device), generator)

    return act


def stand_still(view: View, generator: torch.Generator) -> Tensor:
    """Always pick the first legal action."""
    return view.legal.byte().argmax(-1)


def voting(actor: Actor) -> Actor:
    """The paper's protocol: all agents take the action that most of them chose."""

    def act(view: View, generator: torch.Generator) -> Tensor:
        votes = one_hot(actor(view, generator).clamp_min(0), view.legal.shape[-1])
        return plurality(votes * view.present[..., None], view.legal)

    return act


class Noisy:
    """An actor whose every action is made random with some chance.

    With several `chances`, episodes take them in turn.
    """

    def __init__(self, actor: Actor, *chances: float) -> None:
        self.actor, self.chances = actor, chances

    def __call__(self, view: View, generator: torch.Generator) -> Tensor:
        device = view.present.device
        turns = torch.arange(len(view.present), device=device) % len(self.chances)
        chances = torch.tensor(self.chances, dtype=torch.float32, device=device)[turns, None]
        slips = torch.rand(view.present.shape, generator=generator, device=device) < chances
        return torch.where(slips, act_randomly(view, generator), self.actor(view, generator))
