"""How much of a log a fit takes, so that its memory has a bound."""

import torch

from safari_torch.data.excerpt import bytes_per_slot, excerpt, excerpt_shape
from safari_torch.data.trajectories import Trajectories
from safari_torch.errors import require
from safari_torch.learners.team.layout import WORTH_MERGING
from safari_torch.memory import spare_bytes, too_large

# At an effort of 1, training draws fewer moves than this holds, or about twice as many.
TABLE_BYTES = 1.5e9
PROBED_TEAMS = 16


def affordable(
    log: Trajectories, horizon: int | None, effort: float, seed: int, device: torch.device
) -> Trajectories:
    """`log` on `device`, or a random excerpt if its tables would pass the budget.

    The budget does not depend on the machine, so neither does the policy.
    """
    budget, copy = TABLE_BYTES * max(1, effort), bytes_per_slot(log)
    table = (12 * log.n_features + 100) * log.head_count / log.n_agents
    table *= float(log.active.float().mean())
    if table * log.actions.numel() > budget / 10:
        table = 4 + table * _distinct_share(log)
    slots = float(log.actions.numel())
    if table * slots > budget:
        slots, table = budget / (table + copy), table + copy
    episodes, steps = excerpt_shape(log, slots, horizon)
    episode, spare = table * steps * log.n_agents, spare_bytes(device)
    fewer = f"data.episodes={min(int(spare / 2 / episode), len(log) - 1)}"
    advice = fewer if 2 * episode < spare else "a shorter algo.horizon, or use fewer agents"
    require(
        episodes * episode <= spare,
        too_large(episodes * episode, "the fit's tables", spare) + f"; set {advice}",
    )
    return excerpt(log, slots, horizon, seed).to(device)


def _distinct_share(log: Trajectories) -> float:
    """The share of moves that get a row of their own, as like moves of a team share one."""
    teams, distinct, moves = log.active.nonzero(), 0, 0
    for episode, step in teams[:: -(-len(teams) // PROBED_TEAMS)].tolist():
        acted = log.acted[episode, step]
        states = log.observations[episode, step : step + 2].transpose(0, 1).flatten(1)
        rows = torch.cat([states, log.actions[episode, step, :, None]], 1)[acted].nan_to_num()
        distinct, moves = distinct + len(rows.unique(dim=0)), moves + len(rows)
    return distinct / moves if distinct <= WORTH_MERGING * moves else 1.0
