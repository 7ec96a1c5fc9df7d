"""A policy that acts greedily on one network's outputs."""

import torch
from torch import Tensor

from safari_torch.embeddings.encoder import Encoder
from safari_torch.embeddings.scaling import Scaling
from safari_torch.learners.head import Belief, Decision, PessimisticHead
from safari_torch.learners.policy import Policy, Step
from safari_torch.networks.layers import Network


class NetworkPolicy(Policy):
    """`Q = offset + unit · network(ω)`. There is no posterior, so Γ is 0."""

    scaling: Scaling
    encoder: Encoder
    network: Network
    offset: float
    unit: float

    def decide(self, observations: Tensor, step: Step, present: Tensor, legal: Tensor) -> Decision:
        seen, excess = self.encoder(
            self.scaling(observations).where(present[..., None], 0), present
        )
        steps = torch.zeros_like(excess, dtype=torch.long) + step
        q = self.offset + self.unit * self.network(seen, steps).double()
        head = PessimisticHead(beta=0.0, prior_weight=0.0)
        return head(Belief(q, torch.zeros_like(q), legal.flatten(0, 1)))._replace(novelty=excess)
