"""The policy that every agent runs on its own state and the mean field."""

import operator
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.errors import PolicyError
from safari_torch.learners.head import Decision
from safari_torch.parts import Part
from safari_torch.seeding import draw

AGENTS_PER_BLOCK = 1 << 13


class Policy(Part):
    """A shared policy for any number of agents.

    Every method takes `observations` `[..., agents, features]` in the log's raw units, the
    `step` counted from 0, and the masks `present` `[..., agents]` and `legal`
    `[..., agents, actions]`. NumPy in gives NumPy out; tensors give tensors.
    """

    n_features: int
    n_actions: int
    horizon: int | None  # None after an ongoing log: the policy then ignores the step.
    occupancy: float  # The log's mean head count over its number of agents.

    def decide(self, observations: Tensor, step: int, present: Tensor, legal: Tensor) -> Decision:
        """The decision for checked float64 populations `[batch, agents, features]`."""
        raise NotImplementedError

    def act(
        self,
        observations: Any,
        step: int | None = None,
        *,
        present: Any = None,
        legal: Any = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """`[..., agents]`: actions drawn from `probabilities`; -1 for absent agents."""
        chances = self._answer("action", observations, step, present, legal)
        # A greedy policy draws nothing, so it leaves the caller's random state alone.
        certain = bool(((chances == 0) | (chances == 1)).all())
        actions = chances.argmax(-1) if certain else draw(chances, generator)
        return _like(observations, actions.where(chances.sum(-1) > 0, -1))

    def probabilities(
        self, observations: Any, step: int | None = None, *, present: Any = None, legal: Any = None
    ) -> Any:
        """`[..., agents, actions]`: the chance of each action; 0 for absent agents."""
        return _like(observations, self._answer("action", observations, step, present, legal))

    def q_values(
        self, observations: Any, step: int | None = None, *, present: Any = None, legal: Any = None
    ) -> Any:
        """`[..., agents, actions]`: the pessimistic Q̂ in reward units.

        It is -inf for illegal actions and 0 for absent agents.
        """
        return _like(observations, self._answer("q", observations, step, present, legal))

    def uncertainty(
        self, observations: Any, step: int | None = None, *, present: Any = None, legal: Any = None
    ) -> Any:
        """`[..., agents, actions]`: Γ in reward units, β·λ^(-1/2) included; 0 for absent agents."""
        return _like(observations, self._answer("uncertainty", observations, step, present, legal))

    def forward(self, observations: Any, step: int | None = None, **masks: Any) -> Any:
        """The same as `probabilities`."""
        return self.probabilities(observations, step, **masks)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the policy into the folder `path`, atomically."""
        from safari_torch.storage import save_policy  # It imports every kind of policy.

        save_policy(self, path, overwrite=overwrite)

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @torch.no_grad()
    def _answer(self, field: str, observations: Any, step: Any, present: Any, legal: Any) -> Tensor:
        states, present, legal = self._check_query(observations, present, legal)
        step = self._check_step(step)
        if not present.numel():
            return states.new_zeros(legal.shape)
        agents = states.shape[-2]
        blocks = (
            array.reshape(-1, *array.shape[states.ndim - 2 :]).split(-(-AGENTS_PER_BLOCK // agents))
            for array in (states, present, legal)
        )
        answers = [
            getattr(self.decide(some, step, there, allowed), field)
            for some, there, allowed in zip(*blocks, strict=True)
        ]
        answer = torch.cat(answers)
        if field == "action":
            answer = one_hot(answer, self.n_actions)
        answer = answer.double().view(legal.shape)
        if field == "q":
            answer = answer.where(legal, -torch.inf)
        return answer.where(present[..., None], 0)

    def _check_step(self, step: Any) -> int:
        if self.horizon is None:
            return 0
        steps = f"a whole number from 0 to {self.horizon - 1}"
        if step is None:
            raise PolicyError(f"this policy is episodic, so it needs step=, {steps}")
        try:
            index = operator.index(step)
        except TypeError as error:
            raise PolicyError(f"step must be {steps}, not {step!r}") from error
        if not 0 <= index < self.horizon:
            raise PolicyError(f"step {index} is outside the horizon; it must be {steps}")
        return index

    def _check_query(
        self, observations: Any, present: Any, legal: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        states = _tensor(observations).to(self.device, torch.float64)
        if states.ndim < 2 or states.shape[-1] != self.n_features:
            raise PolicyError(
                f"observations has shape {list(states.shape)}, "
                f"but the policy needs [..., agents, {self.n_features}]"
            )
        present = self._check_mask("present", present, states.shape[:-1])
        legal = self._check_mask("legal", legal, (*states.shape[:-1], self.n_actions))
        states = states.where(present[..., None], 0)
        for bad, fault in (
            (~states.isfinite(), "observations at {} is not a finite number"),
            (present & ~legal.any(-1), "legal at {} allows no action"),
        ):
            if bad.any():
                raise PolicyError(fault.format(bad.nonzero()[0].tolist()))
        return states, present, legal

    def _check_mask(self, name: str, mask: Any, shape: tuple[int, ...]) -> Tensor:
        given = _tensor(True if mask is None else mask).to(self.device, torch.bool)
        try:
            return given.expand(shape)
        except RuntimeError as error:
            raise PolicyError(
                f"{name} has shape {list(given.shape)}, but the observations need {list(shape)}"
            ) from error


def _tensor(values: Any) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


def _like(observations: Any, answer: Tensor) -> Any:
    if isinstance(observations, Tensor):
        return answer.to(observations.device)
    return answer.cpu().numpy()
