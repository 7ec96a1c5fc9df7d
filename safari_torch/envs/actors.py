"""Whatever picks actions in a simulator: policies, controllers and logging habits."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.policies.selectors import plurality
from safari_torch.runtime.errors import require
from safari_torch.runtime.seeding import draw


class Space(NamedTuple):
    """The amounts that a task takes."""

    low: Tensor  # [k]
    high: Tensor
    whole: bool = False

    def fitted(self, amounts: Tensor) -> Tensor:
        """The nearest amounts that the task takes."""
        held = amounts.clamp(self.low.to(amounts), self.high.to(amounts))
        return held.round() if self.whole else held


class View(NamedTuple):
    """One step of a batch of episodes. Only reference controllers read the hidden `state`."""

    observations: Tensor  # [episodes, agents, features]
    step: int
    present: Tensor  # [episodes, agents]
    legal: Tensor  # [episodes, agents, actions]
    state: Any = None
    space: Space | None = None  # Actions are then `[episodes, agents, k]`.
    links: Tensor | None = None  # [episodes, agents, k]
    types: Tensor | None = None  # [episodes, agents]
    last_actions: Tensor | None = None
    last_rewards: Tensor | None = None


Actor = Callable[[View, torch.Generator], Tensor]


class Playable(Protocol):
    """What a simulator needs of a policy. One for amounts has `act` in place of this."""

    def probabilities(
        self, observations: Any, step: Any = None, *, present: Any = None, legal: Any = None
    ) -> Any: ...


def act_randomly(view: View, generator: torch.Generator) -> Tensor:
    """Pick uniformly among the legal actions, or within the bounds."""
    if view.space is None:
        return draw(view.legal.float(), generator)
    low, high, whole = view.space
    require(bool((high - low).isfinite().all()), "random amounts need a task with finite bounds")
    luck = torch.rand(view.legal.shape, generator=generator, device=view.legal.device)
    return view.space.fitted(low - whole / 2 + luck * (high - low + whole))


def follow(policy: Any) -> Actor:
    """The actor that samples from a policy's probabilities."""
    running: list[Any] = []

    def act(view: View, generator: torch.Generator) -> Tensor:
        if (senses := getattr(policy, "senses", None)) is not None:
            running[:] = running if view.step else [policy.start()]
            given = {name: getattr(view, name) for name in ("present", "legal", *senses.needs)}
            given |= {"rewards": view.last_rewards, "actions": view.last_actions}
            chosen = running[0].act(view.observations, view.step, generator=generator, **given)
            return chosen.clamp_min(0) if view.space is None else chosen.to(view.space.low)
        if view.space is not None:
            amounts = policy.act(view.observations, step=view.step, present=view.present)
            amounts = torch.as_tensor(amounts, device=view.legal.device).to(view.space.low)
            count = len(view.space.low)
            require(amounts.shape == view.legal.shape, f"the policy must give {count} amounts")
            return amounts
        query = {"step": view.step, "present": view.present, "legal": view.legal}
        if getattr(policy, "budget", None) is not None:  # Agents that drew alone would pass it.
            return policy.act(view.observations, generator=generator, **query).clamp_min(0)
        chances = policy.probabilities(view.observations, **query)
        return draw(torch.as_tensor(chances, device=view.legal.device), generator)

    return act


def stand_still(view: View, generator: torch.Generator) -> Tensor:
    """Always pick the first legal action, or the amounts nearest 0."""
    if view.space is not None:
        return view.space.fitted(torch.zeros_like(view.legal, dtype=view.space.low.dtype))
    return view.legal.byte().argmax(-1)


def voting(actor: Actor) -> Actor:
    """The paper's protocol: all agents take the action that most of them chose."""

    def act(view: View, generator: torch.Generator) -> Tensor:
        require(view.space is None, "agents cannot vote on amounts")
        votes = one_hot(actor(view, generator).clamp_min(0), view.legal.shape[-1])
        return plurality(votes * view.present[..., None], view.legal)

    return act


def jittered(actor: Actor, *spreads: float) -> Actor:
    """Adds Gaussian noise to an actor's amounts. With several `spreads`, episodes take turns."""

    def act(view: View, generator: torch.Generator) -> Tensor:
        assert view.space is not None
        amounts = actor(view, generator)
        turns = torch.arange(len(amounts), device=amounts.device) % len(spreads)
        noise = torch.empty_like(amounts).normal_(generator=generator)
        return view.space.fitted(amounts + amounts.new_tensor(spreads)[turns, None, None] * noise)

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
        slips = slips if view.space is None else slips[..., None]
        return torch.where(slips, act_randomly(view, generator), self.actor(view, generator))
