"""Which actions each row allows."""

import re
from collections.abc import Mapping

import numpy as np

from safari_torch.data.table.rows import Rows
from safari_torch.data.table.text import TextColumn, fold, name_key
from safari_torch.runtime.errors import LogError


def read_legal(rows: Rows, actions: list[str]) -> np.ndarray | None:
    """`[rows, actions]`, or `None` if the table does not say."""
    places, named = rows.roles.legal, rows.options.columns.legal
    if not places:
        return None
    if isinstance(named, Mapping):
        columns = dict(zip((fold(str(label)) for label in named), places, strict=True))
        for label in columns.keys() - set(map(fold, actions)):
            raise LogError(f"data.columns.legal names {label!r}, which is not a logged action")
        always = np.ones(rows.count, bool)
        chosen = [columns.get(fold(action)) for action in actions]
        return np.stack([always if at is None else rows.truths(at) for at in chosen], 1)
    if len(places) == 1 and len(actions) > 1:
        column = rows.columns[places[0]]
        assert isinstance(column, TextColumn)
        codes, lists = column.raw()
        return np.array([_allowed(text, actions) for text in (*lists, "")])[codes]
    return np.stack([rows.truths(at) for at in _by_action(rows, actions)], 1)


def _allowed(text: str, actions: list[str]) -> list[bool]:
    """From labels between `|`, `;`, commas or spaces, with or without brackets and quotes."""
    items = {fold(item.strip(" '\"")) for item in re.split(r"[|;,]", text.strip("[]()"))}
    if len(items) == 1 and not items <= set(map(fold, actions)):
        items = set(items.pop().split())
    return [fold(action) in items for action in actions]


def _by_action(rows: Rows, actions: list[str]) -> list[int]:
    """Each action's column: the one whose name holds its label, or else the one in its place."""
    places, keys = rows.roles.legal, rows.header.keys
    matches = [
        [at for at in places if f"_{name_key(action)}_" in f"_{keys[at]}_"] for action in actions
    ]
    if all(len(found) == 1 for found in matches):
        return [found[0] for found in matches]
    if len(places) != len(actions):
        raise LogError(
            f"data.columns.legal names {len(places)} columns for the actions "
            f"{', '.join(actions[:20])}; give one for each, or a mapping from action to column"
        )
    return places
