"""Choosing amounts: climbing `Q̃ - Γ` plus the prior, within the bounds and the log's support."""

from typing import Any

import torch
from torch import Tensor

from safari_torch.embeddings.amounts import AmountKernel, AmountScale
from safari_torch.policies.head import PessimisticHead
from safari_torch.policies.modes import LEAST_REACH, Modes, best_of
from safari_torch.policies.selectors import Split, repeat
from safari_torch.runtime.parts import Part

POINTS = 7  # On a line along one amount
UNSUPPORTED = -1e20


class Climber(Part, tag="climber"):
    """What a choice of amounts needs to know of the log."""

    scale: AmountScale
    kernel: AmountKernel
    reach: float  # Amounts that are more remote from the clone's modes have no support.
    turns: int
    narrowing: float  # Of the line, from one turn to the next
    leverages: Tensor | None = None  # [D]: `Σ leverages · φ²` is the doubt in the clone's edge.

    def reaches(self, features: Tensor) -> Tensor | float:
        """`[N, D] -> [N]`: the support is narrower in states that the log shows less often."""
        if self.leverages is None:
            return self.reach
        kept = (1 - (features.square() @ self.leverages).sqrt()).relu()
        return LEAST_REACH + (self.reach - LEAST_REACH) * kept**2

    def terms(self, amounts: Tensor, usual: Tensor) -> Tensor:
        """`[N, k] -> [N, T]`: the kernel's terms, less their means, for `Modes.usual`."""
        return (self.kernel.plain(amounts.T) - usual[:, 0]).T @ self.kernel.mix

    def slopes(self, weights: Tensor, draws: Tensor) -> Tensor:
        """`[P, T, 1 + draws]`: the weights of the kernel's plain functions, and their errors.

        From `weights` `[T + 1, D]` and `draws` `[P, draws, T + 1]`, which are for `as_mixture`.
        """
        both = torch.cat([(weights - weights[:1])[:, : len(draws)].T[:, None].float(), draws], 1)
        return self.kernel.mix @ (both[..., 1:] - both[..., :1]).mT


class Landscape:
    """`Q̃(ω, a)` less its mean under the logging policy, in N states, for any scaled amounts.

    Args:
        features: `[N, D]`.
        cloned: `[N, ·]`, the clone's outputs.
        slopes: As `Climber.slopes` gives them.
        noise: `[]`, the deviation of one target.
    """

    def __init__(
        self, climber: Climber, features: Tensor, cloned: Tensor, slopes: Tensor, noise: Tensor
    ) -> None:
        self.climber, self.modes, self.noise = climber, Modes.of(cloned, climber.scale), noise
        table = slopes.flatten(1).T @ features[:, : len(slopes)].T
        self.table = table.unflatten(0, slopes.shape[1:])[:, :, None]  # [T, 1 + draws, 1, N]
        self.usual, self.reach = self.modes.usual(climber.kernel), climber.reaches(features)

    def contrasts(self, amounts: Tensor) -> tuple[Tensor, Tensor]:
        """`[k, G, N]` gives the contrast's mean and its deviation, each `[G, N]`."""
        plain = self.climber.kernel.plain(amounts) - self.usual
        # A batched product of so many small matrices takes four times as long.
        found = self.table[0] * plain[0]
        for term in range(1, len(plain)):
            found.addcmul_(self.table[term], plain[term])
        return found[0], found[1:].square().mean(0).sqrt()

    def shares(self, amounts: Tensor) -> Tensor:
        """`[N, k]`: the amounts beyond the log's usual ones, which vary about as a coin does."""
        return (amounts - self.usual[: amounts.shape[1], 0].T) * self.climber.kernel.share_slopes

    def at(self, amounts: Tensor) -> tuple[Tensor, Tensor]:
        """As `contrasts`, for `[N, k]`, with a further doubt beyond the log's support."""
        mean, width = self.contrasts(amounts.T[:, None])
        beyond = (self.modes.judge(amounts.T[:, None])[1] - self.reach).relu()
        return mean[0], (width + self.noise * beyond.sqrt())[0]

    def climb(self, head: PessimisticHead, split: Split | None = None) -> Tensor:
        """The best amounts `[N, k]`, by searching ever shorter lines along each amount in turn.

        With a `split`, each search pays the tolls that the team's amounts so far imply.
        """
        climber, modes, scale = self.climber, self.modes, self.climber.scale
        count, strides = len(scale.low), scale.strides[:, None, None]
        least, most = (scale(end)[:, None, None] for end in scale.bounds)
        low, high = (end.clamp(least, most) for end in modes.hull(self.reach))
        signs = (1 - 2 * torch.arange(2, device=low.device)).expand(count, 2)
        typical = self.contrasts(modes.around(signs))[1].unflatten(0, (-1, 2)).square().mean(1)
        usual = (typical * modes.log_weights[:, 0].exp()).sum(0).sqrt()
        pull = head.prior_weight * (usual + 1e-3 * self.noise)
        places = torch.linspace(0, 1, POINTS, device=low.device)[:, None]
        axes = torch.eye(count, dtype=torch.bool, device=low.device)[..., None, None]
        tolls = None if split is None else split.tolls()

        def best(amounts: Tensor, prices: Tensor | None = None) -> Tensor:
            steps = ((amounts + 1) / strides.clamp_min(1e-9)).round()
            amounts = (steps * strides - 1).where(strides > 0, amounts).clamp(least, most)
            (mean, width), (log_prior, remoteness) = self.contrasts(amounts), modes.judge(amounts)
            preference = mean - head.beta * width + pull * log_prior
            if prices is not None:
                preference = preference - (prices[:, None] * amounts).sum(0)
            is_supported = remoteness <= self.reach * (1 + 1e-4)
            return best_of(amounts, preference.where(is_supported, UNSUPPORTED * remoteness))

        def improve(turn: Any, chosen: Tensor) -> Tensor:
            length = (high - low) * climber.narrowing**turn
            for axis in range(count):
                prices = None
                if split is not None and tolls is not None:
                    shares = self.shares(chosen.T).unflatten(0, split.shares.shape)
                    prices = split.features @ tolls.slopes(split.embed(shares))
                    prices = (prices.flatten(0, 1) * climber.kernel.share_slopes).T
                start = (chosen[:, None] - length / 2).clamp(low, high - length)
                line = (start + length * places).where(axes[axis], chosen[:, None])
                chosen = best(torch.cat([chosen[:, None], line], 1), prices)
            return chosen

        return repeat(improve, best(modes.around(0 * signs[:, :1])), 0, climber.turns).T
