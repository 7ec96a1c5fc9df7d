"""What a rule's lines should get right: labels, shares or amounts, or a budget's order."""

import math
from abc import ABC, abstractmethod

import numpy as np

from safari_torch.evaluation.consulted import Consulted
from safari_torch.evaluation.imitation.boxes import Box, split
from safari_torch.evaluation.imitation.listing import MOST_LINES, Entry, listed, loss, polished
from safari_torch.policies.policy import Policy

PRICE = 0.004  # Of a condition, as a share of what is lost by ignoring the states, or by the log
ACTIONS = 8  # The policy's commonest, which the boxes tell apart
SHARES = 20  # A line that shares its agents out does so in twentieths.
BEYOND = 3  # A budget's order matters so many times further down than it reaches in the log.


def aim_of(policy: Policy, sample: Consulted) -> Aim:
    if policy.labels.bounds is not None or policy.splits:
        return Nearness(sample, policy.labels.bounds)
    if policy.budget is None:
        return Regret(sample)
    return Order(sample, policy.budget.uses(sample.chosen).sum(0).numpy() > 0)


class Aim(ABC):
    """Boxes are grown on `targets` `[N, T]` with `weights` `[N]`."""

    targets: np.ndarray
    weights: np.ndarray
    fallbacks: list[int]
    stake, boxes = 0.0, MOST_LINES

    @abstractmethod
    def best(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The choice for some `rows` `[N]`, and what it would lose in every row."""

    def entries(self, bins: np.ndarray) -> list[Entry]:
        """The best of some trees of different sizes, as lines."""
        stages = split(bins, self.targets, self.weights, self.boxes)
        trees = [*stages[:: -max(1, len(stages) // 4)], stages[0]]
        lists = [listed([Entry(x, *self.best(x.holds(bins))) for x in tree]) for tree in trees]
        price = PRICE * max(self.stake, lists[-1][0].losses.sum())
        return min(
            (x for x in (polished(x, bins, price) for x in lists) if len(x) <= MOST_LINES),
            key=lambda x: loss(x, bins).sum() + price * sum(len(y.box.ranges) for y in x),
        )


class Nearness(Aim):
    """To the policy's chances, or to its amounts within their `bounds`."""

    def __init__(self, sample: Consulted, bounds: list[list[float]] | None) -> None:
        self.chosen, self.bounds = sample.chosen.numpy(), bounds
        self.units = np.ones(()) if bounds is None else self.chosen.std(0).clip(1e-30)
        self.targets, self.weights = self.chosen / self.units, np.ones(len(self.chosen))
        self.fallbacks = np.argsort(-self.chosen.mean(0)).tolist()

    def best(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = self.chosen[rows].mean(0)
        if self.bounds is None:
            choice = np.diff((SHARES * mean.cumsum()).round(), prepend=0) / SHARES
        else:
            grains = np.maximum(self.units / SHARES, 1e-4 * np.abs(mean)).tolist()
            places = (-math.floor(math.log10(grain)) for grain in grains)
            choice = np.clip(
                [*map(round, mean.tolist(), places, strict=True)], *np.transpose(self.bounds)
            )
        return choice, (((self.chosen - choice) / self.units) ** 2).sum(1)


class Regret(Aim):
    """What the policy's own preferences lose by a label."""

    boxes = 2 * MOST_LINES  # Those with the last line's label need no line.

    def __init__(self, sample: Consulted) -> None:
        self.chosen, preference = sample.chosen.numpy(), sample.preference.numpy()
        regrets = np.where(sample.legal, preference.max(1, keepdims=True) - preference, np.nan)
        stakes = np.nanmean(regrets, 1)
        # Where its action is ruled out, a line gives way to the next.
        self.regrets = np.where(sample.legal, regrets, stakes[:, None])
        self.targets = self.chosen[:, np.argsort(-self.chosen.mean(0))[:ACTIONS]]
        self.weights = np.minimum(stakes, np.quantile(stakes, 0.95)) + 1e-30
        self.stake = np.take_along_axis(self.regrets, sample.actions.numpy()[:, None], 1).sum() / 4
        self.fallbacks = np.argsort(self.regrets.mean(0)).tolist()

    def best(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        action = (rows @ self.regrets).argmin()
        return self.flagged(action), self.regrets[:, action]

    def flagged(self, action: np.intp) -> np.ndarray:
        return 1.0 * (np.arange(self.regrets.shape[1]) == action)


class Order(Regret):
    """Who comes first for the `limited` actions `[actions]`."""

    def __init__(self, sample: Consulted, limited: np.ndarray) -> None:
        super().__init__(sample)
        self.limited, served = limited, self.chosen @ limited
        self.free = np.where(limited, self.regrets.max(), self.regrets).min(1)
        wanted = np.where(limited, self.regrets, np.inf)
        gains = (self.free - wanted.min(1)).clip(0)
        floor, top = np.quantile(gains, np.clip(1 - served.mean() * np.array([BEYOND, 0.2]), 0, 1))
        self.urgency = (gains.clip(floor, top) - floor) / (top - floor or 1)
        self.wanted = np.where(served > 0.5, self.chosen.argmax(1), wanted.argmin(1))
        self.targets = self.urgency[:, None] * (self.wanted[:, None] == np.flatnonzero(limited))
        self.weights = np.ones(len(gains))
        self.fallbacks.sort(key=limited.__getitem__)

    def entries(self, bins: np.ndarray) -> list[Entry]:
        stages = split(bins, self.targets, self.weights, self.boxes)
        lists = [self._queued(boxes, bins) for boxes in stages]
        price = PRICE * lists[0][0].losses.sum()
        return min(lists, key=lambda x: loss(x, bins).sum() + price * len(x))

    def _queued(self, boxes: list[Box], bins: np.ndarray) -> list[Entry]:
        """The most urgent first, each without the conditions that those before it make idle."""
        found, left = [], np.ones(bins.shape[1], bool)
        ranked = sorted(boxes, key=lambda box: -self.urgency[box.holds(bins)].mean())
        for box in [*ranked[:-1][: MOST_LINES - 1], Box({})]:
            rows = box.holds(bins) & left
            for column in box.ranges:
                for side in (0, 1):
                    wider = box.opened(column, side)
                    box = wider if (wider.holds(bins) & left).sum() == rows.sum() else box
            urgent = np.bincount(self.wanted[rows], self.urgency[rows] + 1e-9).argmax()
            is_worth = rows @ (self.free - self.regrets[:, urgent]) > 0
            action = (
                urgent if is_worth else np.where(self.limited, np.inf, rows @ self.regrets).argmin()
            )
            losses = ((self.targets - self.targets[rows].mean(0)) ** 2).sum(1)
            found.append(Entry(box, self.flagged(action), losses))
            left &= ~rows
        return found
