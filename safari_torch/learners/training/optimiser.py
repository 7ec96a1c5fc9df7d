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
        self.updates += 1
        debias = (1 - SQUARES**self.updates) ** 0.5 / (1 - MOMENTUM**self.updates)
        for state in self.states:
            parameter = state.parameter
            if parameter.grad is None:
                continue
            if parameter.ndim == 2:
                state.observe(parameter.grad, self.updates - 1)
                parameter.mul_(1 - rate * self.weight_decay)
            parameter.add_(state.direction(parameter.grad), alpha=-rate * debias)
            parameter.grad = None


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
            bases = [
                torch.linalg.eigh(c.double())[1].to(c.dtype).contiguous() for c in self.covariances
            ]
            if self.bases:
                # Carry the variances over, or a quiet direction's would let a loud one leap.
                left, right = (new.T @ old for new, old in zip(bases, self.bases, strict=True))
                self.squares = left.square() @ self.squares @ right.square().T
            self.bases = bases

    def direction(self, gradient: Tensor) -> Tensor:
        mean = self.mean.lerp_(gradient, 1 - MOMENTUM)
        if self.bases:
            left, right = self.bases
            gradient, mean = left.T @ gradient @ right, left.T @ mean @ right
        self.squares.mul_(SQUARES).addcmul_(gradient, gradient, value=1 - SQUARES)
        step = mean / self.squares.sqrt().add_(1e-8)
        return left @ step @ right.T if self.bases else step
