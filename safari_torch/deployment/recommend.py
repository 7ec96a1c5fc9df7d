"""Recommended actions for a table of current states."""

import secrets
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from safari_torch.data.labels import Labels
from safari_torch.data.load import named_errors, table_options
from safari_torch.data.table.keys import split
from safari_torch.data.table.legal import read_legal
from safari_torch.data.table.roles import listed
from safari_torch.data.table.rows import Rows
from safari_torch.data.table.text import NUMBER
from safari_torch.policies.amounts import AmountPolicy
from safari_torch.policies.head import at_actions
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import LogError, require
from safari_torch.runtime.seeding import allocate as allocate_shares
from safari_torch.runtime.seeding import draw, stream


def recommend(
    policy: Policy,
    states: Any,
    step: int | None = None,
    *,
    seed: int | None = None,
    allocate: bool = False,
    number_agents: bool = False,
    **options: Any,
) -> pa.Table:
    """One row for each row of `states`, a path or a frame that holds the whole population.

    Columns are matched to the log's by name. With an episode column, each episode is a
    population. For a log of costs, `q` is a cost too.

    Args:
        step: Counted from 0. An episodic policy otherwise reads the table's step column.
        seed: Of all draws. By default it is 0, but ties within a budget fall anew at each call.
        allocate: Round each split across like agents, instead of sampling each.
        number_agents: Number the rows from 0, if the table has no agent column.
        options: As for `load_trajectories`.

    Returns:
        The columns `agent, action, probability, q, uncertainty, unfamiliar`. Amounts stand in
        place of `action`, each under its own name. With a budget, `priority` and `rank` follow.
    """
    labels = policy.labels
    options.pop("ongoing", None)
    require(options.get("bounds") is None, "a policy keeps its bounds; fit again to change them")
    roles = ("agent", "episode", *(("step",) if step is None else ()))
    with named_errors(states) as source:
        # Dropping a row would leave an agent without an action, and change the others' crowd.
        reading = table_options(labels, options)
        reading.missing = "error"
        rows = Rows(source, reading, (), labels, roles)
        features = np.zeros((rows.count, policy.n_features))
        rows.fill_states(features, np.arange(rows.count), rows.state_columns()[1])
        legal = _legal(rows, labels.actions)
        keys = _keys(rows, "episode") if "episode" in rows.roles.keys else {}
        keys |= _keys(rows, "agent") if "agent" in rows.single else {"agent": np.arange(rows.count)}
        if "agent" not in rows.single and not number_agents:
            rows.header.need(
                listed(rows.options.columns.agent or "agent")[0],
                "name the agents' ids with data.columns.agent, or pass --number-agents",
            )
        groups, steps = _populations(rows, policy, step)

    # The same luck at each call would favour the same rows for ever.
    generator = stream(secrets.randbits(63) if seed is None and policy.budget else seed or 0, "act")

    def advised(members: np.ndarray, at: int | None) -> list[torch.Tensor]:
        states, places = torch.from_numpy(features[members]), []
        if policy.budget is not None:
            (_, q, doubt, unfamiliar), wishes = policy.wish(states, at, None, legal[members])
            actions, *places = (part[0] for part in wishes.queue(generator))
            chances = wishes.chances(actions[None])[0]
        else:
            chances, q, doubt, unfamiliar = policy.advise(states, at, legal=legal[members])
            if isinstance(policy, AmountPolicy):  # Its first answer is the amounts.
                return [chances, torch.ones_like(q), q, doubt, unfamiliar]
            actions = (allocate_shares if allocate else draw)(chances, generator)
        return [
            actions,
            *(at_actions(x, actions) for x in (chances, q, doubt)),
            unfamiliar,
            *places,
        ]

    columns, order = map(advised, groups, steps, strict=True), np.concatenate(groups).argsort()
    picks, chances, q, doubt, unfamiliar, *places = (
        torch.cat(parts).cpu().numpy()[order] for parts in zip(*columns, strict=True)
    )
    figures = {"probability": chances, "q": -q if labels.cost else q}
    figures |= {"uncertainty": doubt, "unfamiliar": unfamiliar}
    figures |= dict(zip(("priority", "rank"), places, strict=False))
    named = [*keys.items(), *_actions(labels, picks).items(), *figures.items()]
    return pa.table([cells for _, cells in named], [name for name, _ in named])


def _keys(rows: Rows, role: str) -> dict[str, Any]:
    """As the table spells them. A key of several columns keeps their names."""
    found = {}
    for column in rows.parts(role):
        codes, spellings = column.raw()
        found[column.name if role in rows.roles.keys else role] = pa.array(spellings).take(codes)
    return found


def _actions(labels: Labels, picks: np.ndarray) -> dict[str, pa.Array]:
    if labels.bounds is not None:
        return {name: pa.array(part) for name, part in zip(labels.actions, picks.T, strict=True)}
    named = labels.options.get("columns", {}).get("action")
    names = listed(named) if isinstance(named, list | tuple) else ["action"]
    parts = zip(*map(split, labels.actions), strict=True) if names[1:] else [labels.actions]
    return {name: pa.array(part).take(picks) for name, part in zip(names, parts, strict=True)}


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


def _populations(
    rows: Rows, policy: Policy, step: int | None
) -> tuple[list[np.ndarray], list[int | None]]:
    """The rows of each population, and its step."""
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
    groups = np.split(keys.argsort(kind="stable"), np.bincount(keys).cumsum()[:-1])
    if step is not None or policy.horizon is None:
        return groups, [step] * len(groups)
    if "step" not in rows.single:
        raise LogError(f"it has no step column; add one, or give --step, 0 to {policy.horizon - 1}")
    codes, stamps = rows.text("step").labelled()
    return groups, [_step_of(stamps[codes[group[0]]], policy) for group in groups]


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
