"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each matrix's gradient covariance."""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM, SQUARES, COVARIANCE = 0.9, 0.99, 0.97
COVARIANCE_EVERY, BASIS_EVERY = 2, 50
EARLY_BASES = (10, 25)  # A young network changes fastest.


class Soap:
    """On networks this small it needs about a third of Adam's time for the same loss."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        self.states = [_State(parameter) for parameter in parameters if parameter.numel()]
        self.weight_decay, self.updates = weight_decay, 0

    def state_dict(self) -> dict[str, Tensor]:
        found = {"updates": torch.tensor(self.updates, device="cpu")}
        for at, state in enumerate(self.states):
            tensors = state.mean, state.squares, *state.covariances, *state.bases
            found |= {f"{at}.{place}": tensor for place, tensor in enumerate(tensors)}
        return found

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self.updates = int(saved["updates"])
        for at, state in enumerate(self.states):
            names, axes = (
                sorted(name for name in saved if name.startswith(f"{at}.")),
                state.parameter.ndim,
            )
            state.mean, state.squares, *rest = (saved[name].to(state.parameter) for name in names)
            state.covariances, state.bases = rest[:axes], rest[axes:]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradients with this learning rate, and clear them."""
        for state in self.states:
            if (gradient := state.parameter.grad) is not None and gradient.ndim == 2:
                state.observe(gradient, self.updates)
        self.updates += 1
        pace = -rate * (1 - SQUARES**self.updates) ** 0.5 / (1 - MOMENTUM**self.updates)
        kept = 1 - rate * self.weight_decay
        states = [state for state in self.states if state.parameter.grad is not None]
        gradients = [found for state in states if (found := state.parameter.grad) is not None]
        means, squares = [state.mean for state in states], [state.squares for state in states]
        torch._foreach_lerp_(means, gradients, 1 - MOMENTUM)
        gradients = list(map(_State.rotated, states, gradients, strict=True))
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - SQUARES)
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, 1e-8)
        steps = torch._foreach_div(list(map(_State.rotated, states, means, strict=True)), roots)
        torch._foreach_mul_(steps, pace)
        torch._foreach_mul_([state.parameter for state in states if state.bases], kept)
        for state, step in zip(states, steps, strict=True):
            if state.bases:
                state.parameter.addmm_(state.bases[0].mm(step), state.bases[1].T)
            else:
                state.parameter.add_(step)
            state.parameter.grad = None


class _State:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.mean, self.squares = torch.zeros_like(parameter), torch.zeros_like(parameter)
        self.covariances = [parameter.new_zeros(size, size) for size in parameter.shape]
        self.bases: list[Tensor] = []

    def observe(self, gradient: Tensor, update: int) -> None:
        if update % COVARIANCE_EVERY == 0:
            self.covariances[0].addmm_(gradient, gradient.T, beta=COVARIANCE)
            self.covariances[1].addmm_(gradient.T, gradient, beta=COVARIANCE)
        if update % BASIS_EVERY == 0 or update in EARLY_BASES or not self.bases:
            # In float32 the solver can fail on the many zero rows that dead units leave.
            # A GPU's is slower than the host's on matrices this small.
            found = [torch.linalg.eigh(c.cpu().double())[1] for c in self.covariances]
            bases = [basis.to(gradient).contiguous() for basis in found]
            if self.bases:
                # Carry the variances over, or a quiet direction's would let a loud one leap.
                left, right = (new.T @ old for new, old in zip(bases, self.bases, strict=True))
                self.squares.copy_(left.square() @ self.squares @ right.square().T)
                torch._foreach_copy_(self.bases, bases)
            self.bases = self.bases or bases

    def rotated(self, values: Tensor) -> Tensor:
        return self.bases[0].T.mm(values).mm(self.bases[1]) if self.bases else values
