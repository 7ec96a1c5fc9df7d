"""Policies that are a few lines which a person can read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.scaling import Scaling
from safari_torch.policies.amounts import AmountPolicy, Choice
from safari_torch.policies.head import Decision, best_legal
from safari_torch.policies.policy import Policy, Step
from safari_torch.runtime.numbers import percent, plain
from safari_torch.runtime.parts import Part

EXACTLY = 12  # Digits


class Line(NamedTuple):
    """In words. The last line has no `condition`."""

    condition: str
    action: str


class Lines(Part, tag="lines"):
    """L lines on C columns. One holds where `low ≤ x < high` in each, and the last always does."""

    columns: Tensor  # [C], places in the state; -1 is the step.
    names: list[list[str]]  # Each column's name and, for a flag, what 1 and 0 mean
    low: Tensor  # [L, C]
    high: Tensor
    choices: Tensor  # [L, actions], chances or amounts
    scaling: Scaling
    reach: Tensor  # [d], of the scaled states that are familiar

    def hold(self, states: Tensor, step: Step) -> Tensor:
        """`[..., ·] -> [..., L]`. The `step` may be `[..., 1]`."""
        values = states[..., self.columns.clamp_min(0)].where(self.columns >= 0, step)[..., None, :]
        return ((values >= self.low) & (values < self.high)).all(-1)

    def first(self, states: Tensor, step: Step) -> Tensor:
        """`[...]`: the first line that holds."""
        return (self.hold(states, step).long().cumsum(-1) == 0).sum(-1)

    def novelty(self, states: Tensor) -> Tensor:
        """`[...]`, as in a `Decision`."""
        return (self.scaling(states[..., : len(self.reach)]).abs() - self.reach).relu().sum(-1)

    def conditions(self) -> list[str]:
        """Each line's, in words."""
        return [
            " and ".join(filter(None, map(_condition, self.names, *ends, strict=True)))
            for ends in zip(self.low.tolist(), self.high.tolist(), strict=True)
        ]


def _condition(name: list[str], low: float, high: float) -> str:
    if low == -math.inf and high == math.inf:
        return ""
    if name[1:]:
        return f"{name[0]} is {name[1 + (high < math.inf)]}"
    least, under = f"at least {plain(low, EXACTLY)}", f"under {plain(high, EXACTLY)}"
    return f"{name[0]} is " + " but ".join(
        [least] * (low > -math.inf) + [under] * (high < math.inf)
    )


class Rule(Policy):
    """The first of its `lines` that holds decides. It has no values, so Q̂ and Γ are 0."""

    lines: Lines

    def actions(self) -> list[str]:
        """Each line's, in words."""
        raise NotImplementedError

    def words(self) -> list[Line]:
        return [*map(Line, self.lines.conditions(), self.actions(), strict=True)]

    def __str__(self) -> str:
        *lines, last = self.words()
        texts = [f"If {condition}: {action}" for condition, action in lines]
        return "\n".join([*texts, f"{'Otherwise' if lines else 'Always'}: {last.action}"])


class LabelRule(Rule, tag="label rule"):
    """A line whose action is ruled out is passed over. Under a budget, earlier lines come first."""

    fallbacks: list[int]  # The order of the actions where no line's is legal
    is_random: bool  # Whether some line shares its agents out

    @property
    def splits(self) -> bool:
        return self.is_random

    def decide(self, observations: Tensor, step: Step, present: Tensor, legal: Tensor) -> Decision:
        states, legal, choices = observations.flatten(0, 1), legal.flatten(0, 1), self.lines.choices
        holds = self.lines.hold(states, step) & (legal.double() @ choices.T > 0)
        ranks = holds * (len(choices) - torch.arange(len(choices), device=legal.device))
        order = choices.new_tensor([*map(self.fallbacks.index, range(self.n_actions))])
        preference = (ranks[..., None] * (choices > 0)).amax(1) - order / self.n_actions
        action, chances = best_legal(preference, legal), None
        if self.is_random:
            last = action[:, None] == torch.arange(self.n_actions, device=legal.device)
            chances = (choices[ranks.argmax(1)] * legal).where(holds.any(1, True), last.double())
            chances = chances / chances.sum(1, True)
        nothing, novelty = torch.zeros_like(preference), self.lines.novelty(states)
        return Decision(
            nothing, nothing, action, nothing[:, 0], nothing > 0, novelty, chances, preference
        )

    def actions(self) -> list[str]:
        def worded(chances: list[float]) -> str:
            taken = sorted(zip(chances, self.labels.actions, strict=True), key=lambda x: -x[0])
            shares = [f"{name} for {percent(chance)}" for chance, name in taken if chance]
            return f"at random, {', '.join(shares)}" if shares[1:] else taken[0][1]

        return [*map(worded, self.lines.choices.tolist())]


class AmountRule(Rule, AmountPolicy, tag="amount rule"):
    def choose(
        self, observations: Tensor, step: Step, present: Tensor, given: Tensor | None = None
    ) -> Choice:
        states = observations.flatten(0, 1)
        amounts = self.lines.choices[self.lines.first(states, step)]
        nothing = torch.zeros_like(amounts[:, 0])
        amounts = amounts if given is None else given.flatten(0, 1)
        return Choice(amounts, nothing, nothing, self.lines.novelty(states))

    def actions(self) -> list[str]:
        return [
            ", ".join(
                f"{name} {plain(x, EXACTLY)}"
                for name, x in zip(self.labels.actions, row, strict=True)
            )
            for row in self.lines.choices.tolist()
        ]
