"""Policies that take amounts straight from a network. There is no posterior, so Γ is 0."""

import torch
from torch import Tensor

from safari_torch.embeddings.amounts import AmountScale
from safari_torch.embeddings.deep import Trunk
from safari_torch.embeddings.encoder import Encoder, Inputs
from safari_torch.embeddings.layers import Dense, Readout
from safari_torch.policies.amounts import AmountPolicy, Choice
from safari_torch.policies.modes import Modes
from safari_torch.policies.policy import Step
from safari_torch.runtime.parts import Part


class TwinCritic(Part, tag="twin critic"):
    """Two estimates of Q on one trunk."""

    trunk: Trunk
    layers: list[Dense]  # Each reads the trunk and the amounts.
    readouts: list[Readout]

    def forward(self, inputs: Inputs, steps: Tensor, amounts: Tensor) -> Tensor:
        """Scaled `amounts` `[..., n, k]` give `[..., n, 2]`."""
        joined = torch.cat([self.trunk(inputs), amounts], -1)
        twins = zip(self.layers, self.readouts, strict=True)
        crowd = inputs.crowd[:, None]
        return torch.cat([last(layer(joined).relu(), steps, crowd) for layer, last in twins], -1)


class NetworkAmountPolicy(AmountPolicy, tag="network amount policy"):
    """With a `critic`, the amounts are the tanh of the outputs, and `Q = offset + unit · critic`.

    Without, the outputs are `Modes`. It takes the likeliest, and Q is a relative log density.
    """

    encoder: Encoder
    trunk: Trunk
    readout: Readout
    scale: AmountScale
    critic: TwinCritic | None
    offset: float
    unit: float

    def choose(
        self, observations: Tensor, step: Step, present: Tensor, given: Tensor | None = None
    ) -> Choice:
        inputs, excess = self.encoder(observations, present)
        step = self.readout.basis.new_zeros(1).long() + step
        outputs = self.readout(self.trunk(inputs), step, inputs.crowd[:, None]).flatten(0, 1)
        modes = Modes.of(outputs, self.scale) if self.critic is None else None
        own = self.scale.restored(outputs.tanh() if modes is None else modes.likeliest())
        amounts = own if given is None else given.flatten(0, 1)
        if self.critic is not None:
            q = self.critic(inputs, step, self.scale(amounts).unflatten(0, present.shape)).amin(-1)
        elif modes is not None:
            q = modes.judge(self.scale(amounts).T[:, None])[0]
        q = self.offset + self.unit * q.flatten().double()
        return Choice(amounts, q, torch.zeros_like(q), excess.flatten())
