"""Choosing within a budget: whom to serve, and with what.

Scores are `[teams, actions, agents]` inside, as sums over a short last axis are slow.
"""

from typing import Any

import torch
from torch import Tensor

from safari_torch.policies.budgets import Budget
from safari_torch.policies.selectors import repeat

# Scores count in steps of their mean gap over `STEPS`, so that rounding cannot settle a tie.
STEPS, WORST, BARRED = 2.0**13, -1e8, -1e10
TURNS, COOLING, DAMPING = 64, 0.87, 0.7


def ration(scores: Tensor, present: Tensor, budget: Budget, luck: Tensor) -> Tensor:
    """`[teams, n]`: the actions with about the most summed score that `budget` allows.

    Each limit in turn is granted to those who gain most by it, at the prices of the later ones.
    One cap is solved exactly. An agent that is absent, or left without an action, gets -1.

    Args:
        scores: `[teams, n, actions]`, -inf where illegal.
        luck: `[teams, n]`, from 0 to 1, which settles ties.
    """
    scores, there, limits = _snapped(scores, present), present.double(), budget.limits
    uses, room = budget.uses(scores), budget.room(there.sum(1))
    prices = clearing(scores, there, uses, room) if limits[1:] else 0 * room
    luck, caps = luck.double() / 8, sum(limit.action is not None for limit in limits)
    for at, limit in enumerate(limits[:caps]):
        priced = scores - (prices[:, at + 1 :] @ uses[at + 1 :])[..., None]
        if at + 1 < caps:
            spare = room[:, at + 1 : caps].sum(1, True)
            priced = _urged(priced, there, uses[at:caps], spare, luck)
        allowed = _grant(priced, there, limit.uses, room[:, at, None], luck)
        scores = scores.where(uses[at, :, None] <= allowed[:, None], BARRED)
    if limits[caps:]:
        allowed = _spend(scores, there, limits[-1].uses, room[:, -1:], luck)
        scores = scores.where(uses[-1, :, None] <= allowed[:, None], BARRED)
    best, actions = scores.max(1)
    return actions.where(present & (best > BARRED), -1)


def shared_out(actions: Tensor, scores: Tensor, present: Tensor) -> Tensor:
    """`[teams, n, actions]`: the chances of `ration`'s `actions`, which tied agents share."""
    count, teams = scores.shape[-1], torch.arange(len(scores), device=scores.device)[:, None]
    snapped, groups = _snapped(scores, present), (2 * teams + present).flatten()
    for column in snapped.unbind(1):
        ranks = column.flatten().unique(return_inverse=True)[1]
        groups = (groups * len(groups) * 2 + ranks).unique(return_inverse=True)[1]
    taken = (actions.flatten()[:, None] == torch.arange(count, device=scores.device)).double()
    totals = torch.zeros_like(taken).index_add_(0, groups, taken)
    return (totals[groups] / groups.bincount()[groups, None]).view_as(scores)


def reprice(
    prices: Tensor, scores: Tensor, weights: Tensor, uses: Tensor, room: Tensor, heat: Tensor
) -> tuple[Tensor, Tensor]:
    """One step of Sinkhorn's, `λ ← (λ + heat · log(demand / room))₊`, and the soft choices.

    `prices` and `room` are `[teams, K]`, `weights` `[teams, n]`, `uses` `[K, actions]`, and `heat`
    broadcasts to `[teams, 1]`.
    """
    chances = ((scores - (prices @ uses)[..., None]) / heat[..., None]).softmax(1)
    demand = (chances * weights[:, None]).sum(2) @ uses.T
    excess = ((demand + 1e-12) / (room + 1e-12)).log().clamp(-3, 3)
    return (prices + DAMPING * heat * excess / uses.amax(1)).relu(), chances


def clearing(scores: Tensor, weights: Tensor, uses: Tensor, room: Tensor) -> Tensor:
    """`[teams, K]`: the prices at which demand fits the `room`, by ever harder choices."""
    gaps = scores.amax(1, True) - scores
    widest = gaps.where(gaps < -2 * WORST, 0).amax((1, 2))[:, None] + 1e-12

    def improve(turn: Any, prices: Tensor) -> Tensor:
        return reprice(prices, scores, weights, uses, room, widest * COOLING**turn)[0]

    return repeat(improve, 0 * room, 0, TURNS)


def _snapped(scores: Tensor, present: Tensor) -> Tensor:
    scores = scores.double().mT.contiguous().where(present[:, None], 0)
    is_legal = scores > -torch.inf
    gaps = (scores - scores.amax(1, True)).where(is_legal, 0)
    mean = gaps.sum((1, 2), True) / present.sum(1).clamp_min(1)[:, None, None]
    unit = 2 ** (1e-30 - mean).log2().round() / STEPS
    return (gaps / unit).round().clamp_min(WORST).where(is_legal, BARRED)


def _grant(scores: Tensor, there: Tensor, uses: list[float], room: Tensor, luck: Tensor) -> Tensor:
    """`[teams, n]`: how much of one limit each agent may use.

    A step up from one level of use to the next has an index, the highest price at which the agent
    would take it. Steps are granted by index until the room is full, as in a fractional knapsack.
    """
    levels, costs = sorted({0.0, *uses}), scores.new_tensor(uses)[:, None]
    values = [scores.where(costs == level, BARRED).amax(1) for level in levels]
    indices, least = [], [torch.full_like(luck, torch.inf)] * len(levels)
    for below, (level, value) in enumerate(zip(levels[:-1], values, strict=False)):
        for above in range(below + 1, len(levels)):
            slope = (values[above] - value) * (levels[-1] / (levels[above] - level))
            least[above] = least[above].minimum(slope)
        indices.append(torch.stack(least[below + 1 :]).amax(0) + luck)
    rungs = scores.new_tensor(levels)
    sizes = (there[:, None] * (rungs[1:] - rungs[:-1])[:, None]).flatten(1)
    order = torch.cat(indices, 1).argsort(1, descending=True)
    fits = (sizes.gather(1, order).cumsum(1) <= room).double()
    granted = torch.zeros_like(sizes).scatter(1, order, fits).unflatten(1, (len(indices), -1))
    # Only an unbroken run of steps from the lowest counts.
    return rungs[((1 - granted).cumsum(1) == 0).sum(1)]


def _spend(scores: Tensor, there: Tensor, uses: list[float], room: Tensor, luck: Tensor) -> Tensor:
    """As `_grant`, after which what is left goes to steps that it still pays for."""
    costs, held = scores.new_tensor(uses), 0 * there
    for _ in {*uses} - {0}:
        more = costs[:, None] - held[:, None]
        is_open = (more >= 0) & (more <= (room - held.sum(1, True))[..., None])
        allowed = _grant(scores.where(is_open, BARRED), there, uses, room, luck)
        held = there * costs[scores.where(costs[:, None] <= allowed[:, None], BARRED).max(1)[1]]
    return allowed


def _urged(scores: Tensor, there: Tensor, uses: Tensor, spare: Tensor, luck: Tensor) -> Tensor:
    """Put first for the first of some caps those whom the others' `spare` places cannot hold."""
    own, is_capped = uses[0, :, None] > 0, uses.sum(0)[:, None] > 0
    is_needy = (scores.where(~is_capped, BARRED).amax(1) < BARRED / 2) & (there > 0)
    gains = scores.where(own, BARRED).amax(1) - scores.where(~own, BARRED).amax(1) + luck
    ranks = gains.where(is_needy, -torch.inf).argsort(1, descending=True).argsort(1)
    is_urged = is_needy & (ranks < is_needy.sum(1, True) - spare)
    return scores - 10 * WORST * (own & is_urged[:, None])
