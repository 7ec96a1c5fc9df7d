"""Signs that the log's actions were not chosen on its states alone."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.evaluation.verdict.errors import Term, clustered
from safari_torch.evaluation.verdict.gain import Gain
from safari_torch.evaluation.verdict.panel import Panel, group_means
from safari_torch.evaluation.verdict.regressions import SURELY
from safari_torch.evaluation.verdict.rewards import lasting
from safari_torch.posteriors.ridge import least_squares

MATERIAL = 0.02  # A smaller share of the actions' variance counts as none.
MOST_ACTIONS, MOST_COLUMNS = 8, 128
HEAVIEST = 20.0


def earlier_effect(gain: Gain) -> float:
    """The gain that the judge finds in the rewards of the step before, if that is surely not 0."""
    rewards, before = gain.rewards, gain.panel.paid_before
    target = pad(gain.targets.sum(0), (0, len(rewards.columns) - gain.targets.shape[1]))
    weights = rewards.fit.inputs @ rewards.fit.solve(target)
    term = Term(gain.panel.paid, weights, rewards.residuals[before] * (before >= 0))
    found = float(term.scores.sum())
    return found if abs(found) > SURELY * clustered(gain.panel, [term]).standard else 0.0


def hidden_odds(gain: Gain) -> float:
    """How much of the actions something lasting explains that no state shows, against the states.

    It shows in unexplained actions that repeat from step to step; else this is 0. In a long
    record, an agent's level takes care of those that never pass.
    """
    panel = gain.panel
    follows, actions = (
        (panel.before >= 0) & panel.usual,
        common_actions(panel) * panel.usual[:, None],
    )
    if not follows.any():
        return 0.0
    states = gain.sieve.states.flatten(0, 1)[panel.slot].double() * panel.usual[:, None]
    surprises = actions - states @ least_squares(states, actions)
    if panel.is_episodic and panel.experience.head_count >= 2:  # A whole team's habit is harmless.
        actions, surprises = (x - group_means(x, panel.team) for x in (actions, surprises))
    # Two steps back too, as an agent that has reached its hidden goal goes back and forth.
    lags = panel.before, panel.before[panel.before].where(follows, -1)
    again = max((surprises * surprises[lag])[lag >= 0].mean().nan_to_num(0) for lag in lags)
    again /= surprises.square().mean()
    passing = float(again) - lasting(surprises, panel.rows.agent)[0] * (not panel.is_episodic)
    if not passing > max(MATERIAL, SURELY / float(follows.sum()) ** 0.5):
        return 0.0
    return float(again / (actions.square().mean() / surprises.square().mean() - 1).clamp_min(1e-9))


def use_of_states(gain: Gain) -> float:
    """What the log gains over drawing its actions blindly from its own mix."""
    changes = (gain.sieve.blind_changes() * gain.slopes[0][gain.steps]).sum(1)
    return float(gain.panel.weights @ changes)


def misfit_propensities(panel: Panel) -> bool:
    """Whether the logged chances cannot be those of the logged actions.

    Weighted by their inverses, each action's moves must add up to no more than all the moves.
    """
    if panel.propensities is None:
        return False
    weights = (1 / panel.propensities.double()).clamp_max(HEAVIEST)
    even = (weights > 0) / (weights > 0).sum().clamp_min(1).double()
    for action in panel.action.bincount().argsort(descending=True)[:MOST_ACTIONS]:
        excess = (weights * (panel.action == action) - 1).nan_to_num(0)
        error = clustered(panel, [Term(panel.rows, even, excess - even @ excess)])
        if even @ excess > max(5 * MATERIAL, error.reach(1000)):
            return True
    return False


def filled_in_later(panel: Panel, logged: int) -> list[str]:
    """Those of the first `logged` columns that seem to be effects of their own row's action.

    A decision that reads a column also follows whatever predicts that column. An action that
    merely changes it does not, and looks like chance until the column itself is seen.
    """
    actions, states = common_actions(panel), columns(panel)
    rows, count = states.shape
    follows = (panel.before >= 0)[:, None]
    past = torch.cat([states, actions], 1)[panel.before] * follows
    every = torch.cat([states, past, actions], 1)
    gram = every.T @ every
    scale = gram.diagonal().clamp_min(1e-9).sqrt()
    gram, size = gram / scale / scale[:, None], count + past.shape[1]
    places = torch.arange(size, device=gram.device)
    told, action = gram[:count, size:].square().max(1)
    late = []
    for column in (told[:logged] > MATERIAL).nonzero()[:, 0].tolist():
        # By all the rest or, as several columns may be late together, by the past alone.
        for known in (places[places != column], places[count:]):
            among = gram[known][:, known] + 1e-6 * torch.eye(len(known), device=gram.device)
            across = gram[known][:, [column, size + int(action[column])]]
            explained = (across * torch.linalg.solve(among, across)).sum(0) - len(known) / rows
            expected = told[column] * explained[0]
            if 4 * explained[1] < expected > SURELY**2 * (SURELY + len(known) ** 0.5) / rows:
                late.append(panel.log.labels.features[column])
    return late


def columns(panel: Panel) -> Tensor:
    """`[N, ·]`: the first columns of the state, less their means in each period."""
    own = panel.study.inputs.own.flatten(0, 1)[panel.slot, :MOST_COLUMNS]
    return _within_periods(panel, own.double())


def common_actions(panel: Panel) -> Tensor:
    """`[N, ·]`: whether each of the commonest actions was taken, less its share in the period.

    Amounts stand as they are.
    """
    if panel.experience.amounts is not None:
        return _within_periods(panel, panel.experience.amounts.flatten(0, 2)[panel.slot].double())
    common = panel.action.bincount().argsort(descending=True)[:MOST_ACTIONS]
    return _within_periods(panel, one_hot(panel.action)[:, common].double())


def _within_periods(panel: Panel, values: Tensor) -> Tensor:
    is_shared = len(values) >= 2 * panel.steps
    return values - group_means(values, panel.rows.step * is_shared)
