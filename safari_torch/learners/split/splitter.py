"""The shared stochastic policy: each cell's chances, given the team's state."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from safari_torch.learners.split.cells import Cells
from safari_torch.learners.split.census import Census
from safari_torch.networks.layers import Dense, StepReadout
from safari_torch.parts import Part

WIDTH = 64


class Splitter(Part):
    cells: Cells
    head_count: float
    limits: Tensor  # [2, state], the logged range
    centre: Tensor
    scale: Tensor
    hidden: Dense
    readout: StepReadout
    slopes: Tensor  # [state, cells · actions]
    plan: Tensor  # [functions of the step, cells · actions]
    usual: Tensor  # [steps, cells, actions], the log's own log-shares

    @classmethod
    def new(cls, census: Census, generator: torch.Generator) -> Splitter:
        """One that starts from what the log does."""
        state, pairs = census.state, census.shares[0].numel()
        readout = StepReadout.new(WIDTH, pairs, census.experience.n_steps, generator)
        scale = state.std(0, correction=0).clamp_min(1e-3)
        scale[: census.size] = scale[: census.size].square().mean().sqrt()
        return cls(
            cells=census.cells,
            head_count=census.experience.head_count,
            limits=torch.stack(state.aminmax(dim=0)),
            centre=state.mean(0),
            scale=scale,
            hidden=Dense.new(state.shape[1], WIDTH, generator),
            readout=readout,
            slopes=nn.Parameter(state.new_zeros(state.shape[1], pairs)),
            plan=nn.Parameter(state.new_zeros(readout.basis.shape[1], pairs)),
            usual=(normalize(census.usual(census.shares), p=1, dim=-1) + 1e-4).log(),
        )

    def forward(self, states: Tensor, present: Tensor, steps: Tensor, legal: Tensor) -> Tensor:
        """Standardised `[batch, n, d]` at `steps` `[batch]` give `[batch, n, actions]`."""
        own, there = states.float(), present[..., None].float()
        cells, heads = self.cells(own), there.sum(1).clamp_min(1)
        members = cells[..., None] == torch.arange(self.usual.shape[1], device=cells.device)
        means = (torch.cat([members.float(), own[..., self.cells.shared]], -1) * there).sum(
            1
        ) / heads
        logits = self.logits(torch.cat([means, (heads / self.head_count).log()], 1), steps)
        logits = members.float() @ logits
        return logits.where(legal, -1e4).double().softmax(-1)

    def logits(self, state: Tensor, steps: Tensor) -> Tensor:
        """A team's state `[batch, state]` gives `[batch, cells, actions]`."""
        inputs = (state.clamp(*self.limits) - self.centre) / self.scale
        logits = self.readout(self.hidden(inputs).relu(), steps) + inputs @ self.slopes
        logits = logits + 3 * self.readout.basis[steps] @ self.plan
        return logits.unflatten(1, self.usual.shape[1:]) + self.usual[steps]
