"""How large and how long a trial must be. It imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import nctdtr, ndtr, ndtri, stdtrit

from safari_torch.runtime.errors import SettingError, require

POWER, FALSE_WINS = 0.8, 0.05
FEWEST_UNITS, FEWEST_STEPS = 16, 6
MARGIN = 1.15  # On the variance, as a log shows that only roughly and too little costs most
SETTLED = 0.2  # The most by which a step's gain may still differ from the lasting one
LONGEST = 10  # Times the log
FADING = 0.7  # Of the noise's growth, at each doubling past the lengths that the log shows


@dataclass(frozen=True)
class Plan:
    """Half of its units follow the policy.

    Attributes:
        unit: `agents`, `episodes` or `periods`.
        size: The number of units. Periods are blocks of `steps / size` steps.
        steps: Of an ongoing log. Otherwise `None`, and the trial ends when it has `size` units.
        settle: The first steps, of the trial or of each block, which do not count.
        gain: The lasting gain that it is planned for, in the units of an estimate.
        power: The chance of a win at the end, if that gain is true.
        smallest: The gain that it finds 4 times in 5.
    """

    unit: str
    size: int
    steps: int | None
    settle: int
    gain: float
    power: float = 0.0
    smallest: float = 0.0


def boundary(share: float, freedom: float) -> float:
    """How many standard errors make a win, with a `share` of the trial's information.

    It is O'Brien and Fleming's, for any number of readings: by reflection, a Brownian motion
    passes a level twice as often as it ends above it.
    """
    return -float(stdtrit(freedom, max(ndtr(ndtri(FALSE_WINS / 2) / share**0.5), 1e-100)))


def variance(figures: dict[str, Any], steps: int) -> float:
    """Of one unit's mean over so many `steps`, by its `figures` in `noise.json`."""
    lengths, spreads, floors = np.array(figures["curve"]).T
    places, sizes = np.log2(lengths), np.log2(spreads.clip(1e-300))
    slopes = np.diff(sizes) / np.diff(places)
    slope, beyond = min(slopes[-2:].clip(0, 1), default=0), max(0, math.log2(steps) - places[-1])
    more = slope * FADING * (1 - FADING**beyond) / (1 - FADING)
    return float(
        2 ** (np.interp(math.log2(steps), places, sizes) + more) * (1 / steps + floors[-1])
    )


def plan_trial(
    noise: dict[str, Any],
    gain: float,
    unit: str | None = None,
    size: int | None = None,
    steps: int | None = None,
) -> Plan:
    """The shortest trial with 80% power, and then the smallest. A given `size` or `steps` stays."""
    require(0 < gain < math.inf, f"a trial is planned for a gain above 0, not {gain:g}")
    require(size is None or size >= 8, f"a trial needs 8 units or more, not {size}")
    require(steps is None or noise["is_timed"], "this trial ends at its size, so it takes no steps")
    unit = unit or _unit(noise)
    require(
        unit in noise["units"],
        f"this log can plan a trial on {' or '.join(noise['units']) or 'nothing'}, not on {unit}",
    )
    planner = _Planner(noise, unit, gain)
    options = list(planner.options(size, steps))
    if not options:
        raise SettingError(
            f"{steps} steps are too few, or do not part into the blocks, for a policy that takes "
            f"{planner.settle} to pay in full"
        )
    plan = next((x for x in map(planner.rated, options) if x.power >= POWER), None)
    if plan is None:
        return max(map(planner.rated, options), key=lambda x: x.power)
    if size is not None or unit == "periods" or not noise["is_timed"]:
        return plan
    smaller = (planner.rated(replace(plan, size=x)) for x in _growing(FEWEST_UNITS, plan.size, 2))
    return next((x for x in smaller if x.power >= POWER), plan)


def _unit(noise: dict[str, Any]) -> str:
    units = noise["units"]
    for unit in ("agents", "episodes", "periods")[noise["coupling"] is not None :]:
        if unit in units and (
            unit == "periods" or not noise["is_timed"] or units[unit]["count"] >= FEWEST_UNITS
        ):
            return unit
    raise SettingError("the log is too short to show the noise that a trial would have")


def _growing(first: int, last: int, grain: int = 1) -> Iterator[int]:
    """Multiples of `grain`, about 2% apart, and then `last`."""
    while first < last:
        yield first
        first += grain * max(1, first // (50 * grain))
    yield last


class _Planner:
    def __init__(self, noise: dict[str, Any], unit: str, gain: float) -> None:
        self.noise, self.unit, self.gain, self.figures = noise, unit, gain, noise["units"][unit]
        # A larger gain than the model's would take as long to come.
        stretch = max(1, gain / (abs(noise["gain"]) or math.inf))
        self.delays = delays = stretch * np.array(noise["delays"])
        late = (np.abs(delays[x : 2 * x + FEWEST_STEPS]).mean() for x in range(len(delays)))
        self.settle = next((at for at, x in enumerate(late) if x <= SETTLED * gain), len(delays))
        if delays.any():  # Nor do the states settle sooner than their own noise fades.
            lengths, spreads, _ = np.array(self.figures["curve"]).T
            self.settle = max(self.settle, int(lengths[(spreads >= spreads.max() / 2).argmax()]))

    def options(self, size: int | None, steps: int | None) -> Iterator[Plan]:
        """The shortest first."""
        settle, longest = self.settle, LONGEST * max(self.noise["steps"], self.settle)
        if not self.noise["is_timed"]:
            sizes = [size] if size else _growing(FEWEST_UNITS, 10**9, 2)
            yield from (Plan(self.unit, x, None, 0, self.gain) for x in sizes)
        elif self.unit != "periods":
            count = size or int(self.figures["count"]) // 2 * 2
            lengths = [steps] if steps else _growing(settle + max(settle, FEWEST_STEPS), longest)
            yield from (Plan(self.unit, count, x, settle, self.gain) for x in lengths if x > settle)
        else:
            used = (x for x, *_ in self.figures["curve"] if x >= settle)
            blocks = {settle + x for x in (max(1, settle), max(1, 2 * settle), *used)}
            plans = []
            for block in blocks:
                most = max(FEWEST_UNITS, (steps or longest) // (2 * block) * 2)
                counts = [size] if size else _growing(FEWEST_UNITS, most, 2)
                plans += [Plan(self.unit, x, x * block, settle, self.gain) for x in counts]
            plans.sort(key=lambda x: x.steps or 0)
            yield from (x for x in plans if steps is None or steps / 1.25 < (x.steps or 0) <= steps)

    def rated(self, plan: Plan) -> Plan:
        if plan.steps is None:
            each, delay = self.figures["variance"], 0.0
        else:
            end = plan.steps // (plan.size if plan.unit == "periods" else 1)
            each = MARGIN * variance(self.figures, end - plan.settle)
            delay = self.delays[plan.settle : end].sum() / (end - plan.settle)
        freedom = plan.size / 2 - 1 if plan.unit == "periods" else plan.size - 3
        error, bar = 2 * math.sqrt(each / plan.size), boundary(1, freedom)
        errors = min((plan.gain + delay) / max(error, 1e-300), 30)
        power = 1 - float(np.nan_to_num(nctdtr(freedom, errors, bar)))
        return replace(plan, power=power, smallest=float(error * (bar + ndtri(POWER)) - delay))
