"""Finding the ways in which agents get in each other's way.

A load is a convex function of the team's state-and-action embedding. The critic prices each one.
The squared shares of the actions are always loads, so that shares which the log never shows count
as uncertain. Further loads are sums of hinges, learned from what the critic cannot explain.
For amounts, the team's mean of each, less the clone's, stands for an action's share.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from safari_torch.embeddings.deep import CROWD_KIND
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.experience import Experience
from safari_torch.learners.safari.features import Described
from safari_torch.learners.safari.hinges import fit_hinges
from safari_torch.policies.selectors import Crowding


class Loads(NamedTuple):
    crowding: Crowding  # Without prices
    members: Tensor  # [loads, hinges + actions], what each load sums
    kinds: Tensor  # [loads], each one's block in the posterior; -1 for the squares
    shown: Tensor  # [S + 1, E, W, ψ]
    embeddings: Tensor  # [S, E, ψ · actions]
    values: Tensor  # [S, E, loads]
    means: Tensor  # [loads]

    @classmethod
    def of_shares(cls, described: Described) -> Loads:
        """The squared shares alone."""
        experience, kinds = described.experience, described.representation.features.kinds
        counts = taken = experience.by_slot(experience.acted.float())
        if described.climber is not None:
            taken = counts * experience.surprises / 2
        actions, active = taken.shape[-1], experience.active
        most = max(2, min(3 * CONSTANTS.block // 2, CONSTANTS.by_action // 4 // actions))
        columns = (kinds < CROWD_KIND).nonzero()[:most, 0]
        shown = described.features[..., columns]
        embeddings = shown[:-1].mT @ (taken / counts.sum((2, 3), keepdim=True).clamp_min(1))
        shares = embeddings[active][:, 0]
        usual = shares.mean(0)
        crowding = Crowding(
            columns=columns,
            directions=usual.new_zeros(len(columns) * actions, 1),
            kinks=usual.new_zeros(experience.horizon or 1, 1),
            usual=torch.stack([usual, *shares.aminmax(dim=0)]),
            prices=usual[None],
            turns=CONSTANTS.turns[-1],
        )
        values = CONSTANTS.curvature * (embeddings[:, :, 0] - usual).square()
        # An agent alone crowds no one, and its square would pose as the action's own effect.
        is_alone = experience.acted.sum(-1) == 1
        values[is_alone] = values[active & ~is_alone].mean(0).nan_to_num(0)
        members = CONSTANTS.curvature * torch.eye(actions + 1, device=usual.device)[1:]
        kinds, means = columns.new_full((actions,), -1), values[active].mean(0).double()
        return cls(crowding, members, kinds, shown, embeddings.flatten(2), values, means)

    def priced(self, prices: Tensor) -> Crowding:
        """The crowding at `prices` `[steps, loads + actions]`, the last for shares out of range."""
        beyond = CONSTANTS.curvature * torch.eye(self.crowding.usual.shape[1], device=prices.device)
        return self.crowding.but(prices=prices.float() @ torch.block_diag(self.members, beyond))

    def with_hinges(
        self, experience: Experience, unexplained: Tensor, generator: torch.Generator
    ) -> Loads | None:
        """With a further load, if one clearly explains what is left of the teams' rewards."""
        usable = experience.active
        steps, episodes = usable.nonzero().unbind(1)
        if len(steps) < CONSTANTS.fewest_updates or not (unit := unexplained[usable].std()) > 1e-3:
            return None
        inputs, wanted = self.embeddings[usable], unexplained[usable] / unit
        centre, spread = inputs.mean(0), inputs.var(0).sum().sqrt().clamp_min(1e-9) / 3
        fitted = (experience.rewards.sum(-1).float() / experience.head_count - unexplained)[usable]
        fitted = ((fitted - fitted.mean()) / fitted.std()).nan_to_num(0)
        inputs = torch.cat([(inputs - centre) / spread, fitted[:, None]], 1)
        units = (
            episodes if usable.shape[1] >= CONSTANTS.held_out else torch.ones_like(steps).cumsum(0)
        )
        held, horizon = units % CONSTANTS.held_out == 1, experience.horizon or 1
        model = fit_hinges(inputs, steps.clamp_max(horizon - 1), wanted, held, horizon, generator)
        if model is None:
            return None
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
