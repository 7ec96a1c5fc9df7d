"""What every policy for amounts offers."""

from typing import Any, NamedTuple, NoReturn, Unpack

import torch
from torch import Tensor

from safari_torch.policies.budgets import ByAction, read_budget
from safari_torch.policies.policy import (
    DIVERGED,
    UNFAMILIAR,
    Policy,
    Step,
    by_populations,
)
from safari_torch.policies.queries import Seen, as_tensor, like, read_query, refuse
from safari_torch.runtime.errors import PolicyError


class Choice(NamedTuple):
    """For N agents, in the log's units."""

    amounts: Tensor  # [N, k]
    q: Tensor  # [N], the pessimistic Q̂ of those amounts
    uncertainty: Tensor
    novelty: Tensor


class AmountAdvice(NamedTuple):
    """All that a policy for amounts says about some agents."""

    actions: Any  # [..., agents, k]
    q: Any  # [..., agents]
    uncertainty: Any
    unfamiliar: Any


class AmountPolicy(Policy):
    """A policy whose actions are k amounts, `n_actions`, within `labels.bounds`.

    It draws nothing, and has no `probabilities`. `q_values`, `uncertainty` and `advise` give one
    figure for each agent: of any `actions` `[..., agents, k]`, and by default of its own.
    """

    def choose(
        self, observations: Tensor, step: Step, present: Tensor, given: Tensor | None = None
    ) -> Choice:
        """For checked float64 populations `[batch, agents, features]`, or of `given` amounts."""
        raise NotImplementedError

    def act(
        self,
        observations: Any,
        step: int | None = None,
        *,
        generator: torch.Generator | None = None,
        allocate: bool = False,
        budget: ByAction | None = None,
        spend: float | None = None,
        **seen: Unpack[Seen],
    ) -> Any:
        """`[..., agents, k]`, float64; NaN for absent agents."""
        read_budget(self.labels, budget, None, spend)  # It refuses one.
        return self.advise(observations, step, **seen).actions

    def forward(self, observations: Any, step: int | None = None, **masks: Any) -> Any:
        """The same as `act`."""
        return self.act(observations, step, **masks)

    def probabilities(self, *arguments: Any, **masks: Any) -> NoReturn:
        raise PolicyError("this policy chooses amounts, which have no probabilities; use act")

    def q_values(self, observations: Any, step: int | None = None, **query: Any) -> Any:
        """`[..., agents]`: the pessimistic Q̂ in reward units; 0 for absent agents."""
        return self.advise(observations, step, **query).q

    def uncertainty(self, observations: Any, step: int | None = None, **query: Any) -> Any:
        """`[..., agents]`: Γ in reward units; 0 for absent agents."""
        return self.advise(observations, step, **query).uncertainty

    @torch.no_grad()
    def advise(  # type: ignore[override]
        self,
        observations: Any,
        step: int | None = None,
        *,
        actions: Any = None,
        **seen: Unpack[Seen],
    ) -> AmountAdvice:
        """The amounts, Q̂ and Γ in one pass, and which agents are far from the log."""
        states, present, legal = read_query(self, observations, seen)
        if not legal[present].all():
            raise PolicyError("legal rules out labels, but this policy chooses amounts")
        given = [] if actions is None else [self._check_amounts(actions, present)]
        step, nothing = self._check_step(step), states.new_zeros(legal.shape)
        found = AmountAdvice(nothing, nothing[..., 0], nothing[..., 0], present)
        if present.numel():
            found = AmountAdvice(*by_populations(self.amounts, states, step, present, *given))
        if not (found.q + found.actions.sum(-1))[present].isfinite().all():
            raise PolicyError(f"{DIVERGED}: its values are not finite")
        return AmountAdvice(*(like(observations, part) for part in found))

    def amounts(
        self, observations: Tensor, step: Step, present: Tensor, given: Tensor | None = None
    ) -> AmountAdvice:
        """`advise` for checked float64 populations `[batch, agents, features]`."""
        amounts, q, uncertainty, novelty = (
            part.double().unflatten(0, present.shape)
            for part in self.choose(observations, step, present, given)
        )
        return AmountAdvice(
            amounts.where(present[..., None], torch.nan),
            q.where(present, 0),
            uncertainty.where(present, 0),
            (novelty > UNFAMILIAR) & present,
        )

    def _check_amounts(self, actions: Any, present: Tensor) -> Tensor:
        given, shape = as_tensor(actions), (*present.shape, self.n_actions)
        try:
            if given.shape[-1:] != shape[-1:]:
                raise RuntimeError
            given = given.to(self.device, torch.float64).expand(shape).where(present[..., None], 0)
        except RuntimeError as error:
            raise PolicyError(
                f"actions has shape {list(given.shape)}, but the observations need {list(shape)}"
            ) from error
        refuse(~given.isfinite(), "actions at {} is not a finite number")
        return given
