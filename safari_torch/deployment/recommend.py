"""Recommended actions for a table of current states."""

import secrets
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from safari_torch.data.labels import Labels
from safari_torch.data.load import table_options
from safari_torch.data.naming import named_errors
from safari_torch.data.table.keys import split
from safari_torch.data.table.roles import listed
from safari_torch.deployment.states import Population, States
from safari_torch.policies.amounts import AmountPolicy
from safari_torch.policies.head import at_actions
from safari_torch.policies.policy import Policy
from safari_torch.runtime.errors import require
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
    population. For a log of costs, `q` is a cost too. A policy that remembers takes each agent's
    recent rows too, and answers only those of the last step.

    Args:
        step: Counted from 0. An episodic policy otherwise reads the table's step column.
        seed: Of all draws. By default it is 0, but ties within a budget fall anew at each call.
        allocate: Round each split across like agents, instead of sampling each.
        number_agents: Number the rows from 0, if the table has no agent column.
        options: As for `load_trajectories`, `links` included.

    Returns:
        The columns `agent, action, probability, q, uncertainty, unfamiliar`. Amounts stand in
        place of `action`, each under its own name. With a budget, `priority` and `rank` follow.
    """
    labels = policy.labels
    options.pop("ongoing", None)
    require(options.get("bounds") is None, "a policy keeps its bounds; fit again to change them")
    with named_errors(states) as source:
        table = States(policy, source, table_options(labels, options), step, number_agents)

    # The same luck at each call would favour the same rows for ever.
    generator = stream(secrets.randbits(63) if seed is None and policy.budget else seed or 0, "act")

    def advised(population: Population) -> list[torch.Tensor]:
        (_, given, at, seen), places = population, []
        states = torch.from_numpy(given)
        if policy.budget is not None:
            (_, q, doubt, unfamiliar), wishes = policy.wish(states, at, **seen)
            actions, *places = (part[0] for part in wishes.queue(generator))
            chances = wishes.chances(actions[None])[0]
        else:
            chances, q, doubt, unfamiliar = policy.advise(states, at, **seen)
            if isinstance(policy, AmountPolicy):  # Its first answer is the amounts.
                return [chances, torch.ones_like(q), q, doubt, unfamiliar]
            actions = (allocate_shares if allocate else draw)(chances, generator)
        return [
            actions,
            *(at_actions(x, actions) for x in (chances, q, doubt)),
            unfamiliar,
            *places,
        ]

    rows = np.concatenate([population.rows for population in table.populations])
    columns, order = map(advised, table.populations), rows.argsort()
    picks, chances, q, doubt, unfamiliar, *places = (
        torch.cat(parts).cpu().numpy()[order] for parts in zip(*columns, strict=True)
    )
    figures = {"probability": chances, "q": -q if labels.cost else q}
    figures |= {"uncertainty": doubt, "unfamiliar": unfamiliar}
    figures |= dict(zip(("priority", "rank"), places, strict=False))
    keys, types = table.keys, table.rows.types
    if types is not None and labels.bounds is not None:
        lacks = np.array(labels.lacking(labels.actions))[types.codes[rows[order]]]
        picks = np.where(lacks, np.nan, picks)
    named = [(name, cells.take(rows[order])) for name, cells in keys.items()]
    named += [*_actions(labels, picks).items(), *figures.items()]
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
