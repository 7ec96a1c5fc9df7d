"""Other ways to estimate a policy's gain from a log, each agent on its own."""

import torch
from scipy.special import fdtrc, stdtrit
from torch.nn.functional import one_hot, pad

from exam import ours, peer

FQE_UPDATES = 1500


def _chances(policy, log):
    """`[E, T + 1, n, actions]`."""
    last = (policy.deadline or log.present.shape[1]) - 1
    frames = [
        policy.probabilities(
            states, min(step, last), present=there, legal=legal | ~there[..., None]
        )
        for step, (states, there, legal) in enumerate(
            zip(*(x.unbind(1) for x in (log.observations, log.present, log.legal)), strict=True)
        )
    ]
    return torch.stack(frames, 1)


def _rewards(log):
    shared = log.team_rewards[..., None].expand(log.actions.shape)
    return (log.rewards.double() if log.rewards.ndim == 3 else shared).where(log.acted, 0)


def _weights(log):
    """`[E, T, n]`, which sum the moves' figures to a return."""
    return log.step_weights()[..., None] * log.acted / log.head_count


def two_way(log, policy):
    """Whether least squares finds a gain, and whether a test at 5% shows that actions matter.

    It has a level for each agent and period, an effect of each action that is linear in the state,
    and two-way errors. Without the test, it ignores that the policy was chosen on this log.
    """
    states, chances = log.observations[0, :-1].double(), _chances(policy, log)[0, :-1]
    states = pad((states - states.mean((0, 1))) / states.std((0, 1)), (1, 0), value=1.0)
    logged, chosen = (
        (shares[..., None] * states[:, :, None]).flatten(2)
        for shares in (one_hot(log.actions[0], log.n_actions), chances)
    )
    inputs, rewards = (
        x - x.mean(0, True) - x.mean(1, True) + x.mean((0, 1)) for x in (logged, _rewards(log)[0])
    )
    inverse = torch.linalg.pinv(inputs.flatten(0, 1).T @ inputs.flatten(0, 1), rtol=1e-9)
    weights = inverse @ (inputs * rewards[..., None]).sum((0, 1))
    change = (chosen - logged).mean((0, 1))
    scores = inputs @ inverse @ change * (rewards - inputs @ weights)
    variance = sum(scores.sum(axis).square().sum() for axis in (0, 1)) - scores.square().sum()
    is_gain = change @ weights > stdtrit(min(scores.shape) - 1, 0.95) * variance.abs().sqrt()
    blind = inputs.unflatten(2, (log.n_actions, -1)).sum(2).flatten(0, 1)[:, 1:]
    plain = rewards.flatten() - blind @ (torch.linalg.pinv(blind, rtol=1e-9) @ rewards.flatten())
    left = (rewards - inputs @ weights).square().sum()
    added = int(
        torch.linalg.matrix_rank(inverse, rtol=1e-9) - torch.linalg.matrix_rank(blind, rtol=1e-9)
    )
    freedom = (len(rewards) - 1) * (rewards.shape[1] - 1) - len(weights)
    ratio = float((plain.square().sum() / left - 1) * freedom / added)
    return bool(is_gain), bool(fdtrc(added, freedom, ratio) < 0.05)


def importance_sampling(sitting, policy):
    """Self-normalised and per decision, by the propensities or else by our clone.

    In an ongoing log the products of ratios would never end, so each move has its own alone.
    """
    log = sitting.log
    taken, usual = log.actions.clamp_min(0)[..., None], log.propensities
    if usual is None:
        clone = ours.policy(sitting, "cloning")
        clone.probabilities = lambda *given, **masks: clone.q_values(*given, **masks).softmax(-1)
        usual = _chances(clone, log).gather(-1, taken)[..., 0]
    ratios = (_chances(policy, log).gather(-1, taken)[..., 0] / usual).where(log.acted, 1)
    rewards, weights = _rewards(log), _weights(log)
    if log.ongoing:
        return float((weights * rewards * (ratios / (weights * ratios).sum() - 1)).sum())
    products = ratios.cumprod(1)
    products = (products / products.mean((0, 2), True)).nan_to_num(1)
    return float((weights * rewards * (products - 1)).sum())


def fitted_q(sitting, policy):
    """d3rlpy's, summing `V(s) - Q(s, a)` over the log, which cancels its errors in the level."""
    log, chances = sitting.log, _chances(policy, sitting.log)
    luck = torch.rand(chances.shape, generator=torch.Generator().manual_seed(0)).log().neg()
    # d3rlpy wants a policy of its own kind, which here reads the action from a last column.
    settings = {"algo": "FQE", "crowd": True, "gamma": 0.95 if log.ongoing else 1.0}
    settings |= {"target_update_interval": 15}  # So that values can cross a whole episode
    judge = peer.Peer(log, sitting.seed, chosen=(chances / luck).argmax(-1), **settings)
    judge.train(FQE_UPDATES)
    q, steps = judge.values().double(), log.n_steps
    regrets = (chances * q).sum(-1)[:, :steps] - q.gather(-1, log.actions.clamp_min(0)[..., None])[
        ..., 0
    ]
    return float((_weights(log) * regrets).sum())
