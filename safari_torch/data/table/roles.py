"""Which column is what."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from safari_torch.data.table.options import Columns
from safari_torch.data.table.text import name_key, tidy
from safari_torch.runtime.errors import LogError, require

PAY = ("reward", "cost", "team_reward")
SINGLE = ("episode", "step", "agent", "action", *PAY, "terminated", "propensity", "type")
KEYS = ("episode", "agent", "action")
ADVICE = {
    "action": ", or those of prices, doses and the like with data.columns.amounts",
    "reward": ", data.columns.cost or data.columns.team_reward",
    "step": ", or set data.one_step=true if each row is a decision of its own",
}
UNNAMED = re.compile(r"(unnamed:_\d+|_index_level_\d+_)?")
# What logs from reinforcement learning hold beside the state, all of it known only after the action
ENDS = ("terminated", "terminal", "terminals", "termination", "terminations")
ASIDE = (*ENDS, "truncated", "truncation", "truncations")
DONE = ("done", "dones")
NEXT = re.compile(r"next_(.+)|(.+)_next")


def listed(names: Any) -> list[str]:
    """One name, a list of names or a mapping's names, as a list."""
    if isinstance(names, Mapping):
        names = list(names.values())
    if names is None:
        return []
    return [str(name) for name in names] if isinstance(names, list | tuple) else [str(names)]


def wanted_names(columns: Columns) -> list[str]:
    """The names by which a header row is known."""
    named = (name for role in SINGLE for name in listed(getattr(columns, role) or role))
    return [*named, *listed(columns.amounts), *listed(columns.state)]


class Header:
    """Finds columns by name, whatever their letter case and spaces."""

    def __init__(self, names: list[str]) -> None:
        self.names, self.keys = [tidy(name) for name in names], [name_key(n) for n in names]

    def find(self, name: str) -> int | None:
        places = [at for at, key in enumerate(self.keys) if key == name_key(name)]
        if len(places) > 1:
            raise LogError(f"{len(places)} columns are named {name!r}")
        return places[0] if places else None

    def need(self, name: str, advice: str) -> int:
        place = self.find(name)
        if place is None:
            shown = ", ".join(repr(name[:40]) for name in self.names[:30])
            raise LogError(f"it has no column {name!r}; {advice}. Its columns are {shown}")
        return place


def with_ends(header: Header, columns: Columns) -> Columns:
    """`columns`, naming the true ends where the table has another usual name for them."""
    taken = {name_key(name) for names in vars(columns).values() for name in listed(names)}
    found = [key for key in ENDS if key in header.keys and key not in taken]
    if columns.terminated is None and columns.state is None and found[:1] not in ([], [ENDS[0]]):
        return replace(columns, terminated=found[0])
    return columns


def _before_action(free: list[str], header: Header, has_ends: bool) -> list[str]:
    """The `free` columns, less those that would let a policy read the future."""
    kept = [key for key in free if key not in ASIDE + DONE * has_ends]
    kept = [k for k in kept if not (m := NEXT.fullmatch(k)) or (m[1] or m[2]) not in header.keys]
    if unclear := [key for key in kept if key in DONE or NEXT.fullmatch(key)]:
        ends = "".join(
            f"data.columns.terminated={key} if it marks true ends, "
            for key in unclear
            if key in DONE
        )
        raise LogError(
            f"{', '.join(map(repr, unclear[:5]))} may be known only after the action. Set {ends}"
            f"data.columns.ignore=[{','.join(unclear)}] to leave that out, or list the state's "
            "columns in data.columns.state"
        )
    return kept


def _check_amounts(header: Header, columns: Columns, taken: set[str]) -> None:
    """Refuse the columns that only labels can have."""
    for role in ("action", "legal", "propensity"):
        require(
            not listed(getattr(columns, role)),
            f"data.columns.{role} is for actions that are labels; it cannot go with amounts",
        )
        if role != "legal" and role in header.keys and role not in taken:
            raise LogError(
                f"its column {role!r} cannot go with data.columns.amounts; list it in "
                "data.columns.ignore or data.columns.state"
            )


@dataclass(frozen=True)
class Roles:
    """Places in the header. A key of several columns has its first in `single`."""

    single: dict[str, int]
    keys: dict[str, list[int]]
    state: list[int]
    legal: list[int]
    has_amounts: bool  # They then stand as the action's columns.

    @classmethod
    def of(
        cls, header: Header, columns: Columns, needed: tuple[str, ...], only_needed: bool = False
    ) -> Roles:
        """Every named column must exist; with `only_needed`, just the state and `needed` ones."""
        paid = [role for role in PAY if getattr(columns, role) is not None]
        require(len(paid) < 2, f"give only one of data.columns.{' and data.columns.'.join(paid)}")
        taken = {name_key(name) for names in vars(columns).values() for name in listed(names)}
        single, keys, amounts = {}, {}, listed(columns.amounts)
        if amounts and (not only_needed or "action" in needed):
            _check_amounts(header, columns, taken)
            keys["action"] = [header.need(name, "check data.columns.amounts") for name in amounts]
            single["action"] = keys["action"][0]
        for role in SINGLE:
            name = getattr(columns, role)
            if amounts and role == "action":
                continue
            if isinstance(name, list | tuple):
                require(role in KEYS and bool(name), f"data.columns.{role} names one column")
                if not only_needed or any(header.find(part) is not None for part in listed(name)):
                    keys[role] = [
                        header.need(x, f"check data.columns.{role}") for x in listed(name)
                    ]
                    single[role] = keys[role][0]
                    continue
                name = role
            by_default = role not in (*PAY, "type") or (role == "reward" and not paid)
            if name is None and not (by_default and (role not in taken or role in needed)):
                continue
            if role in needed or (name is not None and not only_needed):
                advice = f"name the {role} column with data.columns.{role}{ADVICE.get(role, '')}"
                single[role] = header.need(str(name or role), advice)
                continue
            place = header.find(str(name or role))
            # A table of states may call a column by its role, whatever the log called it.
            place = header.find(role) if place is None and role not in taken else place
            if place is not None:
                single[role] = place

        def places(role: str, optional: bool = False) -> list[int]:
            names = listed(getattr(columns, role))
            if optional and all(header.find(name) is None for name in names):
                return []
            advice = "the policy needs it" if only_needed else f"check data.columns.{role}"
            return [header.need(name, advice) for name in names]

        legal, state = places("legal", only_needed), places("state")
        used = [*single.values(), *(at for key in keys.values() for at in key[1:]), *legal, *state]
        for at in used:
            if used.count(at) > 1:
                raise LogError(f"column {header.names[at]!r} is given two roles")
        if columns.state is None:
            used += places("ignore")
            free = [key for at, key in enumerate(header.keys) if at not in used]
            free = _before_action(free, header, "terminated" in single)
            state = [header.need(key, "") for key in free if not UNNAMED.fullmatch(key)]
        return cls(single, keys, state, legal, bool(amounts))

    def describe(self, header: Header) -> list[tuple[str, str]]:
        """Each column's name and role, in file order."""
        roles = {at: role.replace("_", " ") for role, at in self.single.items()}
        roles |= {at: role for role, key in self.keys.items() for at in key}
        roles |= dict.fromkeys(self.keys["action"] if self.has_amounts else (), "amount")
        roles |= dict.fromkeys(self.state, "state") | dict.fromkeys(self.legal, "legal")
        return [(name, roles.get(at, "ignored")) for at, name in enumerate(header.names)]
