"""Numbers as people write them."""

import math

LARGE = ((1e12, "trillion"), (1e9, "billion"), (1e6, "million"))


def plain(value: float, digits: int = 3, signed: bool = False) -> str:
    """To so many significant `digits`, and never with an exponent.

    >>> plain(5432.1), plain(-0.00012345), plain(2.5e6, signed=True), plain(999.9)
    ('5,430', '-0.000123', '+2.5 million', '1,000')
    """
    if not math.isfinite(value):
        return str(value)
    value = float(f"{value:.{digits}g}")
    size, name = next((large for large in LARGE if abs(value) >= large[0]), (1, ""))
    places = digits - 1 - math.floor(math.log10(abs(value / size) or 1))
    text = f"{value / size:{'+' * signed}z,.{max(1, places)}f}".rstrip("0").removesuffix(".")
    return f"{text} {name}".strip()


def percent(share: float) -> str:
    """To two digits. Only all or none is written as that.

    >>> percent(0.456), percent(0.0123), percent(0.9996), percent(1e-5), percent(0)
    ('46%', '1.2%', 'over 99%', 'under 0.1%', '0%')
    """
    if 1e-9 < share < 0.001:
        return "under 0.1%"
    return "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{plain(round(100 * share, 6), 2)}%"


def between(*ends: float, signed: bool = False, unit: str = "", least: int = 3) -> str:
    """An interval, with as many digits as it takes to tell its ends apart.

    >>> between(1203.4, 1201.2), between(-1, 2, signed=True, unit="%")
    ('1,201 to 1,203', '-1% to +2%')
    """
    digits = digits_for(*ends, least=least)
    return " to ".join(plain(end, digits, signed) + unit for end in sorted(ends))


def digits_for(*values: float, least: int = 3) -> int:
    """Enough to show two digits of the spread of some `values`."""
    spread, size = max(values) - min(values), max(map(abs, values))
    return (
        min(9, max(least, 2 + int(math.log10(size / spread)))) if 0 < spread < math.inf else least
    )


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (round(count) != 1)}"
