"""Which actions each row allows."""

import re
from collections.abc import Mapping

import numpy as np

from safari_torch.data.table.rows import Rows
from safari_torch.data.table.text import TRUTHS, TextColumn, fold, name_key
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
        cells = [_items(text, actions) for text in lists]
        # The policy keeps this, as a later table may be too short to show it.
        rows.options.legal_as = rows.options.legal_as or _kind(cells, actions, column.name)
        read = _masked if rows.options.legal_as == "mask" else _listed
        return np.array([*(read(items, actions) for items in cells), _listed([], actions)])[codes]
    return np.stack([rows.truths(at) for at in _by_action(rows, actions)], 1)


def _items(text: str, actions: list[str]) -> list[str]:
    """What stands between `|`, `;`, commas or spaces, with or without brackets and quotes."""
    items = re.split(r"[|;,]", text.strip("[]()"))
    if len(items) == 1 and fold(items[0].strip(" '\"")) not in map(fold, actions):
        items = items[0].split()
    return [fold(item.strip(" '\"")) for item in items]


def _kind(cells: list[list[str]], actions: list[str], name: str) -> str:
    flags = {item for items in cells for item in items}
    if len(set(map(len, cells))) != 1 or len(cells[0]) < 2 or not flags <= TRUTHS.keys():
        return "labels"
    if not flags & set(map(fold, actions)) or any(len(set(items)) < len(items) for items in cells):
        return "mask"
    if len(set(map(tuple, cells))) > 1:
        raise LogError(
            f"column {name!r} may list the allowed actions, or be a mask of 0 and 1; "
            "set data.legal_as=labels or data.legal_as=mask"
        )
    return "labels"


def _listed(items: list[str], actions: list[str]) -> list[bool]:
    return [fold(action) in items for action in actions]


def _masked(items: list[str], actions: list[str]) -> list[bool]:
    """Actions that are indices have that place, and others their place in sorted order."""
    are_indices = all(action.isdecimal() and int(action) < len(items) for action in actions)
    if not set(items) <= TRUTHS.keys() or not (are_indices or len(items) == len(actions)):
        raise LogError(f"{', '.join(items)} is no mask for the actions {', '.join(actions[:20])}")
    places = map(int, actions) if are_indices else range(len(actions))
    return [TRUTHS[items[place]] for place in places]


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
