"""A budget against the log: one that cannot be met, and one that may be missing."""

import torch

from safari_torch.data.labels import Labels
from safari_torch.data.trajectories import Trajectories
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.planners import LabelPlanner
from safari_torch.learners.safari.planning import Row
from safari_torch.policies.budgets import Budget
from safari_torch.policies.serving import Wishes
from safari_torch.runtime.memory import blocks
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import stream


def check_budget(budget: Budget | None, log: Trajectories) -> None:
    """Refuse, before any training, a budget that leaves a logged agent no action."""
    if budget is None or log.is_one_by_one:
        return
    for teams in blocks(log.active.nonzero(), max(1, log.n_agents // 16)):
        acted, legal = (table[teams.unbind(1)] for table in (log.acted, log.legal))
        uses = budget.uses(legal.new_zeros((), dtype=torch.float64))
        if (legal[..., uses.sum(0) == 0].any(-1) | ~acted).all():
            continue
        cheapest = (-uses.sum(0)).where(legal & acted[..., None], -torch.inf)
        Wishes(budget, cheapest, acted, None).draw(stream(0, "ties"))  # It raises the error.


def note_overuse(planner: LabelPlanner, plan: Row, labels: Labels, monitor: Monitor) -> None:
    """Say so if the plan gives a free action to far more agents than the log ever did."""
    experience = planner.experience
    counts = experience.counts
    logged = experience.by_slot(experience.acted.float()).sum(2)
    heads = logged.sum(-1, True)
    most, wanted = logged.amax((0, 1)), 0 * logged[0, 0]
    for step, frames, row in planner.own_steps(plan):
        chosen = planner.choices(row, step, frames).view(*counts[frames].shape, -1)
        teams = (chosen * counts[frames][..., None]).sum(2) * (heads[frames] > 0)
        wanted = wanted.maximum(teams.sum((0, 1)) / (heads[frames] > 0).sum().clamp_min(1))
    if planner.budget is not None:
        wanted = wanted * (planner.budget.uses(wanted).sum(0) == 0)
    # The log's usual action is what the others get when those are limited.
    wanted[logged.sum((0, 1)).argmax()] = 0
    for action in (wanted > CONSTANTS.overuse * most + 1).nonzero()[:, 0].tolist():
        name = labels.actions[action]
        monitor.note(
            f"The policy gives {name!r} to about {wanted[action]:.0f} agents at one step, "
            f"and the log never gave it to more than {most[action]:.0f}. If there is a limit, set "
            f"'algo.budget={{{name}:{most[action]:.0f}}}', or budget= in Python."
        )
