"""The parts of a log that the senses are fitted on."""

import torch
from torch import Tensor

from safari_torch.data.excerpt import excerpt
from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.seeding import stream

MOST_ROWS = 60_000
FEWEST_AGENTS = 64


def whole_teams(log: Trajectories, horizon: int | None, seed: int) -> Trajectories:
    """A few times `MOST_ROWS` moves, with all of their teams' agents."""
    return excerpt(log, 4 * MOST_ROWS * max(1, log.n_agents / 2000), horizon, seed)


def whole_histories(log: Trajectories, horizon: int | None, seed: int, rows: int) -> Trajectories:
    """About `rows` moves, of some agents, and without links."""
    rows = int(rows * min(4, log.n_agents / log.head_count))
    count = max(FEWEST_AGENTS, rows // log.active.numel())
    if count >= log.n_agents:
        return excerpt(log, rows, horizon, seed)
    first = int(log.active.any(1).byte().argmax())
    log = log if log.ongoing else log[first : first + max(2, 4 * rows // count // log.n_steps)]
    luck = torch.rand(log.n_agents, generator=stream(seed, "histories"), device="cpu")
    seats = (luck.to(log.device) - log.acted.any((0, 1)).float()).argsort()[:count]
    arrays = {
        name: array.index_select(1 if name == "types" else 2, seats)
        for name, array in log.arrays().items()
        if name != "links" and (array.ndim > 2 or name == "types")
    }
    return excerpt(log.but(**arrays, links=None), rows, horizon, seed)


def some_teams(log: Trajectories, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The episodes and steps of teams with about `rows` moves in all."""
    teams = log.active.nonzero()
    order = torch.randperm(len(teams), generator=generator, device="cpu").to(log.device)
    episodes, steps = teams[order[: int(rows / log.head_count) + 1].sort().values].unbind(1)
    return episodes, steps
