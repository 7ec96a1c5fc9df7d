"""From numbers, dates or timestamps to steps counted from 0."""

import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from safari_torch.data.table.dates import read_dates
from safari_torch.data.table.text import NUMBER, Coded, ranked
from safari_torch.runtime.errors import LogError, SettingError

SECOND = 10**6
DAY = 86_400 * SECOND
LENGTHS = {
    **dict.fromkeys(("ms", "millisecond"), SECOND // 1000),
    **dict.fromkeys(("s", "sec", "second"), SECOND),
    **dict.fromkeys(("min", "minute"), 60 * SECOND),
    **dict.fromkeys(("h", "hr", "hour"), 3600 * SECOND),
    **dict.fromkeys(("d", "day"), DAY),
    **dict.fromkeys(("w", "week"), 7 * DAY),
}
MONTHS = {"mo": 1, "month": 1, "q": 3, "quarter": 3, "y": 12, "year": 12}
MONDAY = np.datetime64("1970-01-05", "us")
DIGITS_OF_A_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?")
# Steps such as 0.1 are on their grid only to within rounding.
SLACK = 1e-4


class Clock(NamedTuple):
    steps: np.ndarray  # [rows]
    scale: list[float] | None  # The first step and the period, if numbers that episodes share


def read_clock(
    stamps: Coded, episodes: np.ndarray, column: str, period: Any, date_format: str | None
) -> Clock:
    """Put each row on a regular grid.

    Episodes share the earliest step if most of them start there, and otherwise count from their
    own first rows.
    """
    found = read_stamps(stamps.labels, column, date_format)
    numeric = isinstance(found, np.ndarray)
    if isinstance(found, list):
        times, width = _times(found, period)
    else:
        times, width = found, _numeric_period(period)
    if not np.isfinite(times).all():
        raise LogError(f"column {column!r} holds an infinite step")
    if width is not None:
        times = _binned(times, width)
    distinct, ranks = np.unique(times, return_inverse=True)
    # One entry for each pair of an episode and a time, so that the rows are touched only twice.
    pairs, rows = ranked(episodes.astype(np.int64) * len(distinct) + ranks[stamps.codes])
    owners, times = pairs // len(distinct), distinct[pairs % len(distinct)]
    firsts = np.diff(owners, prepend=-1) > 0
    starts = times[firsts]
    shared = 2 * (starts == starts.min()).sum() > len(starts)
    elapsed = times - (starts.min() if shared else starts[firsts.cumsum() - 1])
    unit = 1.0 if width is not None else _commonest(np.diff(times)[~firsts[1:]])
    steps = np.rint(elapsed / unit)
    off = np.abs(elapsed / unit - steps) > SLACK
    if off.any():
        example = stamps.labels[stamps.codes[(rows == off.argmax()).argmax()]]
        raise LogError(
            f"column {column!r}: {example!r} is off the regular grid of the other steps; "
            f"set data.period to bin them, as in data.period={'1' if numeric else '1h'}"
        )
    if steps.max() >= 2**31:
        raise LogError(f"column {column!r} spans {steps.max():.3g} steps; set a longer data.period")
    size = width or 1
    scale = [float(starts.min()) * size, float(unit) * size] if numeric and shared else None
    return Clock(steps.astype(np.int32)[rows], scale)


def read_stamps(
    labels: list[str], column: str, date_format: str | None
) -> np.ndarray | list[datetime]:
    """As numbers, or as dates."""
    texts = [re.sub(r"^(\d+),(\d+)$", r"\1.\2", text) for text in labels]
    is_number = [bool(NUMBER.fullmatch(text)) for text in texts]
    if date_format is None and not all(DIGITS_OF_A_DATE.fullmatch(text) for text in texts):
        if all(is_number):
            return np.array(texts, np.float64)
        if 2 * sum(is_number) > len(texts):
            raise LogError(f"column {column!r}: {texts[is_number.index(False)]!r} is not a number")
    return read_dates(texts, column, date_format)


def instants(labels: list[str], date_format: str | None) -> np.ndarray:
    """Numbers by which the steps of different tables can be compared."""
    found = read_stamps(labels, "step", date_format)
    if isinstance(found, np.ndarray):
        return found
    return np.array([date.replace(tzinfo=date.tzinfo or UTC).timestamp() for date in found])


def _commonest(gaps: np.ndarray) -> float:
    if not len(gaps):
        return 1.0
    rounded = np.log(gaps.astype(np.float64)).round(4)
    values, counts = np.unique(rounded, return_counts=True)
    return float(gaps[rounded == values[counts.argmax()]].mean())


def _numeric_period(period: Any) -> float | None:
    if period is None:
        return None
    if not NUMBER.fullmatch(str(period)) or not 0 < float(period) < np.inf:
        raise SettingError(f"the steps are numbers, so data.period must be one above 0: {period!r}")
    return float(period)


def _times(dates: list[datetime], period: Any) -> tuple[np.ndarray, float | None]:
    """Months or microseconds, and the period's length in the same unit."""
    if len({date.tzinfo is None for date in dates}) > 1:
        raise LogError("some steps have a time zone and some have none; give all or none one")
    local = np.array([date.replace(tzinfo=None) for date in dates], "datetime64[us]")
    months, days = local.astype("datetime64[M]"), local.astype("datetime64[D]")
    if period is None:
        daily = len(set((local - days).tolist())) == 1
        month_ends = ((days + np.timedelta64(1, "D")).astype("datetime64[M]") > months).all()
        if daily and (month_ends or len(set((days - months).tolist())) == 1):
            return months.astype(np.int64), None
        length = None
    else:
        found = re.fullmatch(r"(\d*\.?\d*) ?([a-z]+?)", str(period).strip().lower())
        name = found[2] if found else ""
        name = name if name in LENGTHS else name.removesuffix("s")
        if found is None or name not in LENGTHS | MONTHS or not float(f"0{found[1] or 1}"):
            raise SettingError(f"data.period must be like 15min, 1h, 1d, 1w or 1mo, not {period!r}")
        count = float(found[1] or 1)
        if name in MONTHS:
            return months.astype(np.int64), count * MONTHS[name]
        length = count * LENGTHS[name]
        daily = length >= DAY
    # Days follow the local clock, and hours do not, when daylight saving time begins or ends.
    if dates[0].tzinfo is not None and not daily:
        local = np.array([date.astimezone(UTC).replace(tzinfo=None) for date in dates], local.dtype)
    return (local - MONDAY).astype(np.int64), length


def _binned(times: np.ndarray, width: float) -> np.ndarray:
    """Each time's bin. Stamps that jitter around the grid go to the nearest point."""
    places = times / width
    jitters = np.cos(2 * np.pi * places).mean() > 0.7
    return np.floor(places + (0.5 if jitters else SLACK * (times.dtype.kind == "f")))
