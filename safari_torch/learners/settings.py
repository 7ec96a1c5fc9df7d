"""Checks on the settings that several learners share."""

import math
from collections.abc import Sequence

from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.errors import require


def check_pessimism(
    beta: float | None, ridge: float | None, reward_range: Sequence[float] | None
) -> None:
    """Refuse values that the head or the posterior cannot take."""
    check_weight("beta", beta)
    require(ridge is None or 0 < ridge < math.inf, f"ridge must be above 0, not {ridge}")
    require(
        reward_range is None
        or (len(reward_range) == 2 and -math.inf < reward_range[0] < reward_range[1] < math.inf),
        f"reward_range must be [low, high] with low below high, not {reward_range}",
    )


def check_effort(effort: float, discount: float | None = None) -> None:
    """Refuse values that training cannot take."""
    require(0 < effort < math.inf, f"effort must be above 0, not {effort}")
    require(discount is None or 0 <= discount <= 1, f"discount must be from 0 to 1, not {discount}")


def check_weight(name: str, weight: float | None) -> None:
    require(weight is None or 0 <= weight < math.inf, f"{name} must be 0 or more, not {weight}")


def resolve_horizon(log: Trajectories, horizon: int | None) -> int | None:
    """The number of steps to plan for; `None` for an ongoing log."""
    require(isinstance(log, Trajectories), f"fit needs Trajectories, not {type(log).__name__}")
    if log.ongoing:
        require(horizon is None, "an ongoing log has no horizon; leave horizon unset")
        return None
    longest = log.longest_episode
    require(
        horizon is None or 1 <= horizon <= longest,
        f"horizon must be from 1 to {longest}, the log's longest episode, not {horizon}",
    )
    return horizon or longest


def is_open_ended(log: Trajectories, horizon: int | None) -> bool:
    """Whether episodes end by themselves at different steps, and no horizon was asked for."""
    lengths = log.active.sum(1)
    ended = (log.terminated & log.active).any(1)
    return horizon is None and not log.ongoing and bool((lengths[ended] < lengths.max()).any())
