"""A policy that acts greedily on one network's outputs."""

import torch
from torch import Tensor

from safari_torch.embeddings.deep import Trunk
from safari_torch.embeddings.encoder import Encoder
from safari_torch.embeddings.layers import Readout
from safari_torch.policies.head import Belief, Decision, PessimisticHead
from safari_torch.policies.policy import Policy, Step


class NetworkPolicy(Policy, tag="network policy"):
    """`Q = offset + unit · network(ω)`. There is no posterior, so Γ is 0."""

    encoder: Encoder
    trunk: Trunk
    readout: Readout
    offset: float
    unit: float

    def decide(self, observations: Tensor, step: Step, present: Tensor, legal: Tensor) -> Decision:
        inputs, excess = self.encoder(observations, present)
        step = self.readout.basis.new_zeros(1).long() + step
        outputs = self.readout(self.trunk(inputs), step, inputs.crowd[:, None])
        q = self.offset + self.unit * outputs.flatten(0, 1).double()
        head = PessimisticHead(beta=0.0, prior_weight=0.0)
        decision = head(Belief(q, torch.zeros_like(q), legal.flatten(0, 1)))
        return decision._replace(novelty=excess.flatten())
