"""Asking a policy about a log's teams, whole, as a budget ties their agents together."""

from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.policies.policy import Policy


def for_log(policy: Policy, log: Trajectories) -> Policy:
    """Decisions that stand alone share one budget, of which any sample of them has its part."""
    if policy.budget is None or not log.is_one_by_one:
        return policy
    return policy.but(budget=policy.budget.as_shares(int(log.heads.sum())))


def populations(
    policy: Policy, log: Trajectories, place: tuple[Tensor, ...], present: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The states of the teams at `place`, episodes and frames, and their two masks."""
    legal = log.legal[place] | ~log.legal[place].any(-1, keepdim=True)
    states = log.observations[place]
    if policy.budget is None or not log.is_one_by_one:
        return states, present, legal
    return states.transpose(0, 1), present.T, legal.transpose(0, 1)
