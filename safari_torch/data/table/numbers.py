"""Columns of numbers, with a decimal point or a decimal comma."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safari_torch.data.table.text import as_text, unquoted
from safari_torch.runtime.errors import LogError

MARKS = {"point": (".", ","), "comma": (",", ".")}
PATTERNS = {
    style: rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    r"(e[+-]?\d+)?$"
    for style, (mark, group) in MARKS.items()
}
BLANKS = pa.array(["", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"])
INFINITE, STARTS_AS_NUMBER = r"^[+-]?(inf|infinity|∞)$", r"^[+\-−$€£(]*[.,]?\d"
MOST_CODES, NO_CODE = 20, rf"\d{{4}}|{PATTERNS['point']}|{PATTERNS['comma']}"

Place = Callable[[int], str]


def is_typed(cells: pa.Array) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(is_kind(cells.type) for is_kind in kinds)


def looks_numeric(cells: pa.Array) -> bool:
    """Whether a state column is numbers, perhaps with faults to report, and not categories."""
    if is_typed(cells) or pa.types.is_dictionary(cells.type):
        return is_typed(cells)
    text = _plain(cells)
    text = text.filter(pc.invert(pc.is_in(text, BLANKS)))
    # A few codes such as 2BR or 4x4, each used often, are neither measurements nor dates.
    if len(codes := text.unique()) <= min(MOST_CODES, len(text) // 4):
        lettered = pc.match_substring_regex(codes, "[a-z]").false_count == 0
        if lettered and not pc.match_substring_regex(codes, NO_CODE).true_count and len(codes):
            return False
    return 2 * pc.match_substring_regex(text, STARTS_AS_NUMBER).true_count >= len(text)


class Notation:
    """One table's decimal mark, fixed by the first value that only one of the two can explain."""

    def __init__(self, style: str | None, points_are_safe: bool) -> None:
        self.style, self.points_are_safe = style, points_are_safe

    def learn(self, cells: pa.Array) -> None:
        if self.style is not None or is_typed(cells):
            return
        text = as_text(cells)
        marked = _plain(text.filter(pc.match_substring_regex(text, "[.,]")))
        point, comma = (pc.match_substring_regex(marked, PATTERNS[style]) for style in MARKS)
        only_point, only_comma = (
            pc.and_not(*pair).true_count for pair in ((point, comma), (comma, point))
        )
        if only_point or only_comma:
            self.style = "point" if only_point >= only_comma else "comma"

    def parse(self, cells: pa.Array, place: Place, hint: str = "") -> np.ndarray:
        """Float64 values, with NaN for empty cells."""
        numbers = None
        if is_typed(cells) or self.style == "point" or (not self.style and self.points_are_safe):
            try:
                numbers = cells.cast(pa.float64(), safe=False)
            except pa.ArrowInvalid, pa.ArrowNotImplementedError:
                numbers = None
        if numbers is None:
            numbers = self._parse_slowly(cells, place, hint)
        values = numbers.to_numpy(zero_copy_only=False)
        if np.isinf(values).any():
            raise LogError(f"{place(int(np.isinf(values).argmax()))} is infinite")
        return values

    def _parse_slowly(self, cells: pa.Array, place: Place, hint: str) -> pa.Array:
        text = _plain(cells)
        text = pc.if_else(pc.is_in(text, BLANKS), None, text)
        style = self.style or "point"

        def refuse(bad: pa.Array, fault: str) -> None:
            if bad.true_count:
                at = pc.index(bad, True).as_py()
                raise LogError(f"{place(at)}: {cells[at].as_py()!r} {fault}")

        refuse(pc.match_substring_regex(text, INFINITE), "is infinite")
        wrong = pc.invert(pc.match_substring_regex(text, PATTERNS[style]))
        refuse(wrong, f"is not a number with a decimal {style}{hint}")
        if self.style is None:
            refuse(
                pc.match_substring_regex(text, "," if self.points_are_safe else "[.,]"),
                "is ambiguous, as its separator may mark decimals or thousands; "
                "set data.decimal=point or data.decimal=comma",
            )
        mark, group = MARKS[style]
        text = pc.replace_substring(pc.replace_substring(text, group, ""), mark, ".")
        return text.cast(pa.float64())


class NumberColumn:
    """Gathers batches of numbers."""

    def __init__(self, name: str, notation: Notation, hint: str = "") -> None:
        self.name, self.notation, self.hint = name, notation, hint
        self.chunks: list[np.ndarray] = []

    @staticmethod
    def is_empty(values: np.ndarray) -> np.ndarray:
        return np.isnan(values)


def _plain(cells: pa.Array) -> pa.Array:
    """In lower case, without outer spaces, or spaces and apostrophes between thousands."""
    text = unquoted(as_text(cells))
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")
    text = pc.ascii_lower(text)
    if pc.match_substring_regex(text, "[ '’]").true_count:
        grouped = pc.match_substring_regex(text, r"^[+-]?\d{1,3}([ '’]\d{3})+([.,]\d*)?$")
        text = pc.if_else(grouped, pc.replace_substring_regex(text, "[ '’]", ""), text)
    return text
