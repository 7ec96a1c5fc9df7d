"""A random part of a log that is too large to use whole."""

import torch

from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.seeding import stream

FEWEST_EPISODES, STRETCHES = 2, 20


def bytes_per_slot(log: Trajectories) -> int:
    """What a copy takes for each agent at each step."""
    actions = log.n_actions * (log.actions.element_size() if log.has_amounts else 1)
    links = 0 if log.links is None or log.links.ndim == 3 else log.links[0, 0, 0].nbytes
    return log.n_features * log.observations.element_size() + actions + links + 14


def excerpt_shape(log: Trajectories, slots: float, horizon: int | None) -> tuple[int, int]:
    """The episodes and steps of an excerpt of about `slots` agent-steps; `log`'s own if it fits."""
    if log.acted.numel() <= slots:
        return len(log), log.n_steps
    teams, steps = int(slots / log.n_agents), horizon or log.n_steps
    if log.ongoing and teams < STRETCHES * steps and steps > STRETCHES:
        steps = max(2, teams // STRETCHES)
    available = len(log) * (log.n_steps // steps if log.ongoing else 1)
    return min(available, max(FEWEST_EPISODES, teams // steps)), steps


def excerpt(log: Trajectories, slots: float, horizon: int | None, seed: int) -> Trajectories:
    """Episodes up to `horizon`, or stretches of an ongoing log, with all of their agents."""
    count, steps = excerpt_shape(log, slots, horizon)
    if (count, steps) == (len(log), log.n_steps):
        return log
    # Each stretch keeps the observation that follows it, unless the log's own episodes lack one.
    frames = min(steps + 1, log.present.shape[1])
    stretches = (log.present.shape[1] - frames) // steps + 1 if log.ongoing else 1
    active = log.active[:, : stretches * steps].unflatten(1, (stretches, steps)).flatten(0, 1).cpu()
    order = torch.rand(len(active), generator=stream(seed, "excerpt"), device="cpu")
    order[~active.any(1)] = 2
    # One that reaches the last step comes first, so that the horizon stays the log's.
    if active[:, -1].any():
        order[order.where(active[:, -1], 2).argmin()] = -1
    chosen = order.argsort()[: min(count, int(active.any(1).sum()))].sort().values[:, None]
    times = chosen % stretches * steps + torch.arange(frames, device="cpu")
    episodes, arrays = chosen // stretches, {}
    for name, array in log.arrays().items():
        at = times if name in ("observations", "present", "legal", "links") else times[:, :steps]
        is_fixed = name == "types" or (name == "links" and array.ndim == 3)
        arrays[name] = array[episodes[:, 0]] if is_fixed else array[episodes, at]
    return log.but(**arrays)
