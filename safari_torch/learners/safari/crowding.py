"""Finding the ways in which agents get in each other's way.

A load is a convex function of the team's state-and-action embedding. The critic prices each one.
The squared shares of the actions are always loads, so that shares which the log never shows count
as uncertain. Further loads are sums of hinges, learned from what the critic cannot explain.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from safari_torch.embeddings.layers import Dense, step_basis
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.experience import Experience
from safari_torch.learners.safari.features import Described
from safari_torch.learners.training.descent import Schedule, train
from safari_torch.policies.selectors import Crowding
from safari_torch.runtime.monitor import Monitor


class Loads(NamedTuple):
    crowding: Crowding  # Without prices
    members: Tensor  # [loads, hinges + actions], what each load sums
    kinds: Tensor  # [loads], each one's block in the posterior; -1 for the squares
    shown: Tensor  # [S + 1, E, W, ψ]
    embeddings: Tensor  # [S, E, ψ · actions]
    values: Tensor  # [S, E, loads]
    means: Tensor  # [loads]

    @classmethod
    def of_shares(cls, experience: Experience, described: Described) -> Loads:
        """The squared shares alone."""
        kinds, actions = described.representation.features.kinds, experience.n_actions
        columns = (kinds <= 2).nonzero()[
            : max(2, min(3 * CONSTANTS.block // 2, CONSTANTS.by_action // 4 // actions)), 0
        ]
        shown, taken = (
            described.features[..., columns],
            experience.by_cell(experience.acted.float()),
        )
        embeddings = shown[:-1].mT @ (taken / taken.sum((2, 3), keepdim=True).clamp_min(1))
        active = experience.acted.any(-1)
        shares = embeddings[active][:, 0]
        usual = shares.mean(0)
        crowding = Crowding(
            columns=columns,
            directions=usual.new_zeros(len(columns) * actions, 1),
            kinks=usual.new_zeros(experience.horizon or 1, 1),
            usual=torch.stack([usual, *shares.aminmax(dim=0)]),
            prices=usual[None],
            turns=CONSTANTS.turns,
        )
        values = CONSTANTS.curvature * (embeddings[:, :, 0] - usual).square()
        members = CONSTANTS.curvature * torch.eye(actions + 1, device=usual.device)[1:]
        means = values[active].mean(0).double()
        return cls(
            crowding,
            members,
            columns.new_full((actions,), -1),
            shown,
            embeddings.flatten(2),
            values,
            means,
        )

    def priced(self, prices: Tensor) -> Crowding:
        """The crowding at `prices` `[steps, loads + actions]`, the last for shares out of range."""
        beyond = CONSTANTS.curvature * torch.eye(self.crowding.usual.shape[1], device=prices.device)
        return self.crowding.but(prices=prices.float() @ torch.block_diag(self.members, beyond))

    def with_hinges(
        self, targets: Tensor, unexplained: Tensor, usable: Tensor, generator: torch.Generator
    ) -> Loads:
        """Add a load if it clearly explains what is left of the teams' `targets` `[S, E]`."""
        steps, episodes = usable.nonzero().unbind(1)
        if len(steps) < CONSTANTS.fewest_updates or not unexplained[usable].std() > 1e-3:
            return self
        inputs, unit = self.embeddings[usable], unexplained[usable].std()
        centre, spread = inputs.mean(0), inputs.var(0).sum().sqrt().clamp_min(1e-9) / 3
        fitted = (targets - unexplained)[usable]
        inputs = (
            torch.cat(
                [
                    inputs - centre,
                    ((fitted - fitted.mean()) / fitted.std()).nan_to_num(0)[:, None] * spread,
                ],
                1,
            )
            / spread
        )
        wanted, steps = unexplained[usable] / unit, steps.clamp_max(len(self.crowding.kinks) - 1)
        units = (
            episodes
            if usable.shape[1] >= CONSTANTS.held_out
            else torch.arange(len(steps), device=steps.device)
        )
        held, rows = ((units % CONSTANTS.held_out == 1) == side for side in (True, False))
        rows = rows.nonzero()[:, 0]

        def loss(model: _Hinges, at: Tensor) -> Tensor:
            return (model(inputs[at], steps[at]) - wanted[at]).square().mean()

        size = CONSTANTS.batch // 4
        updates = min(CONSTANTS.updates // 2, len(rows))
        model = train(
            _Hinges(inputs.shape[1], len(self.crowding.kinks), generator),
            lambda model: loss(
                model,
                rows[torch.randint(len(rows), (size,), generator=generator, device=rows.device)],
            ),
            lambda model: float(loss(model, held)),
            Schedule("crowding", updates, 2 * CONSTANTS.rate, weight_decay=0.01),
            Monitor(),
        )
        gains = wanted[held].square() - (model(inputs[held], steps[held]) - wanted[held]).square()
        if (
            gains.mean() - 2 * gains.std() / len(gains) ** 0.5
            <= CONSTANTS.clearly * wanted[held].square().mean()
        ):
            return self
        directions = model.loads.weight.T / spread
        kinks = model.basis @ model.kinks + model.loads.bias - centre @ directions
        sizes, old = unit * model.sizes.exp(), self.crowding
        at = torch.arange(len(usable), device=kinks.device).clamp_max(len(kinks) - 1)
        values = softplus(self.embeddings @ directions + kinks[at, None]) @ sizes
        return self._replace(
            crowding=old.but(
                directions=torch.cat([directions, old.directions], 1),
                kinks=torch.cat([kinks, old.kinks], 1),
            ),
            members=torch.block_diag(sizes, self.members),
            kinds=torch.cat([self.kinds.max()[None] + 1, self.kinds]),
            values=torch.cat([values[..., None], self.values], -1),
            means=torch.cat([values[usable].mean()[None].double(), self.means]),
        )


class _Hinges(nn.Module):
    """`linear(m, the critic's fit) + level[step] - Σ_k size_k · softplus(u_k·m + kink_k[step])`."""

    basis: Tensor

    def __init__(self, inputs: int, steps: int, generator: torch.Generator) -> None:
        super().__init__()
        self.loads = Dense.new(inputs - 1, CONSTANTS.hinges, generator, gain=inputs**0.5 / 2)
        self.linear = Dense.new(inputs, 1, generator, gain=0.0)
        self.register_buffer("basis", step_basis(steps, generator.device))
        self.kinks = nn.Parameter(self.basis.new_zeros(self.basis.shape[1], CONSTANTS.hinges))
        self.levels = nn.Parameter(self.basis.new_zeros(self.basis.shape[1]))
        self.sizes = nn.Parameter(self.basis.new_full((CONSTANTS.hinges,), -3.0))

    def forward(self, inputs: Tensor, steps: Tensor) -> Tensor:
        basis = self.basis[steps]
        hinges = softplus(self.loads(inputs[:, :-1]) + basis @ self.kinks)
        return self.linear(inputs)[:, 0] + basis @ self.levels - hinges @ self.sizes.exp()
