"""Recommended actions for a table of current states."""

import secrets
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from safari_torch.data.labels import Labels
from safari_torch.data.load import table_options
from safari_torch.data.naming import named_errors
from safari_torch.data.table.keys import split
from safari_torch.data.table.roles import listed
from safari_torch.deployment.assigning import groups_of_rows, read_groups
from safari_torch.deployment.choosing import Chooser, Chosen
from safari_torch.deployment.states import States
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import require
from safari_torch.runtime.seeding import stream
from safari_torch.trials.groups import POLICY


def recommend(
    policy: Policy,
    states: Any,
    step: int | None = None,
    *,
    seed: int | None = None,
    allocate: bool = False,
    number_agents: bool = False,
    explore: float = 0.0,
    groups: Any = None,
    **options: Any,
) -> pa.Table:
    """One row for each row of `states`, a path or a frame that holds the whole population.

    Columns are matched to the log's by name. With an episode column, each episode is a
    population. For a log of costs, `q` is a cost too. A policy that remembers takes each agent's
    recent rows too, and answers only those of the last step.

    Args:
        step: Counted from 0. An episodic policy otherwise reads the table's step column.
        seed: Of all draws. By default it is 0, but a budget and exploring draw anew at each call.
        allocate: Round each split across like agents, instead of sampling each.
        number_agents: Number the rows from 0, if the table has no agent column.
        explore: The share of decisions to spend on alternatives that may be as good.
        groups: A trial's table of groups. Only the policy's group gets actions.
        options: As for `load_trajectories`, `links` included.

    Returns:
        The columns `agent, action, probability, q, uncertainty, unfamiliar`. Amounts stand in
        place of `action`, each under its own name. With a budget, `priority` and `rank` follow.
        In a trial or when exploring, a label's `propensity` follows, and then any `group`.
    """
    labels = policy.labels
    options.pop("ongoing", None)
    require(options.get("bounds") is None, "a policy keeps its bounds; fit again to change them")
    with named_errors(states) as source:
        table = States(policy, source, table_options(labels, options), step, number_agents)

    rows = np.concatenate([population.rows for population in table.populations])
    group = (
        None
        if groups is None
        else groups_of_rows(read_groups(groups, labels), table.rows, policy, step)
    )
    ours = np.ones(table.rows.count, bool) if group is None else group == POLICY

    # The same luck at each call would favour the same rows for ever.
    is_fresh = seed is None and (policy.budget is not None or explore)
    choose = Chooser(
        policy, stream(secrets.randbits(63) if is_fresh else seed or 0, "act"), allocate, explore
    )
    answers = [
        choose(torch.from_numpy(given), at, seen, torch.from_numpy(ours[own]))
        for own, given, at, seen in table.populations
    ]
    order = rows.argsort()
    found = {
        name: torch.cat(parts).cpu().numpy()[order]
        for name, parts in zip(Chosen._fields, zip(*answers, strict=True), strict=True)
        if parts[0] is not None
    }
    rows, picks, types = rows[order], found.pop("action"), table.rows.types
    found["q"] = -found["q"] if labels.cost else found["q"]
    if types is not None and labels.bounds is not None:
        picks = np.where(np.array(labels.lacking(labels.actions))[types.codes[rows]], np.nan, picks)
    named: list[tuple[str, Any]] = [*_actions(labels, picks).items(), *found.items()]
    if (explore or group is not None) and labels.bounds is None:
        named.append(("propensity", found["probability"]))
    if group is not None:
        named = [(name, pc.if_else(ours[rows], cells, None)) for name, cells in named]
        named.append(("group", group[rows]))
    named = [*((name, cells.take(rows)) for name, cells in table.keys.items()), *named]
    return pa.table([cells for _, cells in named], [name for name, _ in named])


def _actions(labels: Labels, picks: np.ndarray) -> dict[str, pa.Array]:
    if labels.bounds is not None:
        return {
            name: pa.array(part, from_pandas=True)
            for name, part in zip(labels.actions, picks.T, strict=True)
        }
    named = labels.options.get("columns", {}).get("action")
    names = listed(named) if isinstance(named, list | tuple) else ["action"]
    parts = zip(*map(split, labels.actions), strict=True) if names[1:] else [labels.actions]
    return {name: pa.array(part).take(picks) for name, part in zip(names, parts, strict=True)}
