"""A policy as one function of named tensors, which is what an export holds."""

import copy

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn
from torch.nn.functional import pad

from safari_torch.deployment.kernels import PlainKernel
from safari_torch.embeddings.deep import Features
from safari_torch.embeddings.scaling import Scaling
from safari_torch.policies.amounts import AmountPolicy
from safari_torch.policies.policy import Policy
from safari_torch.policies.serving import Wishes
from safari_torch.runtime.parts import Part
from safari_torch.runtime.seeding import stream

# A column this far from 0, in its own standard deviations, loses too many digits in float32.
FARTHEST_IN_SINGLE = 1e3
REMEMBERED = ("memory", "last_actions", "last_rewards")


def input_dtype(policy: Policy) -> torch.dtype:
    """Float32, unless a column of the log needs more digits."""
    # A constant column has the spread 1, and its digits do not matter.
    centre, spread = _scaling(policy)
    distances = (centre / spread).abs()[spread != 1]
    return torch.float64 if (distances > FARTHEST_IN_SINGLE).any() else torch.float32


def _scaling(policy: Policy) -> Tensor:
    scaling = next(part for part in policy.bare.modules() if isinstance(part, Scaling))
    return torch.stack([scaling.centre, scaling.spread])[:, : policy.n_features].cpu()


def output_names(policy: Policy) -> list[str]:
    first = "actions" if isinstance(policy, AmountPolicy) else "probabilities"
    return [first, *["next_memory"] * bool(policy.senses and policy.senses.memory)]


def made_up(policy: Policy, *shape: int) -> dict[str, Tensor]:
    """Inputs by name, in order, for populations of a `shape`. Both masks rule something out."""
    generator, (centre, spread), senses = stream(0, "export"), _scaling(policy), policy.senses

    def normal(*more: int) -> Tensor:
        return torch.randn(*shape, *more, generator=generator, device="cpu")

    def whole(low: int, high: int, *more: int) -> Tensor:
        return torch.randint(low, high, (*shape, *more), generator=generator, device="cpu")

    states = (centre + spread * normal(policy.n_features)).to(input_dtype(policy))
    step, luck = torch.tensor((policy.horizon or 0) // 2, device="cpu"), normal(policy.n_actions)
    inputs = {"observations": states, "step": step, "present": normal() < 1.3}
    types, has_amounts = None, isinstance(policy, AmountPolicy)
    if senses and senses.types:
        seen = senses.types.seen.nonzero()[:, 0].cpu()
        types = seen[whole(0, len(seen))]
        luck = luck.where(senses.types.allowed.cpu()[types], torch.inf)
    if not has_amounts:
        inputs["legal"] = (luck < 0.85) | (luck == luck.amin(-1, True))
        if policy.budget is not None:  # So that it can be met, and binds
            inputs["legal"] |= policy.budget.uses(luck).sum(0) == 0
    inputs |= {"links": whole(-1, shape[-1], 5)} if senses and senses.links else {}
    inputs |= {} if types is None else {"types": types}
    if senses and senses.memory:
        last = normal(policy.n_actions).double() if has_amounts else whole(-1, policy.n_actions)
        inputs |= zip(REMEMBERED, (normal(senses.memory.size) / 4, last, normal()), strict=True)
    return inputs


class Graph(nn.Module):
    def __init__(self, policy: Policy, names: list[str]) -> None:
        super().__init__()
        policy = copy.deepcopy(policy).cpu().requires_grad_(False)
        self.names, self.senses, self.policy = names, policy.senses, policy.bare
        self.policy.fitted_on = torch.tensor(0)
        for part in [x for x in self.policy.modules() if isinstance(x, Part)]:
            if isinstance(getattr(part, "kernel", None), Kernel) and not isinstance(part, Features):
                part.kernel = PlainKernel(part.kernel)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        given = dict(zip(self.names, inputs, strict=True))
        step = given.pop("step") * (self.policy.horizon is not None)
        # With one more, absent agent, as the trace does not hold for a population of one.
        given = {name: pad(x, (0, 0) * (x.ndim - 2) + (0, 1)) for name, x in given.items()}
        states, present = given["observations"].double(), given["present"]
        states, legal = states.where(present[..., None], 0), given.get("legal", present[..., None])
        bank, memory = self.senses and self.senses.memory, None
        if bank:
            memory = bank.after_action(*(given[name] for name in REMEMBERED))
        if self.senses is not None:
            types = given["types"].where(present, 0) if "types" in given else None
            states, legal = self.senses(states, present, legal, given.get("links"), types, memory)
        answer = self._answer(states, step, present, legal)[:, :-1]
        if not bank or memory is None:
            return answer
        return answer, bank.after_state(memory, states, present)[:, :-1]

    def _answer(self, states: Tensor, step: Tensor, present: Tensor, legal: Tensor) -> Tensor:
        policy = self.policy
        if isinstance(policy, AmountPolicy):
            return policy.amounts(states, step, present).actions
        chances, *_, preference = policy.advice(states, step, present, legal)
        if policy.budget is None:
            return chances.float()
        # Agents that drew from chances alone could pass the budget, so the export draws for them.
        wishes = Wishes(policy.budget, preference, present, chances if policy.splits else None)
        actions = wishes.served(torch.rand_like(preference, dtype=torch.float32))
        return (actions[..., None] == torch.arange(policy.n_actions)).float()
