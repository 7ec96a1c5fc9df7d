"""A policy in use, step after step, with its agents' memories."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.policies.queries import Seen, as_tensor, like, read_query, refuse, shaped
from safari_torch.runtime.errors import PolicyError

if TYPE_CHECKING:
    from safari_torch.embeddings.senses.memory import Memory
    from safari_torch.policies.policy import Policy


class Running:
    """Call `act` once at every step, with each agent in the same place as before.

    One that is away is not `present`. New agents may be added at the end.

    Attributes:
        memory: `[..., agents, ·]`, as the last call saw it. The policy's methods take it.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy, self.bare = policy, policy.bare
        self.memory: Tensor | None = None
        self._last: tuple[Tensor, Tensor] | None = None  # The memory so far, and the actions

    @torch.no_grad()
    def act(
        self,
        observations: Any,
        step: int | None = None,
        *,
        rewards: Any = None,
        actions: Any = None,
        **given: Any,
    ) -> Any:
        """As the policy's `act`. A call that raises an error changes nothing.

        Args:
            rewards: `[..., agents]`, of the step before; `None` at the first. Costs are negative.
            actions: What the agents did in that step, if not what the last call gave.
        """
        policy, bank = self.policy, self.policy.senses and self.policy.senses.memory
        if not bank:
            return policy.act(observations, step, **given)
        seen: Any = {name: given.pop(name) for name in Seen.__optional_keys__ & given.keys()}
        memory = self._recalled(bank, as_tensor(observations).shape[:-1], rewards, actions)
        states, present, legal = read_query(policy, observations, seen | {"memory": memory})
        chosen = self.bare.act(states, step, present=present, legal=legal, **given)
        self.memory, self._last = memory, (bank.after_state(memory, states, present), chosen)
        return like(observations, chosen.clone())

    def _recalled(self, bank: Memory, shape: torch.Size, rewards: Any, actions: Any) -> Tensor:
        if self._last is None:
            if rewards is not None:
                raise PolicyError("the first step has no rewards before it; pass rewards=None")
            return bank.decays.new_zeros(*shape, bank.size)
        (memory, taken), uses_rewards = self._last, bool(bank.pay[1])
        before = memory.shape[:-1]
        if shape[:-1] != before[:-1] or shape[-1:] < before[-1:]:
            raise PolicyError(
                f"the observations are of {list(shape)} agents, after {list(before)}; keep each "
                "in its place and mark those who left in present, or call policy.start() again"
            )
        if rewards is None and uses_rewards:
            raise PolicyError("this policy remembers rewards, so it needs the last step's rewards=")
        if actions is not None:
            taken = shaped("actions", actions, taken.shape, taken)
        paid = bank.pay.new_zeros(before)
        if uses_rewards:
            paid = as_tensor(rewards)
            paid = paid[..., : before[-1]] if paid.shape == shape else paid
            paid = shaped("rewards", paid, before, bank.pay)
            refuse(
                bank.coding.acted(taken) & ~paid.isfinite(), "rewards at {} is not a finite number"
            )
        return pad(bank.after_action(memory, taken, paid), (0, 0, 0, shape[-1] - before[-1]))
