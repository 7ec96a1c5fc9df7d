"""A shared policy on each agent's own observation."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.embeddings.layers import Dense
from safari_torch.embeddings.scaling import Scaling
from safari_torch.policies.head import Belief, Decision, PessimisticHead
from safari_torch.policies.policy import Policy, Step
from safari_torch.policies.selectors import plurality
from safari_torch.runtime.parts import Part


class Perceptron(Part, tag="perceptron"):
    hidden: Dense
    output: Dense

    @classmethod
    def new(cls, inputs: int, width: int, outputs: int, generator: torch.Generator) -> Perceptron:
        return cls(
            hidden=Dense.new(inputs, width, generator),
            output=Dense.new(width, outputs, generator, gain=0.1),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return self.output(self.hidden(inputs).relu_())


class ReactivePolicy(Policy, tag="reactive policy"):
    """Greedy in the network's outputs, which are its `q_values`. Γ is 0.

    With `vote`, all agents take the action that most of them prefer.
    """

    scaling: Scaling
    network: Perceptron
    vote: bool

    def outputs(self, observations: Tensor, legal: Tensor) -> Tensor:
        """`[..., features] -> [..., actions]`."""
        return self.network(self.scaling(observations).float()).where(legal, -1e4)

    def decide(self, observations: Tensor, step: Step, present: Tensor, legal: Tensor) -> Decision:
        outputs = self.outputs(observations, legal).flatten(0, 1).double()
        head = PessimisticHead(beta=0.0, prior_weight=0.0)
        decision = head(Belief(outputs, torch.zeros_like(outputs)))._replace(
            novelty=0 * outputs[:, 0]
        )
        if self.vote:
            votes = one_hot(decision.action, self.n_actions).unflatten(0, present.shape)
            return decision._replace(action=plurality(votes * present[..., None], legal).flatten())
        return decision
