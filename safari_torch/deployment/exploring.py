"""Spending a share of the decisions on alternatives that may be as good."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.policies.head import at_actions
from safari_torch.policies.policy import Advice
from safari_torch.policies.rationing import clearing
from safari_torch.policies.serving import Wishes
from safari_torch.runtime.memory import blocks
from safari_torch.runtime.seeding import draw

SURELY = 3.0  # Deviations
CANDIDATES = 40  # Allocations of a budget, of which one is drawn
HALVINGS = 40


def detours(advice: Advice, usual: Tensor, share: float, spread: float) -> Tensor:
    """`[n, actions]`: the chance of taking each action in place of the policy's choice.

    With a gap Δ below that choice and a deviation σ, it is in proportion to
    `(π_b + Φ(-Δ / σ) / A) / √(Δ + σ)`: Neyman's allocation at a cost, between today's actions,
    which a verdict compares with, and those that may be better. All add up to `share` of the
    agents, or less, as an action that surely loses over the rewards' `spread` gets none.
    No agent strays more often than not, unless the share asks for that.

    Args:
        usual: `[n, actions]`, the chances of today's rule.
    """
    chances, q, doubts, unfamiliar = advice
    means = (q + doubts).where(q.isfinite(), 0)
    gaps = ((chances * means).sum(1, True) - means).relu()
    widths = (doubts + (chances * doubts).sum(1, True)).clamp_min(1e-9 * spread)
    # Doubt that comes from an unfamiliar state is no reason to hope for the best.
    hope = SURELY * widths * ~unfamiliar[:, None]
    is_open = q.isfinite() & (chances < 1) & (gaps - hope < spread)
    wanted = usual + torch.special.ndtr(-gaps / widths) / usual.shape[1] + 1e-30
    scores = (wanted * (1 - chances) * (gaps + widths).rsqrt()).log().where(is_open, -torch.inf)
    totals, most = scores.logsumexp(1, True), max(0.5, share)
    low, high = totals.new_tensor(-200.0), totals.new_tensor(200.0)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        is_over = (totals + middle).exp().clamp_max(most).mean() > share
        low, high = low.where(is_over, middle), middle.where(is_over, high)
    return ((totals + low).exp().clamp_max(most) * scores.softmax(1)).nan_to_num(0)


def mixed(chances: Tensor, detours: Tensor) -> Tensor:
    return chances * (1 - detours.sum(1, True)) + detours


def charges(wishes: Wishes) -> Tensor:
    """`[actions]`: what each costs the others, at the prices that clear one team's budget."""
    uses, weights = wishes.budget.uses(wishes.preference), wishes.present.double()
    scores = wishes.preference.clamp_min(-1e30).where(wishes.present[..., None], 0).mT
    return (clearing(scores, weights, uses, wishes.budget.room(weights.sum(1))) @ uses)[0]


def within_budget(
    wishes: Wishes, chances: Tensor, detours: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """One team's actions `[n]`, and their chances.

    One of some allocations is drawn, so an action's chance is its share of them. A detour moves
    others into or out of the budget, and those count towards the share too.
    """
    preference, count = wishes.preference, chances.shape[1]
    finite = preference[preference.isfinite()]
    bonus = 2 * (finite.max() - finite.min()) + 1e-30

    def allocations(detours: Tensor, number: int) -> Tensor:
        found = []
        for some in blocks(torch.arange(number, device=chances.device), max(1, len(chances) // 16)):
            shape = len(some), *chances.shape
            many = Wishes(
                wishes.budget, preference.expand(shape), wishes.present.expand(shape[:2]), None
            )
            if wishes.split is not None:
                many = many._replace(split=mixed(chances, detours).expand(shape))
            else:
                options = torch.cat([detours, (1 - detours.sum(1, True)).relu()], 1)
                forced = one_hot(draw(options.expand(len(some), -1, -1), generator), count + 1)
                many = many._replace(preference=preference + bonus * forced[..., :-1])
            found.append(many.draw(generator)[0])
        return torch.cat(found)

    tried = allocations(detours, CANDIDATES // 4)
    strays = at_actions(chances.expand(len(tried), -1, -1), tried.clamp_min(0)) == 0
    moved = (strays & (tried >= 0)).sum() / len(tried)
    tried = allocations(detours * (detours.sum() / moved).nan_to_num(1).clamp(0.5, 1), CANDIDATES)
    return tried[0], (tried == tried[0]).double().mean(0)
