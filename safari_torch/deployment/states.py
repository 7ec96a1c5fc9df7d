"""A table of current states, as the populations that a policy is asked about."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from safari_torch.data.table.edges import Edges
from safari_torch.data.table.legal import read_legal
from safari_torch.data.table.log import Assembly, paid_role
from safari_torch.data.table.options import TableOptions
from safari_torch.data.table.roles import listed
from safari_torch.data.table.rows import Rows
from safari_torch.data.table.text import EMPTY, NUMBER, Coded
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import LogError, require

RECENT = (
    "this policy remembers, so it needs each agent's recent rows as in its log, with their "
    "actions and rewards, and then today's rows without either"
)


class Population(NamedTuple):
    rows: np.ndarray
    states: np.ndarray
    step: int | None
    seen: dict[str, Any]  # As the policy's methods take it


def read_states(
    policy: Policy, table: Any, options: TableOptions, has_steps: bool
) -> tuple[Rows, np.ndarray]:
    """A table's rows, and their features `[rows, d]`."""
    options = replace(options, missing="error")  # Dropping a row would change the crowd.
    typed = ("type",) * bool(policy.senses and policy.senses.types)
    if typed:
        options.columns = replace(options.columns, type=options.columns.type or "type")
    roles = "agent", "episode", *["step"] * has_steps, *typed
    rows = Rows(table, options, typed, policy.labels, roles)
    features = np.zeros((rows.count, policy.n_features))
    rows.fill_states(features, np.arange(rows.count), rows.state_columns()[1])
    return rows, features


class States:
    """For a policy that remembers, only each episode's last step is current.

    Attributes:
        keys: The episode and agent of every row, as the table spells them.
    """

    def __init__(
        self, policy: Policy, table: Any, options: TableOptions, step: int | None, numbered: bool
    ) -> None:
        labels, senses = policy.labels, policy.senses
        needs, remembers = senses.needs if senses else [], bool(senses and senses.memory)
        require(
            ("links" in needs) == (options.links is not None),
            "this policy was fitted with links; give them with --links, or links= in Python"
            if "links" in needs
            else "this policy was fitted without links, so it takes none",
        )
        rows, features = read_states(policy, table, options, step is None or remembers)
        self.rows, options = rows, rows.options
        self.keys = key_columns(rows, "episode") if "episode" in rows.roles.keys else {}
        if "agent" in rows.single:
            self.keys |= key_columns(rows, "agent")
        elif numbered and not remembers and "links" not in needs:
            self.keys["agent"] = pa.array(np.arange(rows.count))
        else:
            rows.header.need(
                listed(rows.options.columns.agent or "agent")[0],
                "name the agents' ids with data.columns.agent"
                + ", or pass --number-agents" * (not numbered),
            )
        seen = {"legal": _legal(rows, labels.actions)}
        seen |= {} if rows.types is None else {"types": rows.types.codes}
        groups = _populations(rows)
        if "links" in needs:
            seen["links"] = _links(rows, groups)
        if remembers:
            seen["memory"], is_current = _memories(policy, table, options, rows)
            groups = [group for group in groups if is_current[group[0]]]
        self.populations = [
            Population(group, features[group], at, {name: x[group] for name, x in seen.items()})
            for group, at in zip(groups, _steps(rows, groups, policy, step), strict=True)
        ]


def _links(rows: Rows, groups: list[np.ndarray]) -> np.ndarray:
    """`[rows, k]`, counted within each population."""
    teams, seats = np.empty((2, rows.count), np.int32)
    for team, group in enumerate(groups):
        teams[group], seats[group] = team, np.arange(len(group))
    roles = (role for role in ("agent", "episode", "step") if role in rows.single)
    keys: dict[str, Coded] = {role: rows.text(role).labelled(keep_case=True) for role in roles}
    return Edges(rows.options).padded(keys, teams, seats, len(groups))[teams, seats]


def _memories(
    policy: Policy, table: Any, options: TableOptions, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's memory, and whether it is of its episode's last step."""
    assert policy.senses and policy.senses.memory  # noqa: PT018
    columns, paid = options.columns, paid_role(options)
    names = [*listed(columns.amounts or columns.action or "action"), getattr(columns, paid) or paid]
    for name in (*names, *[columns.step or "step"] * ("step" not in rows.single)):
        rows.header.need(name, RECENT)
    # Only today's masks matter, and no row's propensity does.
    options = replace(options, links=None, columns=replace(columns, legal=None, propensity=None))
    roles = (*rows.single, "action", paid)
    log = Assembly(Rows(table, options, ("step", "agent", "action", paid), policy.labels, roles))
    episodes, frames = np.divmod(log.slots // log.shape[2], log.shape[1])
    lasts = np.zeros(log.shape[0], np.int64)
    np.maximum.at(lasts, episodes, frames)
    is_current = frames == lasts[episodes]
    if (acts := is_current & (log.actions.codes != EMPTY)).any():
        raise LogError(
            f"{rows.place(int(acts.argmax()))} is the latest and has an action; {RECENT}"
        )
    arrays = {
        x: torch.from_numpy(y).to(policy.device) for x, y in log.arrays().items() if y is not None
    }
    states = arrays["observations"]
    if policy.senses.types is not None:
        states = policy.senses.types(states, arrays["types"][:, None])
    memory = policy.senses.memory.through(
        states, arrays["present"], arrays["actions"], arrays["rewards"]
    )
    return memory.flatten(0, 2).cpu().numpy()[log.slots], is_current


def key_columns(rows: Rows, role: str) -> dict[str, Any]:
    """As the table spells them. A key of several columns keeps their names."""
    found = {}
    for column in rows.parts(role):
        codes, spellings = column.raw()
        found[column.name if role in rows.roles.keys else role] = pa.array(spellings).take(codes)
    return found


def _legal(rows: Rows, actions: list[str]) -> np.ndarray:
    if rows.options.columns.legal is not None and not rows.roles.legal:
        raise LogError(
            f"the policy's log said which actions were legal, in {rows.options.columns.legal}, and "
            "this table does not; add that, or allow every action with data.columns.legal=[]"
        )
    legal = read_legal(rows, actions)
    if legal is None:
        return np.ones((rows.count, len(actions)), bool)
    if not legal.any(1).all():
        raise LogError(f"{rows.place(int(legal.any(1).argmin()))} allows no action")
    return legal


def _populations(rows: Rows) -> list[np.ndarray]:
    """The rows of each."""
    keys = np.zeros(rows.count, np.int64)
    for role in ("episode", "step"):
        if role in rows.single:
            codes, labels = rows.text(role).labelled()
            keys = keys * len(labels) + codes
    keys = np.unique(keys, return_inverse=True)[1]
    if "agent" in rows.single:
        codes, agents = rows.text("agent").labelled(keep_case=True)
        _, firsts = np.unique(keys * len(agents) + codes, return_index=True)
        if len(firsts) < rows.count:
            again = int(np.setdiff1d(np.arange(rows.count), firsts)[0])
            raise LogError(f"{rows.place(again)}: agent {agents[codes[again]]!r} appears twice")
    return np.split(keys.argsort(kind="stable"), np.bincount(keys).cumsum()[:-1])


def _steps(
    rows: Rows, groups: list[np.ndarray], policy: Policy, step: int | None
) -> list[int | None]:
    if step is not None or policy.horizon is None:
        return [step] * len(groups)
    if "step" not in rows.single:
        raise LogError(f"it has no step column; add one, or give --step, 0 to {policy.horizon - 1}")
    codes, stamps = rows.text("step").labelled()
    return [_step_of(stamps[codes[group[0]]], policy) for group in groups]


def _step_of(stamp: str, policy: Policy) -> int:
    """A step as the log counted it, as an index from 0."""
    if policy.labels.clock is None or not NUMBER.fullmatch(stamp.replace(",", ".")):
        raise LogError(
            f"{stamp!r} does not say how far into its episode it is, as the log's episodes began "
            "at different times; give --step, counted from 0"
        )
    first, period = policy.labels.clock
    place, horizon = (float(stamp.replace(",", ".")) - first) / period, policy.deadline or np.inf
    binned = policy.labels.options.get("period") is not None
    if not -1e-4 < place < horizon - 1e-4 or not (binned or abs(place - round(place)) < 1e-4):
        last = first + period * (horizon - 1)
        raise LogError(
            f"step {stamp} is not one of the policy's, which run from {first:g} to {last:g}"
        )
    return int(place + 1e-4)
