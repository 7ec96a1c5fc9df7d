"""A ridge regression that chooses its own ridge from sufficient statistics."""

import copy
import math

import torch
from torch import Tensor

from safari_torch.posteriors.features import FeaturePosterior, held_out_gains

FIRMER = (1.0, 10.0, 1e2, 1e3, 1e4)
# Plain generalised cross-validation tends to smooth too little.
CAUTION = 1.4


class TunedRidge:
    """Statistics come in pairs on a first axis: those of the fitted rows, then the held-out rows.

    An `optional` regression has an infinite ridge, and so is off, until it proves its worth.
    """

    def __init__(self, grams: Tensor, smallest: float, largest: float, optional: bool) -> None:
        self.fitted, self.held_gram = FeaturePosterior(grams[0]), grams[1]
        self.whole = FeaturePosterior(grams.sum(0))
        count = max(2, round(2 * math.log10(largest / smallest)) + 1)
        self.ridges = grams.new_tensor(10.0) ** torch.linspace(
            math.log10(largest), math.log10(smallest), count, device=grams.device
        ).to(grams)
        self.firmer = grams.new_tensor(FIRMER)
        self.optional, self.gains, self.hurdle = optional, torch.zeros_like(self.ridges), 0.0
        self.merits, self.merit_hurdle = torch.zeros_like(self.ridges), 0.0
        self.ridge = math.inf if optional else max(1.0, smallest)
        self.raised: float | Tensor = self.ridge  # For the covariance of `smoothed_weights`

    def untuned(self, smallest: float = 0.0) -> TunedRidge:
        twin = copy.copy(self)
        twin.ridges = self.ridges.clamp_min(smallest)
        twin.gains, twin.hurdle = torch.zeros_like(self.gains), 0.0
        return twin

    def tune(self, moments: Tensor, hurdle: float) -> None:
        """Choose the ridge by its held-out gain over all calls so far, against their hurdles."""
        self.gains += held_out_gains(
            self.fitted, moments[0], self.held_gram, moments[1], self.ridges
        )
        self.hurdle += hurdle
        if self.optional and self.gains.max() <= self.hurdle:
            self.ridge = math.inf
        elif self.gains.any():
            self.ridge = float(self.ridges[self.gains.argmax()])

    def refine(self, moments: Tensor, variance: float, hurdle: float) -> None:
        """Choose the ridge by Mallows' Cp, which stands for holding out every row in turn.

        It is far less noisy than one held-out set, but needs independent errors.
        """
        whole, moment = self.whole, moments.sum(0)
        explained = held_out_gains(whole, moment, whole.gram, moment, self.ridges)
        freedom = (whole.eigenvalues / (whole.eigenvalues + self.ridges[:, None])).sum(1)
        self.merits = self.merits + explained - 2 * variance * freedom
        self.merit_hurdle += hurdle
        if self.ridge < math.inf or self.merits.max() > self.merit_hurdle:
            self.ridge = float(self.ridges[self.merits.argmax()])

    def disagreement(self, moments: Tensor) -> float:
        """The noise variance that would explain how far the held-out rows pull from the fit.

        With `u` the held-out rows' moment about the fitted weights, independent noise of
        variance 1 gives `u` the covariance `H + H(G + λI)⁻¹H`, for Gram matrices G and H.
        """
        held, covariance = self.held_gram, self.whole.covariance(self.ridge)
        pull = moments[1] - times(held, self.fitted.weights(moments[0], self.ridge))
        expected = held + held @ self.fitted.covariance(self.ridge) @ held
        return float(
            (pull * times(covariance, pull)).sum() / ((covariance * expected).sum() + 1e-12)
        )

    def explained(self, moments: Tensor, weights: Tensor) -> Tensor:
        """By how much `weights` lower the sum of squared errors over all rows."""
        return (weights * (2 * moments.sum(0) - times(self.whole.gram, weights))).sum()

    def weights(self, moments: Tensor) -> Tensor:
        return self.whole.weights(moments.sum(0), self.ridge)

    def smoothed_weights(self, moments: Tensor, squares: Tensor, allowed: bool) -> Tensor:
        """As `weights`, with each regression's ridge raised if generalised cross-validation asks.

        The shared ridge suits the regressions with most rows. `squares` holds each one's summed
        squared targets, and the first feature must be 1.
        """
        whole, moment = self.whole, moments.sum(0)
        ridges = self.ridge * self.firmer[: None if allowed else 1]
        weights = whole.weights(moment, ridges)
        errors = squares[:, None] - (weights * (2 * moment[:, None] - weights @ whole.gram)).sum(-1)
        eigenvalues = whole.eigenvalues[:, None]
        spare = whole.gram[:, :1, 0] - CAUTION * (
            eigenvalues / (eigenvalues + ridges[:, None])
        ).sum(-1)
        best = (errors.clamp_min(0) / spare.clamp_min(1e-3).square()).argmin(1)
        # A regression that is smooth where it has rows still knows little where it has none.
        self.raised = ridges[best].clamp_max(max(self.ridge, 1.0))[:, None]
        return weights.take_along_dim(best[:, None, None], 1)[:, 0]


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """`[..., m, n]` times `[..., n]` gives `[..., m]`."""
    return (matrices @ vectors[..., None])[..., 0]
