"""The policy that every agent runs on its own state and the mean field."""

import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, Unpack

import torch
from torch import Tensor

from safari_torch.data.agent_types import renumbered
from safari_torch.data.fingerprints import fingerprints
from safari_torch.data.labels import Labels
from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.senses.senses import Senses
from safari_torch.policies.budgets import Budget, ByAction, read_budget
from safari_torch.policies.head import Decision
from safari_torch.policies.queries import Seen, like, read_query
from safari_torch.policies.running import Running
from safari_torch.policies.saving import save_policy
from safari_torch.policies.serving import Queue, Wishes
from safari_torch.runtime.errors import PolicyError
from safari_torch.runtime.memory import block_size
from safari_torch.runtime.parts import Part
from safari_torch.runtime.seeding import allocate as allocate_shares
from safari_torch.runtime.seeding import draw

AGENTS_PER_BLOCK = 1 << 13
UNFAMILIAR = 0.1
DIVERGED = "this policy diverged in training and must be fitted again"
Step = int | Tensor  # An export takes it as a tensor with no axes.


class Advice(NamedTuple):
    """All that a policy says about some agents."""

    probabilities: Any  # [..., agents, actions]
    q: Any  # [..., agents, actions]
    uncertainty: Any  # [..., agents, actions]
    unfamiliar: Any  # [..., agents], true where the state is far from any in the log


def log_fields(
    log: Trajectories, horizon: int | None, open_ended: bool, device: torch.device
) -> dict[str, Any]:
    """What every policy keeps of the log that it was fitted on."""
    return {
        "n_features": log.n_features,
        "n_actions": log.n_actions,
        "horizon": horizon,
        "open_ended": open_ended,
        "occupancy": log.head_count / log.n_agents,
        "labels": log.labels,
        "fitted_on": fingerprints(log).to(device),
    }


class Policy(Part):
    """A shared policy for any number of agents.

    Every method takes `observations` `[..., agents, features]` in the log's raw units, the
    `step` counted from 0, and the masks `present` `[..., agents]` and `legal`
    `[..., agents, actions]`. A policy whose log had them needs `links` `[..., agents, k]` and
    `types` `[..., agents]` too. NumPy in gives NumPy out; tensors give tensors.
    """

    n_features: int
    n_actions: int
    horizon: int | None  # None after an ongoing log: the policy then ignores the step.
    open_ended: bool  # Episodes end by themselves, so the horizon is no deadline.
    occupancy: float  # The log's mean head count over its number of agents.
    labels: Labels
    fitted_on: Tensor  # The log's fingerprints, so that the policy is never judged on it.
    budget: Budget | None = None
    senses: Senses | None = None

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.verdict: dict[str, str] | None = None  # Its run's `verdict` and `reason`

    def decide(self, observations: Tensor, step: Step, present: Tensor, legal: Tensor) -> Decision:
        """The decision for checked float64 populations `[batch, agents, ·]`, once widened."""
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
        """`[..., agents]`: actions drawn from `probabilities`; -1 for absent agents.

        With `allocate`, each split is rounded across like agents instead of sampled for each.
        They never pass the policy's budget, which `budget` and `spend` change as in `within`.
        """
        if budget is not None or spend is not None:
            return self.within(budget, spend=spend).act(
                observations, step, generator=generator, **seen
            )
        if self.budget is not None:
            advice, wishes = self.wish(observations, step, **seen)
            return like(observations, wishes.draw(generator)[0].view_as(advice.unfamiliar))
        chances = self.deliberate(observations, step, **seen)[0].probabilities
        # A greedy policy draws nothing, so it leaves the caller's random state alone.
        certain = bool(((chances == 0) | (chances == 1)).all())
        choose = allocate_shares if allocate else draw
        actions = chances.argmax(-1) if certain else choose(chances, generator)
        return like(observations, actions.where(chances.sum(-1) > 0, -1))

    def start(self) -> Running:
        """An actor for one run of a population, which keeps its agents' memories."""
        return Running(self)

    @property
    def bare(self) -> Self:
        """This policy for states that its senses have widened already."""
        if self.senses is None:
            return self
        width = self.n_features + len(self.senses.columns)
        return self.but(senses=None, n_features=width, labels=self.senses.wider(self.labels))

    def on(self, log: Trajectories) -> tuple[Self, Trajectories]:
        """The `bare` policy, and `log` with the states that it takes."""
        if self.senses is None:
            return self, log if log.is_widened else log.but(is_widened=True)
        log = log.to(self.device)
        if self.senses.types is not None and log.types is not None:
            types = renumbered(
                log.types, log.acted, log.labels, self.labels, self.senses.types.seen
            )
            log = log.but(types=types, labels=replace(log.labels, types=self.labels.types))
        return self.bare, self.senses.widen(log)

    def within(
        self,
        budget: ByAction | None = None,
        *,
        prices: ByAction | None = None,
        spend: float | None = None,
    ) -> Self:
        """This policy with other limits. Those not named stay, and `inf` lifts one."""
        other = self.but(budget=read_budget(self.labels, budget, prices, spend, self.budget))
        other.verdict = self.verdict
        return other

    def queue(
        self,
        observations: Any,
        step: int | None = None,
        *,
        generator: torch.Generator | None = None,
        **seen: Unpack[Seen],
    ) -> Queue:
        """As `act` within a budget, with each agent's priority and rank."""
        advice, wishes = self.wish(observations, step, **seen)
        found = wishes.queue(generator)
        return Queue(*(like(observations, x.view_as(advice.unfamiliar)) for x in found))

    def probabilities(
        self, observations: Any, step: int | None = None, **seen: Unpack[Seen]
    ) -> Any:
        """`[..., agents, actions]`: the chance of each action; 0 for absent agents."""
        return self.advise(observations, step, **seen).probabilities

    def q_values(self, observations: Any, step: int | None = None, **seen: Unpack[Seen]) -> Any:
        """`[..., agents, actions]`: the pessimistic Q̂ in reward units.

        It is -inf for illegal actions and 0 for absent agents.
        """
        return like(observations, self._consult(observations, step, seen)[0].q)

    def uncertainty(self, observations: Any, step: int | None = None, **seen: Unpack[Seen]) -> Any:
        """`[..., agents, actions]`: Γ in reward units, β·λ^(-1/2) included; 0 for absent agents."""
        return like(observations, self._consult(observations, step, seen)[0].uncertainty)

    def advise(self, observations: Any, step: int | None = None, **seen: Unpack[Seen]) -> Advice:
        """The probabilities, Q̂ and Γ in one pass, and which agents are far from the log."""
        found = self.deliberate(observations, step, **seen)[0]
        return Advice(*(like(observations, part) for part in found))

    def forward(self, observations: Any, step: int | None = None, **masks: Any) -> Any:
        """The same as `probabilities`."""
        return self.probabilities(observations, step, **masks)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the policy into the folder `path`, atomically."""
        self.check()
        save_policy(self, path, overwrite=overwrite)

    def check(self) -> None:
        """Raise `PolicyError` if the fit that gave this policy diverged."""
        for name, values in self.state_dict().items():
            if values.isnan().any():
                raise PolicyError(f"{DIVERGED}: its {name} holds NaN")

    @property
    def deadline(self) -> int | None:
        """The number of steps that the policy can act for, if there is a limit."""
        return None if self.open_ended else self.horizon

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @property
    def splits(self) -> bool:
        """Whether like agents draw their actions, and do not all take the best."""
        return False

    def advice(
        self, observations: Tensor, step: Step, present: Tensor, legal: Tensor
    ) -> tuple[Tensor, ...]:
        """For checked float64 populations `[batch, agents, features]`, and before any budget.

        Gives the fields of `Advice`, and then the preferences, which are -inf where ruled out.
        """
        decision = self.decide(observations, step, present, legal)
        chances = decision.chances
        if chances is None:
            chances = decision.action[:, None] == torch.arange(self.n_actions, device=legal.device)
        preference = decision.q if decision.preference is None else decision.preference
        chances, q, uncertainty, preference = (
            values.double().unflatten(0, present.shape)
            for values in (chances, decision.q, decision.uncertainty, preference)
        )
        there = present[..., None]
        assert decision.novelty is not None
        return (
            chances.where(there, 0),
            q.where(legal, -torch.inf).where(there, 0),
            uncertainty.where(there, 0),
            (decision.novelty.unflatten(0, present.shape) > UNFAMILIAR) & present,
            preference.where(legal & there, -torch.inf),
        )

    def wish(self, observations: Any, step: Any, **seen: Unpack[Seen]) -> tuple[Advice, Wishes]:
        """The advice before the budget, as tensors, and what the budget is shared out by."""
        if self.budget is None:
            raise PolicyError("this policy has no budget; give it one with within(budget=...)")
        advice, preference, present = self._consult(observations, step, seen)
        shape = present.shape[:-1].numel(), *preference.shape[-2:]
        split = advice.probabilities.view(shape) if self.splits else None
        return advice, Wishes(
            self.budget, preference.view(shape), present.reshape(shape[:2]), split
        )

    def deliberate(
        self, observations: Any, step: Any, **seen: Unpack[Seen]
    ) -> tuple[Advice, Tensor]:
        """The advice as tensors, and the preferences behind it, before any budget."""
        if self.budget is None:
            return self._consult(observations, step, seen)[:2]
        advice, wishes = self.wish(observations, step, **seen)
        chances, preference = (x.view_as(advice.q) for x in (wishes.chances(), wishes.preference))
        return advice._replace(probabilities=chances), preference

    @torch.no_grad()
    def _consult(self, observations: Any, step: Any, seen: Seen) -> tuple[Advice, Tensor, Tensor]:
        states, present, legal = read_query(self, observations, seen)
        step = self._check_step(step)
        if not present.numel():
            nothing = states.new_zeros(legal.shape)
            return Advice(nothing, nothing, nothing, present), nothing, present
        *fields, preference = by_populations(self.advice, states, step, present, legal)
        advice = Advice(*fields)
        if not (advice.q.where(legal, 0) + advice.probabilities).isfinite().all():
            raise PolicyError(f"{DIVERGED}: its values are not finite")
        return advice, preference, present

    def _check_step(self, step: Any) -> int:
        if self.horizon is None:
            return 0
        steps = "a whole number from 0" + f" to {self.horizon - 1}" * (not self.open_ended)
        if step is None:
            raise PolicyError(f"this policy is episodic, so it needs step=, {steps}")
        try:
            index = operator.index(step)
        except TypeError as error:
            raise PolicyError(f"step must be {steps}, not {step!r}") from error
        if not 0 <= index < (self.deadline or math.inf):
            raise PolicyError(f"step {index} is outside the horizon; it must be {steps}")
        return index


def by_populations(
    function: Callable[..., Sequence[Tensor]],
    states: Tensor,
    step: int,
    present: Tensor,
    *more: Tensor,
) -> Iterator[Tensor]:
    """`function` of populations `[batch, agents, ...]`, in blocks, for any leading axes."""
    size = -(-block_size(AGENTS_PER_BLOCK, states.device) // states.shape[-2])
    blocks = (
        array.reshape(-1, *array.shape[states.ndim - 2 :]).split(size)
        for array in (states, present, *more)
    )
    answers = [function(some, step, *rest) for some, *rest in zip(*blocks, strict=True)]
    joined = (torch.cat(parts) for parts in zip(*answers, strict=True))
    return (part.view(*present.shape, *part.shape[2:]) for part in joined)
