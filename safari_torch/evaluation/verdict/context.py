"""What an analyst would set beside the estimate: the plain comparison, and its sensitivity."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.evaluation.verdict.errors import clustered
from safari_torch.evaluation.verdict.gain import Gain
from safari_torch.evaluation.verdict.placebos import columns, common_actions

MOST_COMPARED = 10


class Difference(NamedTuple):
    """Of an action's next reward from the commonest action's, or an amount's slope."""

    action: int
    size: float
    margin: float


class Strength(NamedTuple):
    """The shares of what is otherwise unexplained, in the actions and in the rewards."""

    column: str
    of_actions: float
    of_rewards: float


def plain_comparison(gain: Gain) -> tuple[list[Difference], float]:
    """A regression on the state, the levels and the action, and the gain that it implies.

    The differences are for the actions that the policy or the log takes most.
    """
    sieve, rewards, panel = gain.sieve, gain.rewards, gain.panel
    mains = (sieve.mains >= 0).nonzero()[:, 0]
    features = sieve.of_state | (sieve.mains >= 0)
    weights = rewards.weights(features)
    residuals = rewards.targets - rewards.fit.inputs @ weights
    use, differences = len(mains) - torch.arange(len(mains), device=mains.device), []
    if not panel.log.has_amounts:
        counts = gain.opinions.logged.sum(0)
        use = (counts + gain.opinions.chances.flatten(0, 1)[panel.slot].sum(0)) * (counts > 1)
        use = use[sieve.mains[mains]]
    for at in mains[use.argsort(descending=True)[: min(MOST_COMPARED, int((use > 0).sum()))]]:
        unit = (torch.arange(len(weights), device=at.device) == at).double()
        term = rewards.term(rewards.fit.solve(unit, rewards.among(features)))
        error = clustered(panel, [term._replace(residuals=residuals)])
        differences.append(Difference(int(sieve.mains[at]), float(weights[at]), error.margin))
    return differences, float(gain.targets.sum(0) @ weights[: len(features)])


def lasting_shares(gain: Gain) -> list[float] | None:
    """Each action's share once the policy has changed the states, if it does."""
    panel, logged = gain.panel, gain.opinions.logged.double()
    if panel.log.has_amounts or panel.is_episodic or not gain.looks_ahead:
        return None
    if logged.shape[1] > MOST_COMPARED:
        return None
    shares = panel.weights @ logged + logged.new_tensor([*map(gain.change_in, logged.T)])
    return (shares.relu() / shares.relu().sum()).tolist()


def robustness(gain: Gain, clearance: float) -> float:
    """Cinelli and Hazlett's robustness value, for an interval that clears 0 by `clearance`.

    A hidden cause must explain this share of what is left of both actions and outcomes.
    """
    reach = sum(float((x.loads.sum() * len(x.weights)).sqrt()) for x in gain.terms)
    ratio = clearance / max(reach, 1e-12)
    return 2 * ratio / (ratio + (ratio**2 + 4) ** 0.5)


def strongest_column(gain: Gain) -> Strength | None:
    """The logged column that could confound most, had it been left out."""
    panel, states = gain.panel, columns(gain.panel)
    if not panel.log.labels.features:
        return None
    rewards = panel.experience.rewards[panel.kept][:, None]
    of_actions = _partial_shares(states, common_actions(panel)).amax(1)
    of_rewards = _partial_shares(states, rewards - rewards.mean())[:, 0]
    at = int((of_actions * of_rewards).argmax())
    return Strength(panel.log.labels.features[at], float(of_actions[at]), float(of_rewards[at]))


def _partial_shares(inputs: Tensor, targets: Tensor) -> Tensor:
    """`[inputs, targets]`: the partial R² of each input, given the others."""
    identity = torch.eye(inputs.shape[1], device=inputs.device)
    inverse = torch.linalg.inv(inputs.T @ inputs + 1e-3 * identity)
    weights = inverse @ (inputs.T @ targets)
    explained = weights.square() / inverse.diagonal()[:, None]
    return (explained / (explained + (targets - inputs @ weights).square().sum(0))).nan_to_num(0)
