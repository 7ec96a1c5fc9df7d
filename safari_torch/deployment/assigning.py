"""A trial's groups as a table: drawing it for some states, and reading it back."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from safari_torch.data.labels import Labels
from safari_torch.data.load import table_options
from safari_torch.data.naming import named_errors
from safari_torch.data.table.clock import instants
from safari_torch.data.table.keys import joined, split
from safari_torch.data.table.options import Columns, TableOptions
from safari_torch.data.table.rows import Rows
from safari_torch.deployment.states import key_columns, read_states
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import LogError, require
from safari_torch.trials.groups import GROUPS, Groups, balanced, schedule
from safari_torch.trials.ledger import key
from safari_torch.trials.plan import Plan
from safari_torch.trials.reading import Trial

GUARDED = re.compile(r"^'(?=\s*[=+\-@])")  # As a CSV file keeps text from running as a formula


def assign(
    policy: Policy, plan: Plan, noise: dict[str, Any], states: Any, seed: int = 0, **options: Any
) -> tuple[pa.Table, Trial]:
    """The table of groups for the units in `states`, and the trial that starts with them."""
    random, figures = np.random.default_rng(seed), noise["units"][plan.unit]
    options.pop("ongoing", None)
    with named_errors(states) as source:
        rows, features = read_states(policy, source, table_options(policy.labels, options), True)
        start = None
        if plan.steps is not None and "step" in rows.single:
            start = float(instants(rows.text("step").raw().labels, rows.options.date_format).max())
        if plan.unit == "periods":
            groups = schedule(plan.size, (plan.steps or 0) // plan.size, random)
            members = {str(step): group for step, group in enumerate(groups)}
            table = pa.table({"step": np.arange(len(groups)), "group": groups})
            return table, Trial(plan, Groups(("step",), members), noise, start)
        is_episodic = plan.steps is None and not noise["is_one_step"]
        by_episode = plan.unit == "episodes" or is_episodic or "episode" in rows.single
        roles = ("episode",) * (by_episode and not noise["is_one_step"]) + ("agent",) * (
            plan.unit == "agents"
        )
        keys, firsts, units = np.unique(_keys(rows, roles), return_index=True, return_inverse=True)
    traits = np.stack(
        [np.bincount(units, x) / np.bincount(units) for x in np.nan_to_num(features).T], 1
    )
    traits = np.column_stack([traits, [figures.get("levels", {}).get(x, 0.0) for x in keys]])
    groups = balanced(traits, plan.size if plan.steps else min(plan.size, len(keys)), random)
    order = firsts.argsort()
    named = [item for role in roles for item in key_columns(rows, role).items()]
    columns = [*(cells.take(firsts[order]) for _, cells in named), groups[order]]
    members = dict(zip(keys.tolist(), groups.tolist(), strict=True))
    table = pa.table(columns, [*(name for name, _ in named), "group"])
    return table, Trial(plan, Groups(roles, members), noise, start)


def read_groups(table: Any, labels: Labels) -> Groups:
    """From a path or a frame, with the ids and a column `group`."""
    known = Columns.of(labels.options.get("columns"))
    columns = Columns(known.episode, agent=known.agent, state=["group"], categories=["group"])
    with named_errors(table, "the groups") as source:
        rows = Rows(source, TableOptions(columns), (), roles=("episode", "agent", "step"))
        roles = tuple(role for role in ("episode", "agent") if role in rows.single) or ("step",)
        column: Any = rows.columns[rows.roles.state[0]]
        codes, names = column.labelled()
        for name in {*map(key, names)} - {*GROUPS}:
            raise LogError(f"a group is one of {', '.join(GROUPS)}, not {name!r}")
        members: dict[str, str] = {}
        for row, (unit, group) in enumerate(
            zip(_keys(rows, roles), np.array([*map(key, names)])[codes].tolist(), strict=True)
        ):
            if members.setdefault(unit, group) != group:
                raise LogError(f"{rows.place(row)} puts a unit in a second group")
    return Groups(roles, members)


def groups_of_rows(groups: Groups, rows: Rows, policy: Policy, step: int | None) -> np.ndarray:
    """`[rows]`, of a table of states."""
    if groups.roles == ("step",):
        require(
            str(step) in groups.members,
            f"this trial goes by period, so it needs --step, from 0 to {len(groups.members) - 1}",
        )
        return groups.of([str(step)]).repeat(rows.count)
    keys = _keys(rows, groups.roles)
    is_new = policy.horizon is not None or rows.options.one_step
    require(
        is_new or not groups.members.keys().isdisjoint(keys),
        "none of the states' ids is in the table of groups",
    )
    return groups.of(keys)


def _keys(rows: Rows, roles: tuple[str, ...]) -> list[str]:
    parts = []
    for role in roles:
        if role not in rows.single:
            rows.header.need(role, f"the trial's groups go by {role}")
        codes, labels = rows.text(role).labelled()
        if role in rows.roles.keys:
            labels = [joined([GUARDED.sub("", part) for part in split(x)]) for x in labels]
        parts.append(np.array([GUARDED.sub("", x) for x in labels], object)[codes])
    return [*map(key, *parts, strict=True)]
