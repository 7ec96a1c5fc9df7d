"""Deciding whether to split, and finding the split."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.learners.monitor import Monitor
from safari_torch.learners.split.census import Census
from safari_torch.learners.split.curvature import curvature
from safari_torch.learners.split.model import TeamModel
from safari_torch.learners.split.rollouts import asking, play, starts, value
from safari_torch.learners.split.splitter import Splitter
from safari_torch.learners.team.experience import Experience, Kept
from safari_torch.learners.team.planning import Plan, Planner
from safari_torch.learners.team.policy import TeamPolicy
from safari_torch.networks.training import Schedule, train
from safari_torch.seeding import stream

FEWEST_TEAMS, TEAMS_PER_PAIR, MOST_PAIRS = 40, 5, 1024
UPDATES, FEWEST_UPDATES, RATE, BATCH, WINDOW = 400, 100, 3e-2, 64, 24
# Crowding is looked into if it may cost this share of what the greedy policy expects to gain.
WORTH_A_LOOK = 0.3
# Or if the agents' terms miss this share of the spread of the team's reward.
MISFIT = 0.15
# Where crowding shows, the team model may err this much more than the additive one, plus this
# share of the spread. Elsewhere it must do better.
WORSE_FIT, SLACK, BETTER_FIT = 1.1, 0.01, 0.85
# A split must beat the greedy policy by this share of the latter's gain over the log.
WORTH_SPLITTING = 0.05


class Split(NamedTuple):
    splitter: Splitter
    model: TeamModel


def find_split(
    experience: Experience,
    kept: Kept,
    planner: Planner,
    plan: Plan,
    greedy: TeamPolicy,
    effort: float,
    seed: int,
    monitor: Monitor,
) -> Split | None:
    """A stochastic policy, if its pessimistic value beats the greedy policy's plain one.

    The planner holds the `kept` rows of `experience`.
    """
    part, moves = planner.experience, planner.experience.moves
    # A model of the shares cannot follow a reward that something hidden drives, but with few
    # states what looks hidden may be crowding.
    hidden = planner.credit.persistence and not experience.merged
    if hidden or experience.head_count < 2 or int(experience.teams.active.sum()) < FEWEST_TEAMS:
        return None
    fresh = partial(stream, seed, "split", moves.team.device)
    generator = fresh()
    census = Census(experience, generator)
    most = min(MOST_PAIRS, len(census.rows) / TEAMS_PER_PAIR)
    if not census.directions.numel() or census.shares[0].numel() > most:
        return None
    belief = planner.belief(plan, torch.arange(len(part.states), device=moves.team.device))
    actions = greedy.head(belief).action[moves.source]
    gains = belief.mean[moves.source, actions] - belief.mean[moves.source, moves.action]
    gain = float(part.team_sums(gains)[part.teams.active].mean())
    bend = curvature(census, census.embed(kept.moves, actions), gain)
    crowded, noise = (
        bend.marked or bend.loss > WORTH_A_LOOK * abs(gain),
        float(planner.gains.team_noise),
    )
    misfit = noise > MISFIT * census.reward_spread or planner.credit.persistence
    if not crowded and not (misfit and census.size > 1):
        return None
    model = TeamModel(census, effort, generator, monitor)
    if model.noise > (
        WORSE_FIT * noise + SLACK * census.reward_spread if crowded else BETTER_FIT * noise
    ):
        return None

    splitter = _optimise(model, greedy.head.beta, effort, generator, monitor)
    split, doubt = value(model, partial(_chances, model, splitter), 4 * BATCH, fresh())
    plain = value(model, asking(model, greedy, greedy.scaling), BATCH, fresh())[0]
    plain -= experience.n_steps * bend.unseen
    logged = experience.n_steps * float(census.reward.mean())
    pays = split - greedy.head.beta * doubt > plain + WORTH_SPLITTING * abs(plain - logged)
    return Split(splitter, model) if pays else None


def _chances(model: TeamModel, splitter: Splitter, state: Tensor, steps: Tensor) -> Tensor:
    return splitter.logits(state, steps).where(model.census.legal[steps], -1e4).softmax(-1)


def _optimise(
    model: TeamModel, beta: float, effort: float, generator: torch.Generator, monitor: Monitor
) -> Splitter:
    """Ascend `Σ_h r̃ - β·Γ` through the model, a window of steps at a time."""
    horizon = model.census.experience.horizon
    last, state, step = horizon or 4 * WINDOW, starts(model, BATCH, generator), 0

    def loss(splitter: Splitter, _: Splitter) -> Tensor:
        nonlocal state, step
        end = min(last, step + WINDOW - cuts.pop() * (step == 0 and last > WINDOW))
        played = play(model, partial(_chances, model, splitter), state, range(step, end), generator)
        step, state = end % last, played.state.detach()
        state = state if step else starts(model, BATCH, generator)
        return (beta * played.doubt - played.reward) / max(model.census.reward_spread, 1e-6)

    updates = max(FEWEST_UPDATES, round(min(effort, 1) ** 0.5 * UPDATES))
    # Windows end at random steps, so that no step is always short-sighted.
    cuts = torch.randint(WINDOW, (updates,), generator=generator, device=generator.device).tolist()
    schedule = Schedule("split", updates, RATE, 0.0, at_least=updates)
    splitter = Splitter.new(model.census, generator)
    return train(splitter, loss, lambda _: 0.0, schedule, monitor)
