"""Each unit's outcome, and the regression that compares two groups of them."""

import math
from typing import NamedTuple

import numpy as np

from safari_torch.trials.ledger import Ledger


class Contrast(NamedTuple):
    difference: float
    error: float
    freedom: float


class Outcomes(NamedTuple):
    """Of U units, in the units of an estimate: for one agent, and one step of an ongoing log."""

    values: np.ndarray  # [U]
    known: np.ndarray  # [U, K], what was known before, which no group can change
    strata: np.ndarray  # [U], within which units are compared
    units: np.ndarray  # [U], their places in the ledger, or the numbers of the blocks

    def at(self, kept: np.ndarray) -> Outcomes:
        return Outcomes(*(part[kept] for part in self))

    def noise(self) -> tuple[float, float]:
        """The variance that is left of one value, and the slope on the first known figure."""
        inputs, values, freedom = self._centred(self.known)
        weights, _, rank, _ = np.linalg.lstsq(inputs, values)
        left = values - inputs @ weights
        return left @ left / (freedom - rank) if freedom > rank else math.nan, float(weights[0])

    def contrast(self, treated: np.ndarray) -> Contrast | None:
        """By least squares. The error is the larger of the pooled one and the robust HC2."""
        inputs, values, freedom = self._centred(np.column_stack([treated, self.known]))
        others = np.linalg.pinv(inputs[:, 1:], 1e-9)
        own, values = (x - inputs[:, 1:] @ (others @ x) for x in (inputs[:, 0], values))
        leverages = (inputs[:, 1:] * others.T).sum(1)
        freedom -= round(leverages.sum()) + 1
        if freedom < 2 or own @ own < 0.5:
            return None
        weights, sizes = own / (own @ own), np.bincount(self.strata)[self.strata]
        left = values - own * (weights @ values)
        # In a pair, two rows share one degree of freedom.
        room = 1 - 1 / sizes - leverages - weights * own
        robust = weights**2 @ (left**2 / room.clip(1e-3))
        variance = max(robust, left @ left / freedom / (own @ own))
        return Contrast(float(weights @ values), math.sqrt(variance), freedom)

    def _centred(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        table, sizes = np.column_stack([self.values, inputs]), np.bincount(self.strata)
        means = np.stack([np.bincount(self.strata, x) / sizes.clip(1) for x in table.T], 1)
        centred = table - means[self.strata]
        centred *= np.abs(centred).max(0) > 1e-9 * np.abs(table).max(0)
        return centred[:, 1:], centred[:, 0], len(table) - int(np.count_nonzero(sizes))


def over_time(ledger: Ledger, settle: int, levels: np.ndarray) -> Outcomes:
    """Each unit's mean reward after the first `settle` steps of an ongoing log.

    One that has left earns 0, and stays in its group. `levels` `[U]` are the earlier log's leads.
    """
    units = np.flatnonzero(ledger.there.any(1))
    later, first = ledger.at(units, slice(settle, None)), ledger.there[units].argmax(1)
    since = np.arange(settle, ledger.there.shape[1]) >= first[:, None]
    known = np.stack([levels[units] * since.mean(1), (since * later.means).mean(1)], 1)
    return Outcomes(later.paid.mean(1), known, 0 * units, units)


def whole(ledger: Ledger, ended: np.ndarray, expected: np.ndarray) -> Outcomes:
    """Each unit's return. The steps after an episode was cut count as usual ones.

    Args:
        ended: `[E, T]`, the steps that are known, though no one may act in them.
        expected: `[U]`, by the earlier log, from each unit's first state.
    """
    known = ended[ledger.places[:, 0]]
    usual = ledger.paid.sum(0) / known.sum(0).clip(1)
    is_team = ledger.places[:, 1].max() <= 0
    values, units = np.where(known, ledger.paid, usual).sum(1), np.arange(len(known))
    return Outcomes(values, expected[:, None], ledger.places[:, 0] * (not is_team), units)


def by_blocks(ledger: Ledger, settle: int, block: int) -> Outcomes:
    """The mean reward of all teams in each `block` of steps, after its first `settle`.

    Two blocks in a row are a pair.
    """
    count = ledger.paid.shape[1] // (2 * block) * 2
    paid, there = (
        x[:, : count * block].sum(0).reshape(count, block)[:, settle:] for x in ledger[:2]
    )
    units = np.flatnonzero(there.any(1))
    values = paid.sum(1)[units] / there.sum(1)[units]
    return Outcomes(values, np.zeros((len(units), 1)), units // 2, units)
