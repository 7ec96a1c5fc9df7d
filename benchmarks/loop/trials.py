"""Simulated trials on the exam's ongoing tasks: planned on a log, and read again and again."""

import sys

import numpy as np
import torch

from safari_torch.envs.actors import follow
from safari_torch.evaluation.estimate import judge
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import derive_seed
from safari_torch.trials.groups import POLICY, Groups, balanced, schedule
from safari_torch.trials.noise import survey
from safari_torch.trials.plan import plan_trial
from safari_torch.trials.reading import Trial

from estimates.kinds import true_gain
from exam import ours, pairs, tables
from exam.sitting import Sitting

SEEDS, TRIALS, READINGS = (1, 2, 3), 40, 20
PAIRS = [name for name, pair in pairs.PAIRS.items() if pair.is_table and "10,000" not in name]


def run(name, seed):
    """The plan is for the true gain. For no effect, both groups keep today's rule."""
    sitting = Sitting(pairs.PAIRS[name], seed)
    policy, log = ours.policy(sitting, "default"), sitting.log
    truth = true_gain(sitting, policy, None)
    judgement = judge(ours.made(sitting, "default"), log, policy, Monitor(), ())
    noise = survey(log, policy, judgement)
    plan = plan_trial(noise, truth)
    wins, false_wins = (
        np.array(list(_trials(sitting, policy, noise, plan, is_real))) for is_real in (True, False)
    )
    found = {
        "plan": plan,
        "wins": wins[:, 0],
        "false": false_wins[:, 0],
        "gains": wins[:, 1] / truth,
    }
    print(name, seed, plan, *(f"{found[x].mean():.2f}" for x in list(found)[1:]), file=sys.stderr)
    return found


def _trials(sitting, policy, noise, plan, is_real):
    """Whether each wins, and its gain. Each has a new population, and an earlier log of it."""
    logged, draws = sitting.log.n_steps, []
    task, random = _longer(sitting, logged + plan.steps), np.random.default_rng(sitting.seed)
    habit, masks = task.logging_policy(sitting.pair.log), []
    shared = policy.budget and policy.budget.as_shares(task.n_agents)
    actor = follow(policy.but(budget=shared))

    def act(view, generator):
        # Today's rule may have changed through the log, so each step takes it from any time.
        usual = habit(
            view._replace(step=int(random.integers(logged))) if view.step >= logged else view,
            generator,
        )
        if view.step == logged:
            draws.extend(
                _drawn(plan, *both, random)
                for both in zip(view.observations, view.present, strict=True)
            )
            keys = [*map(str, range(plan.steps if plan.unit == "periods" else task.n_agents))]
            masks.append(torch.from_numpy(np.stack([x.of(keys) == POLICY for x in draws])))
        if not is_real or (view.step < logged and policy.senses is None):
            return usual
        treated = view.present & False
        if view.step >= logged:
            treated = masks[0][:, view.step - logged, None] if plan.unit == "periods" else masks[0]
        own = actor(view._replace(present=view.present & treated) if shared else view, generator)
        return own.where(treated.view(*treated.shape, *[1] * (own.ndim - 2)), usual)

    played = task.rollout(act, TRIALS, derive_seed(sitting.seed, f"trials {is_real}"))
    ends = np.unique(np.linspace(plan.settle + 1, plan.steps, READINGS).round()).astype(int)
    for at, groups in enumerate(draws):
        log = played[at : at + 1].but(ongoing=True, links=None)
        earlier = survey(_steps(log, 0, logged), policy)["units"][plan.unit]
        figures = noise["units"][plan.unit] | {"levels": earlier.get("levels")}
        trial = Trial(plan, groups, noise | {"units": {plan.unit: figures}})
        results = [trial.read(_steps(log, logged, logged + end)) for end in ends]
        yield any(x.verdict == "better" for x in results), results[-1].gain


def _longer(sitting, steps):
    task = sitting.pair.make(sitting.seed)
    if isinstance(task, tables.Subscribers):  # They go on joining at the log's rate.
        lead, rate = task.horizon / 2, task.n_agents / 1.5 / task.horizon
        task.n_agents = round(rate * (lead + steps))
        task.joins = lambda shape: (task.uniform(*shape) * (lead + steps) - lead).relu().long()
    task.horizon = steps
    return task


def _drawn(plan, states, present, random):
    if plan.unit == "periods":
        groups = schedule(plan.size, plan.steps // plan.size, random)
        return Groups(("step",), {str(step): group for step, group in enumerate(groups)})
    seats = present.nonzero()[:, 0]
    groups = balanced(states[seats].double().numpy(), min(plan.size, len(seats)), random)
    return Groups(("agent",), dict(zip(map(str, seats.tolist()), groups, strict=True)))


def _steps(log, first, last):
    arrays = {name: x[:, first:last] for name, x in log.arrays().items() if name != "types"}
    return log.but(**arrays)


def table(runs):
    rows = [["Pair", "Unit", "Size", "Steps", "Planned power", "Wins", "False wins", "Gain found"]]
    everything = [one for found in runs.values() for one in found]
    for name, found in (runs | {"**All**": everything}).items():
        plans = [one["plan"] for one in found]
        sizes = (f"{np.median([getattr(x, key) for x in plans]):.0f}" for key in ("size", "steps"))
        shares = [np.mean([x.power for x in plans])]
        shares += [
            np.concatenate([one[key] for one in found]).mean() for key in ("wins", "false", "gains")
        ]
        rows.append(
            [name, "/".join(sorted({x.unit for x in plans})), *sizes, *(f"{x:.1%}" for x in shares)]
        )
    return rows
