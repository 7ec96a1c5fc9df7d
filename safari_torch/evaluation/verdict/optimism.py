"""How much better a policy looks on the log that it was fitted on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from safari_torch.data.excerpt import excerpt
from safari_torch.evaluation.verdict.asking import ask
from safari_torch.evaluation.verdict.curves import balanced
from safari_torch.evaluation.verdict.errors import Term, clustered
from safari_torch.evaluation.verdict.folds import first_half
from safari_torch.evaluation.verdict.gain import Gain
from safari_torch.evaluation.verdict.panel import Panel
from safari_torch.evaluation.verdict.regressions import SURELY
from safari_torch.runtime.monitor import Monitor

MOST_MOVES, EFFORT = 100_000, 0.1


class Optimism(NamedTuple):
    """How much more a half makes of its own policy than the other half does."""

    size: float = 0.0  # In reward units
    moves: int = 0  # In that half
    is_sure: bool = False


def optimism(learner: Any, whole: Gain) -> Optimism:
    """By cross-fitting: half of the log teaches a policy, which both halves then judge.

    The whole log's policy has no reason to favour either half, so whatever it seems to gain
    from one is luck that both policies share, and is taken off.
    """
    panel, horizon = whole.panel, whole.panel.experience.horizon
    is_simple = not whole.used.all()
    if (part := excerpt(panel.log, MOST_MOVES, horizon, learner.seed)) is not panel.log:
        panel = Panel(part, horizon, learner.seed, part.device)
        panel.sees_teams &= whole.panel.sees_teams
        whole = balanced(Gain(panel, ask(whole.opinions.policy, panel)))
    if hasattr(learner, "effort"):
        learner = replace(learner, effort=EFFORT * min(1.0, learner.effort))
    first = first_half(panel.log, learner.seed).expand(panel.log.acted.shape)
    half = panel.log.only(first)
    policy = learner.fit(half[half.active.any(1)], Monitor())
    taught = balanced(Gain(panel, ask(policy.but(budget=whole.opinions.policy.budget), panel)))
    if is_simple:
        taught, whole = taught.simplified(), whole.simplified()
    terms = [*_contrasted(taught, first), *_contrasted(whole, ~first)]
    gap, noise = sum(float(term.scores.sum()) for term in terms), clustered(panel, terms).standard
    # One split measures it roughly, so it counts as far as it stands out (James and Stein).
    size = gap - noise**2 / gap if gap > noise else 0.0
    return Optimism(2 * size * panel.experience.unit, int(half.heads.sum()), gap > SURELY * noise)


def _contrasted(gain: Gain, first: Tensor) -> Iterator[Term]:
    """What the moves in `first` `[E, T, n]` add to a gain, less what the others add."""
    for term in gain.terms:
        step, episode, agent = term.units
        signs = 2 * first[episode, step, agent % first.shape[2]].double() - 1
        yield term._replace(weights=(term.weights.movedim(0, -1) * signs).movedim(-1, 0))
