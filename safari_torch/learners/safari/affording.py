"""How much of a log a fit takes, so that its memory has a bound."""

import torch

from safari_torch.data.excerpt import bytes_per_slot, excerpt, excerpt_shape
from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.senses.senses import Senses
from safari_torch.runtime.errors import TooLargeError
from safari_torch.runtime.memory import spare_bytes, too_large

BUDGET = 2e9
BYTES_PER_MOVE, BYTES_PER_TEAM, PROBED_TEAMS = 120, 12_000, 16


def most_bytes_per_move(n_features: int, n_actions: int) -> int:
    """What a move takes if no other agent shares its state."""
    return BYTES_PER_MOVE + 900 + 12 * n_features + 16 * min(n_features, 32) + 48 * n_actions


def affordable(
    log: Trajectories,
    horizon: int | None,
    effort: float,
    seed: int,
    device: torch.device,
    senses: Senses | None = None,
) -> Trajectories:
    """`log` on `device`, or a random excerpt if its tables would pass the budget.

    The budget does not depend on the machine, so neither does the policy.
    """
    teams = log.active.nonzero()
    probed = teams[:: -(-len(teams) // PROBED_TEAMS)].unbind(1)
    states = zip(log.observations[probed], log.present[probed], strict=True)
    widest = max(len(state[there].unique(dim=0)) for state, there in states)
    terms = log.n_actions
    if log.has_amounts:
        widest, terms = int(log.heads.max()), 1 + terms * (terms + 11) // 2
    added = len(senses.columns) if senses else 0
    widest = int(log.heads.max()) if added else widest
    state = most_bytes_per_move(log.n_features + added, terms) - BYTES_PER_MOVE
    move = BYTES_PER_MOVE + bytes_per_slot(log) + (widest * state + BYTES_PER_TEAM) / log.n_agents
    move += bool(added) * 8 * (log.n_features + added)
    moves, spare = BUDGET * max(1, effort) / move, spare_bytes(device)
    episodes, steps = excerpt_shape(log, moves, horizon)
    each = steps * log.n_agents * move
    if episodes * each > spare:
        fewer = min(int(spare / 2 / each), len(log) - 1)
        advice = (
            f"data.episodes={fewer}" if fewer else "a shorter algo.horizon, or use fewer agents"
        )
        raise TooLargeError(f"{too_large(episodes * each, 'the fit', spare)}; set {advice}")
    return excerpt(log, moves, horizon, seed).to(device)
