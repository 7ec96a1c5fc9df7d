"""Columns of text: ids, actions and categories."""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safari_torch.runtime.errors import LogError

EMPTY = -1
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
TRUTHS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0"), False),
}


def tidy(text: str) -> str:
    """A label as it is shown: without outer spaces, and `12.0` as `12`."""
    text = unicodedata.normalize("NFC", text).strip(" \t\r\n\xa0\0")
    return re.sub(r"^([+-]?\d+)\.0$", r"\1", text) if text.endswith(".0") else text


def fold(text: str) -> str:
    """What two spellings of one label share."""
    folded = unicodedata.normalize("NFKC", tidy(text)).casefold()
    return folded.removesuffix(".") or folded


def name_key(name: object) -> str:
    """What two spellings of one column name share."""
    return re.sub(r"[\s_]+", "_", fold(str(name)))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def as_text(cells: pa.Array) -> pa.Array:
    """Any cells as text, with nulls and NaN empty."""
    if pa.types.is_dictionary(cells.type):
        return as_text(cells.dictionary).take(cells.indices).fill_null("")
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    if pa.types.is_duration(cells.type):
        cells = pc.divide(
            cells.cast(pa.duration("ns")).cast(pa.int64()).cast("f8", safe=False), 1e9
        )
    if is_list(cells.type):
        cells = pc.binary_join(cells.cast(pa.list_(pa.string())), "|")
    return cells.cast(pa.string()).fill_null("")


def unquoted(text: pa.Array) -> pa.Array:
    """Without outer spaces, or the quotes that Arrow keeps on a cell that starts with a space."""
    if pc.starts_with(text, " ").true_count:
        text = pc.replace_substring_regex(text, r'^ +"(.*)" *$', r"\1")
    return pc.utf8_trim_whitespace(text)


def ranked(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse, by hashing, which is much faster on many rows."""
    found = pa.array(keys).dictionary_encode()
    distinct, ranks = np.unique(found.dictionary.to_numpy(), return_inverse=True)
    inverse = ranks.astype(np.int32)[found.indices.to_numpy()]
    del found
    pa.default_memory_pool().release_unused()
    return distinct, inverse


class Coded(NamedTuple):
    codes: np.ndarray  # [rows], indices of `labels`, or EMPTY
    labels: list[str]


class TextColumn:
    """Gathers batches of text as small integers, so that each spelling is held once."""

    def __init__(self, name: str, most: int | None = None, too_many: str = "") -> None:
        self.name, self.most, self.too_many = name, most, too_many
        self.spellings: dict[str, int] = {"": EMPTY}
        self.chunks: list[np.ndarray] = []

    def encode(self, cells: pa.Array) -> np.ndarray:
        """One code for each cell."""
        found, known = as_text(cells).dictionary_encode(), self.spellings
        texts = unquoted(found.dictionary).to_pylist()
        codes = [known.setdefault(text, len(known) - 1) for text in texts]
        if self.most is not None and len(known) > self.most + 1:
            raise LogError(self.too_many)
        return np.array(codes, np.min_scalar_type(-len(known) - 1))[found.indices.to_numpy()]

    @staticmethod
    def is_empty(codes: np.ndarray) -> np.ndarray:
        return codes == EMPTY

    def raw(self) -> Coded:
        """The spellings that the kept rows use, as they are."""
        self.chunks = [np.concatenate(self.chunks)]
        spellings, counts = list(self.spellings)[1:], self._counts()
        numbers = np.append(np.cumsum(counts > 0) - 1, EMPTY).astype(self.chunks[0].dtype)
        return Coded(numbers[self.chunks[0]], [spellings[at] for at in counts.nonzero()[0]])

    def labelled(self, keep_case: bool = False) -> Coded:
        """Labels in sorted order, numerically if all are numbers, in their commonest spelling."""
        (codes, spellings), counts = self.raw(), self._counts()
        shown = [*map(tidy, spellings)]
        keys = pa.array(shown if keep_case else [*map(fold, spellings)], pa.string())
        distinct, groups = (found := keys.dictionary_encode()).dictionary, found.indices.to_numpy()
        order = pc.sort_indices(distinct).to_numpy()
        if not pc.match_substring_regex(distinct, f"(?i)^{NUMBER.pattern}$").false_count:
            order = order[distinct.cast(pa.float64()).to_numpy()[order].argsort(kind="stable")]
        labels = np.empty(len(distinct), object)
        labels[groups] = shown
        uses: dict[int, Counter[str]] = {}
        counts = counts[counts > 0]
        for at in (np.bincount(groups)[groups] > 1).nonzero()[0]:
            uses.setdefault(groups[at], Counter())[shown[at]] += counts[at]
        for group, some in uses.items():
            labels[group] = max(sorted(some), key=some.__getitem__)
        numbers = np.append(order.argsort()[groups], EMPTY).astype(codes.dtype)
        return Coded(numbers[codes], labels[order].tolist())

    def _counts(self) -> np.ndarray:
        counts = np.zeros(len(self.spellings), np.int64)
        np.add.at(counts, self.chunks[0], 1)
        return counts[:-1]
