"""Scales and limits that no single cell can move, and that give no record away."""

import torch
from torch import Tensor

from safari_torch.data.checks import extremes
from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.amounts import AmountScale
from safari_torch.embeddings.scaling import Scaling
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.experience import Experience
from safari_torch.runtime.monitor import Monitor

# A constant column gets this spread, which makes it 0 without storing its value.
ENDLESS = 1e300


def scale_states(
    log: Trajectories, sample: Tensor, standardize: bool, monitor: Monitor
) -> tuple[Scaling, Tensor]:
    """The scaling, and the limits `[2, d]` of scaled states, from a `sample` `[rows, d]`.

    Spreads are rounded to a quarter of an octave, centres to a quarter of a spread, and limits
    outwards to half of one.
    """
    least, most = extremes(log.observations, log.present)
    ordered, left_out = sample.double().sort(0).values, round(CONSTANTS.tail * len(sample))
    left_out = min(max(left_out, 3 * len(sample) // int(log.present.sum())), (len(sample) - 1) // 4)
    low, high = ordered[left_out], ordered[-1 - left_out]
    # A flag that is hardly ever set has no range between its quantiles.
    span = (high - low).where(high > low, most - least)
    # One that is mostly 0 has few values to judge its range by.
    span = span * torch.where(ordered[len(sample) // 10] < ordered[-1 - len(sample) // 10], 1, 20)
    low, high = (low - span).maximum(least), (high + span).minimum(most)
    for column in ((most - high).maximum(low - least) > CONSTANTS.wild * span).nonzero()[:, 0]:
        value = most if most[column] - high[column] > low[column] - least[column] else least
        at = ((log.observations[..., column] == value[column]) & log.present).nonzero()[0].tolist()
        monitor.note(
            f"Column {log.labels.features[column]!r} is {value[column]:g} at {log.place(*at)}, "
            "far beyond its usual range. Such values were held within that range."
        )
    held, varies = sample.double().clamp(low, high), high > low
    spread = held.std(0, correction=0).maximum((high - low) / 8).where(varies, 1)
    spread = ((4 * spread.log2()).round() / 4).exp2()
    centre = (4 * held.mean(0) / spread).round() * spread / 4
    low, high = (2 * (low - centre) / spread).ceil() - 1, (2 * (high - centre) / spread).floor() + 1
    limits = torch.stack([low, high]) / 2 * (1 if standardize else spread)
    scaling = Scaling(centre=centre * varies, spread=(spread**standardize).where(varies, ENDLESS))
    return scaling, (limits * varies).float()


def scale_amounts(
    log: Trajectories, experience: Experience, scale: AmountScale, monitor: Monitor
) -> Tensor:
    """`[S, E, W, k]`: each slot's amounts, held within the `scale`'s range."""
    scaled = scale(experience.logged_amounts(log)).nan_to_num(0)
    for at in (scaled.abs().amax((0, 1, 2)) > CONSTANTS.wild).nonzero()[:, 0].tolist():
        distances = (log.actions[..., at] - scale.low[at]).abs().nan_to_num(0)
        place = tuple(map(int, torch.unravel_index(distances.argmax(), distances.shape)))
        monitor.note(
            f"Amount {log.labels.actions[at]!r} is {log.actions[place][at]:g} at "
            f"{log.place(*place)}, far beyond its usual range. It was held within that range."
        )
    return scaled.clamp(-1, 1)


def tame_rewards(log: Trajectories, monitor: Monitor) -> Trajectories:
    """The log, with a reward that stands alone far beyond all others moved to the next one.

    A cost that was paid twice, or for a rarely taken action, counts in full.
    """
    own = log.rewards.ndim == 3
    paid = log.acted if own else log.active
    for sign in (1, -1) if int(paid.sum()) >= CONSTANTS.measured else ():
        values = log.rewards.where(paid, torch.nan)
        (first, second), places = (sign * values).nan_to_num(-torch.inf).flatten().topk(2)
        middle = sign * values.nanmedian()
        at = tuple(map(int, torch.unravel_index(places[0], values.shape)))
        is_measured = not own or (log.actions == log.actions[at]).sum() >= CONSTANTS.measured
        if is_measured and first - middle > CONSTANTS.wild * (second - middle) > 0:
            name, shown = ("cost", -sign) if log.labels.cost else ("reward", sign)
            monitor.note(
                f"The {name} is {shown * first:g} at {log.place(*at)}, far beyond any other. "
                f"It was counted as {shown * second:g}."
            )
            values[at] = sign * second
            log = log.but(rewards=values)
    return log
