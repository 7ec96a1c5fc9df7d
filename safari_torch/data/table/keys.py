"""Keys of several columns, such as a site and a unit."""

import csv
import io

import numpy as np

from safari_torch.data.table.text import EMPTY, Coded, TextColumn, ranked

SEPARATOR = "/"


class KeyColumn(TextColumn):
    """Reads as one column, whose labels are like `north/7`, sorted by each part in turn."""

    def __init__(self, parts: list[TextColumn]) -> None:
        super().__init__(joined([part.name for part in parts]))
        self.parts = parts

    def raw(self) -> Coded:
        return _combined([part.raw() for part in self.parts])

    def labelled(self, keep_case: bool = False) -> Coded:
        return _combined([part.labelled(keep_case) for part in self.parts])


def joined(parts: list[str]) -> str:
    """One label, with quotes around any part that holds the separator."""
    text = io.StringIO()
    csv.writer(text, delimiter=SEPARATOR).writerow(parts)
    return text.getvalue().removesuffix("\r\n")


def split(label: str) -> list[str]:
    """Undo `joined`."""
    return next(csv.reader([label], delimiter=SEPARATOR))


def _combined(parts: list[Coded]) -> Coded:
    filled = parts[0].codes != EMPTY
    ranks = np.zeros(int(filled.sum()), np.int32)
    for codes, labels in parts:
        distinct, ranks = ranked(ranks.astype(np.int64) * len(labels) + codes[filled])
    examples, numbers = np.empty(len(distinct), np.int64), np.full(len(filled), EMPTY, np.int32)
    examples[ranks], numbers[filled] = filled.nonzero()[0], ranks
    cells = ([labels[code] for code in codes[examples]] for codes, labels in parts)
    return Coded(numbers, [joined(list(key)) for key in zip(*cells, strict=True)])
