"""Amounts on one scale, and the kernel that stands in for `[a = b]`."""

import math

import torch
from torch import Tensor

from safari_torch.data.checks import by_frames
from safari_torch.data.excerpt import excerpt
from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.encoder import NOISE
from safari_torch.runtime.parts import Part

LINEAR, QUADRATIC, WAVE = range(3)  # The orders of a kernel's terms
PARTS = (1, 3, 12)  # A term of each order goes with one in so many of the state's features.
WAVES = (3, 4, 5, 6)  # Half-periods over the logged range; the polynomials cover slower ones.
MOST_PAIRED = 8  # Amounts whose products are terms
SAMPLE, TAIL = 1 << 16, 0.005


def sample_amounts(log: Trajectories) -> Tensor:
    """`[rows, k]`, float64."""
    some = excerpt(log, SAMPLE, None, 0)
    return some.actions[some.acted].double()


class AmountScale(Part, tag="amount scale"):
    """Maps the logged range of each of k amounts onto [-1, 1]. Tensors are float64."""

    low: Tensor  # [k]
    radius: Tensor  # [k], half of the range
    bounds: Tensor  # [2, k], the log's own, within that range
    whole: Tensor  # [k], whether the log shows whole numbers alone

    @classmethod
    def fit(cls, log: Trajectories) -> AmountScale:
        """The range ends within one range of the outer quantiles, so one wild cell moves little."""
        ordered = sample_amounts(log).sort(0).values
        left_out = min(max(1, round(TAIL * len(ordered))), (len(ordered) - 1) // 4)
        low, high = ordered[left_out], ordered[-1 - left_out]
        span = (high - low).where(high > low, torch.inf)
        low, high = ordered[0].maximum(low - span), ordered[-1].minimum(high + span)
        fractions = (
            by_frames(lambda some: some.frac().nan_to_num().ne(0).any(-1), amounts).any()
            for amounts in log.actions.unbind(-1)
        )
        whole, (least, most) = ~torch.stack(list(fractions)), low.new_tensor(log.labels.bounds).T
        least, most = (x.clamp(least, most) for x in (low, high))
        whole &= least.ceil() <= most
        bounds = torch.stack([least.ceil(), most.floor()]).where(whole, torch.stack([least, most]))
        return cls(
            low=low, radius=((high - low) / 2).where(high > low, 1), bounds=bounds, whole=whole
        )

    def forward(self, amounts: Tensor) -> Tensor:
        """`[..., k]` in the log's units gives float32."""
        return ((amounts.double() - self.low) / self.radius - 1).float()

    def restored(self, scaled: Tensor) -> Tensor:
        """The nearest allowed amounts `[..., k]`, in the log's units."""
        amounts = (self.low + self.radius * (scaled.double() + 1)).clamp(*self.bounds)
        return amounts.round().where(self.whole, amounts)

    @property
    def strides(self) -> Tensor:
        """`[k]`: the scaled distance between whole amounts, and 0 for the others."""
        return (self.whole / self.radius).float()


class AmountKernel(Part, tag="amount kernel"):
    """Finite features `g(a)` of scaled amounts, so that `k(a, b) = Σ_t variance_t · g_t(a)·g_t(b)`.

    The terms are linear, quadratic, and cosines, which are the spectrum of a stationary kernel on
    an interval. Each order is what the lower ones leave over the log, so that the evidence can set
    its variance apart. A linear term has the variance 1.
    """

    pairs: Tensor  # [2, products], of which amounts
    orders: Tensor  # [T]
    centre: Tensor  # [T]
    mix: Tensor  # [T, T], from the plain functions to the terms

    @classmethod
    def fit(cls, sample: Tensor) -> AmountKernel:
        """From scaled amounts `[rows, k]`."""
        count, device = sample.shape[1], sample.device
        pairs = torch.triu_indices(count, count, device=device)
        pairs = pairs[:, (pairs[0] == pairs[1]) | (pairs[1] < MOST_PAIRED)]
        sizes = pairs.new_tensor([count, pairs.shape[1], count * len(WAVES)])
        orders = torch.repeat_interleave(sizes)
        mix = torch.eye(len(orders), dtype=torch.float64, device=device)
        blank = cls(pairs=pairs, orders=orders, centre=mix[0], mix=mix)
        plain = blank.plain(sample.T.double()).T
        centred = plain - plain.mean(0)
        gram = centred.T @ centred / len(sample)
        for order in (LINEAR, QUADRATIC, WAVE):
            lower, own = mix[:, orders < order], mix[:, orders == order]
            among = lower.T @ gram @ lower + NOISE * torch.eye(lower.shape[1], device=device)
            own = own - lower @ torch.linalg.solve(among, lower.T @ gram @ own)
            variances = (own.T @ gram @ own).diagonal()
            # A term that the lower ones explain would only be rounding noise.
            is_new = variances > NOISE * gram.diagonal()[orders == order] + NOISE**3
            mix[:, orders == order] = (own / variances.sqrt()).where(is_new, 0)
        decay = torch.tensor([WAVES[0] / wave for wave in WAVES], device=device)
        mix[:, orders == WAVE] *= decay.repeat_interleave(count)
        return blank.but(centre=plain.mean(0).float(), mix=mix.float())

    def polynomial(self, amounts: Tensor) -> Tensor:
        """`[k, ...] -> [·, ...]`: the plain functions of the first two orders."""
        first, second = (amounts.index_select(0, self.pairs[at]) for at in range(2))
        return torch.cat([amounts, first * second])

    def plain(self, amounts: Tensor, variances: Tensor | None = None) -> Tensor:
        """`[k, ...] -> [T, ...]`. With `variances`, the means under such Gaussian noise."""
        amounts = amounts.contiguous()
        rates = [math.pi / 2 * wave for wave in WAVES]
        polynomial, waves = self.polynomial(amounts), [((amounts + 1) * x).cos() for x in rates]
        if variances is not None:
            first, second = self.pairs
            is_square = (first == second).view(-1, *[1] * (amounts.ndim - 1))
            polynomial = polynomial + torch.cat([0 * amounts, is_square * variances[first]])
            damping = (torch.exp(-(rate**2) / 2 * variances) for rate in rates)
            waves = list(map(torch.mul, waves, damping, strict=True))
        return torch.cat([polynomial, *waves])

    def forward(self, amounts: Tensor) -> Tensor:
        """`[..., k] -> [..., T]`."""
        return (self.plain(amounts.movedim(-1, 0)).movedim(0, -1) - self.centre) @ self.mix

    @property
    def share_slopes(self) -> Tensor:
        """`[k]`: these make scaled amounts vary in the log as much as a fair coin does."""
        return self.mix.diagonal()[: self.count] / 2

    @property
    def count(self) -> int:
        """k."""
        return (len(self.orders) - self.pairs.shape[1]) // (1 + len(WAVES))


def as_mixture(terms: Tensor) -> Tensor:
    """`[..., T] -> [..., T + 1]`: signed weights that sum to 1, as a label's one-hot code does.

    Whatever is linear in a label's code then serves amounts too.
    """
    return torch.cat([1 - terms.sum(-1, keepdim=True), terms], -1)
