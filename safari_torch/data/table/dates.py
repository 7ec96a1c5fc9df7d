"""Dates as people write them. A spelling that two formats read differently is refused."""

import re
from contextlib import suppress
from datetime import datetime
from itertools import product

from safari_torch.runtime.errors import LogError

DAYS = (
    *(mark.join(order) for mark in "/.-" for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"))),
    *("%m/%d/%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%Y%m%d", "%Y年%m月%d日"),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d %Y", "%d%b%Y", "%d %B %Y", "%B %d %Y"),
)
MONTHS = ("%Y-%m", "%Y/%m", "%Y%m", "%Ym%m", "%m/%Y", "%m.%Y", "%m-%Y", "%Y-%b")
NAMED_MONTHS = ("%b %Y", "%B %Y", "%b-%Y", "%b-%y")
TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S%z")
FORMATS = (*MONTHS, *NAMED_MONTHS, *map("".join, product(DAYS, TIMES)), *(t[1:] for t in TIMES[1:]))


def read_dates(texts: list[str], column: str, given: str | None) -> list[datetime]:
    """Parse every text with one format: ISO 8601, `given`, or the only common one that fits."""
    if given is not None:
        return _read_all(texts, [given], column, f"does not fit data.date_format={given}")
    texts = [_respelled(text) for text in texts]
    with suppress(ValueError):
        return [datetime.fromisoformat(text) for text in texts]
    fault = "is neither a number nor a date like the others; correct it, or set data.date_format"
    return _read_all(texts, list(FORMATS), column, fault)


def _respelled(text: str) -> str:
    """Quarters as their first month, and no commas or zone name."""
    if quarter := re.fullmatch(r"(\d{4})[- ]?Q([1-4])|Q([1-4])[- ]?(\d{4})", text, re.IGNORECASE):
        return f"{quarter[1] or quarter[4]}-{3 * int(quarter[2] or quarter[3]) - 2}"
    return text.replace(", ", " ").replace(" UTC", "Z")


def _read_all(texts: list[str], formats: list[str], column: str, fault: str) -> list[datetime]:
    readings: dict[str, list[datetime]] = {form: [] for form in formats}
    for text in texts:
        for form in list(readings):
            try:
                readings[form].append(datetime.strptime(text, form))
            except ValueError, re.error:
                del readings[form]
        if not readings:
            raise LogError(f"column {column!r}: {_stranger(texts) or text!r} {fault}")
    (form, dates), *others = readings.items()
    for other, rivals in others:
        for text, date, rival in zip(texts, dates, rivals, strict=True):
            if date != rival:
                raise LogError(
                    f"column {column!r} is ambiguous: {text!r} may be {date:%d %B %Y} or "
                    f"{rival:%d %B %Y}; set data.date_format={form} or data.date_format={other}"
                )
    return dates


def _stranger(texts: list[str]) -> str | None:
    """A text with no digit, which is a likelier fault than the first that failed."""
    return next((text for text in texts if not re.search(r"\d", text)), None)
