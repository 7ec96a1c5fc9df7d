"""Logs that give no verdict, extended by the policy with one of two kinds of exploring."""

import sys

import numpy as np
import torch
from torch.nn.functional import one_hot

from safari_torch import Safari, Trajectories, cross_fit
from safari_torch.deployment.choosing import Chooser
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import derive_seed, draw

from estimates.kinds import Faint
from exam import tables

SEEDS, SHARE = range(1, 13), 0.1
LONGER = (0.5, 1, 2, 4, 8)  # Times the first log, after each of which it is fitted and judged
PAIRS = {
    "a faint promotion": lambda seed: Faint(seed, "coins", 0.25, n_agents=30, horizon=30),
    "rare offers": lambda seed: tables.Offers(seed, 60, 40),
    "failing machines": lambda seed: tables.Machines(seed, 20, 50),
    "clogging filters": lambda seed: tables.Filters(seed, 10, 30),
    "tiring reminders": lambda seed: tables.Reminders(seed, 16, 25),
}


def run(name, seed):
    """For each kind: the decisions until a right verdict, and what exploring cost in each."""
    task = PAIRS[name](seed)
    first, learner = task.horizon, Safari(seed=seed)
    log = _played(task, seed, None, None, first, first)
    policy = learner.fit(log, Monitor())
    if cross_fit(learner, log, policy).verdict != "unknown":
        return None
    found = {}
    for kind in (None, _ours, _uniform):
        log = _played(task, seed, policy, kind, first, (1 + LONGER[-1]) * first)
        # The costs come from many populations, as one's luck would hide them.
        many = _played(task, seed, policy, kind, 0, 4 * first, 3000 // task.n_agents)
        found[kind] = [_needed(task, learner, log, first) if kind else 0, many.returns().mean()]
    results = [(found[x][0], float(found[None][1] - found[x][1])) for x in (_ours, _uniform)]
    print(name, seed, results, file=sys.stderr)
    return results


def _ours(policy, view, generator):
    """All populations are asked as one, as these agents do not affect each other."""
    states = view.observations.flatten(0, 1)
    chosen = Chooser(policy, generator, False, SHARE)(states, None, {}, view.present.flatten())
    return (x.view(view.present.shape) for x in chosen[:2])


def _uniform(policy, view, generator, share=SHARE):
    """The same share of the decisions goes to the other actions, all alike."""
    own = one_hot(policy.act(view.observations.flatten(0, 1)), policy.n_actions).double()
    chances = own * (1 - share) + (1 - own) * share / (policy.n_actions - 1)
    actions = draw(chances, generator)
    return (x.view(view.present.shape) for x in (actions, chances.gather(1, actions[:, None])))


def _played(task, seed, policy, kind, first, steps, episodes=1):
    """Today's rule for the `first` steps, and then the policy."""
    habit, chances = task.logging_policy("medium"), []

    def act(view, generator):
        if view.step < first:
            chances.append(torch.full(view.present.shape, torch.nan))
            return habit(view, generator)
        actions, chance = (
            kind(policy, view, generator) if kind else _uniform(policy, view, generator, 0)
        )
        chances.append(chance.float())
        return actions

    task.horizon = steps
    log = task.rollout(act, episodes, derive_seed(seed, "log"))
    return log.but(propensities=torch.stack(chances, 1), ongoing=True)


def _needed(task, learner, log, first):
    """As a multiple of the first log; twice the longest if no verdict is right."""
    for times in LONGER:
        steps = round(first * (1 + times))
        arrays = (log.observations[:, : steps + 1], log.actions[:, :steps], log.rewards[:, :steps])
        part = Trajectories(
            *arrays, propensities=log.propensities[:, :steps], n_actions=log.n_actions, ongoing=True
        )
        policy = learner.fit(part, Monitor())
        verdict = cross_fit(learner, part, policy).verdict
        if verdict != "unknown":
            new, old = (
                _played(task, 0, policy, None, x, 200, 20).returns().mean() for x in (0, 200)
            )
            if (new > old) == (verdict == "better"):
                return times
    return 2 * LONGER[-1]


def table(runs):
    rows = [
        [
            "Task",
            "Logs",
            "Decisions, ours",
            "Uniform",
            "Cost of a decision, ours over uniform",
            "Total cost",
        ]
    ]
    ratios = []
    for name, found in runs.items():
        if not (found := [*filter(None, found)]):
            continue
        needed, costs = np.transpose(found, (2, 1, 0))
        totals = (needed * costs).mean(1)
        ratios.append(
            [
                *np.exp(np.log(needed).mean(1)),
                costs[0].mean() / costs[1].mean(),
                totals[0] / totals[1],
            ]
        )
        rows.append([name, str(len(found)), *(f"{x:.2f}" for x in ratios[-1])])
    return [*rows, ["**Mean**", "", *(f"**{x:.2f}**" for x in np.mean(ratios, 0))]]
