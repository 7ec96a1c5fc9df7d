"""How much of a log a fit takes, so that its memory has a bound."""

import torch

from safari_torch.data.excerpt import bytes_per_slot, excerpt, excerpt_shape
from safari_torch.data.trajectories import Trajectories
from safari_torch.errors import TooLargeError
from safari_torch.learners.team.layout import WORTH_MERGING
from safari_torch.memory import spare_bytes, too_large

# At an effort of 1, training draws fewer moves than this holds, or about twice as many.
TABLE_BYTES = 1.5e9
# The head takes at most so many moves, at so many bytes each.
MOST_MOVES, HEAD_BYTES = 1_500_000, 500
INDEX_BYTES, PROBED_TEAMS = 4, 16


def most_bytes_per_move(n_features: int) -> int:
    """What a move with a row of its own takes, in the tables and in the head."""
    return _table_bytes(n_features) + HEAD_BYTES


def affordable(
    log: Trajectories, horizon: int | None, effort: float, seed: int, device: torch.device
) -> Trajectories:
    """`log` on `device`, or a random excerpt if its tables would pass the budget.

    The budget does not depend on the machine, so neither does the policy.
    """
    budget, slots = TABLE_BYTES * max(1, effort), float(log.actions.numel())
    rows, row = int(log.heads.sum()) / slots, _table_bytes(log.n_features)
    if rows * row * slots > budget / 100:
        rows *= _distinct_share(log)
    slot = INDEX_BYTES + rows * row
    if slot * slots > budget:
        slot += bytes_per_slot(log)
        slots = budget / slot
    episodes, steps = excerpt_shape(log, slots, horizon)
    size, spare = steps * log.n_agents, spare_bytes(device)
    needed = episodes * size * slot + min(episodes * size * rows, MOST_MOVES) * HEAD_BYTES
    fewer = min(int(spare / 2 / size / (slot + rows * HEAD_BYTES)), len(log) - 1)
    advice = f"data.episodes={fewer}" if fewer else "a shorter algo.horizon, or use fewer agents"
    if needed > spare:
        raise TooLargeError(f"{too_large(needed, 'the fit', spare)}; set {advice}")
    return excerpt(log, slots, horizon, seed).to(device)


def _table_bytes(n_features: int) -> int:
    return 12 * n_features + 100


def _distinct_share(log: Trajectories) -> float:
    """The share of moves that get a row of their own, as like moves of a team share one."""
    teams, distinct, moves = log.active.nonzero(), 0, 0
    for episode, step in teams[:: -(-len(teams) // PROBED_TEAMS)].tolist():
        acted = log.acted[episode, step]
        states = log.observations[episode, step : step + 2].transpose(0, 1).flatten(1)
        rows = torch.cat([states, log.actions[episode, step, :, None]], 1)[acted].nan_to_num()
        distinct, moves = distinct + len(rows.unique(dim=0)), moves + len(rows)
    return distinct / moves if distinct <= WORTH_MERGING * moves else 1.0
