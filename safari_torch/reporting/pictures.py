"""Pictures of a policy at work."""

import io
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.envs import Fleet, Navigation, Simulator
from safari_torch.envs.actors import View, follow
from safari_torch.envs.navigation import RADIUS, World
from safari_torch.policies.policy import Policy
from safari_torch.runtime.seeding import derive_seed

SIZE, SMOOTHING = 360, 2
BLUE, ORANGE, GREY = "#2a6fbb", "#e08214", "#555555"
EPISODES, MOST_STEPS = 5, 200


def draw_policy(
    policy: Policy, simulator: Simulator | None, log: Trajectories | None, seed: int
) -> list[Image.Image]:
    """A film of one episode on a map; for other tasks, one chart of the actions by step."""
    seed = derive_seed(seed, "picture")
    if isinstance(simulator, Navigation | Fleet):
        return _film(policy, simulator, seed)
    if simulator is None:
        assert log is not None
        log = log[:EPISODES]
        return [_chart(policy, log, "on the logged states")]
    return [_chart(policy, simulator.rollout(follow(policy), EPISODES, seed), "when played")]


def _film(policy: Policy, task: Navigation | Fleet, seed: int) -> list[Image.Image]:
    frames, play = [], follow(policy)

    def record(view: View, generator: torch.Generator) -> Tensor:
        actions = play(view, generator)
        image = Image.new("RGB", (SIZE * SMOOTHING,) * 2, "white")
        pen = ImageDraw.Draw(image)
        if isinstance(task, Fleet):
            _draw_fleet(pen, task, view, actions)
        else:
            _draw_navigation(pen, view.state, 1.15 * task.half_width + RADIUS)
        pen.text((12, 8), f"step {view.step}", fill=GREY, font_size=14 * SMOOTHING)
        frames.append(image.reduce(SMOOTHING))
        return actions

    task.rollout(record, 1, seed)
    return frames


def _draw_fleet(pen: ImageDraw.ImageDraw, task: Fleet, view: View, actions: Tensor) -> None:
    """Discs are the vehicles after moving, rings the demand, and lines the moves."""
    size, zones = SIZE * SMOOTHING, task.leads_to[view.state, actions]
    places = (size * (0.05 + 0.9 * task.places)).tolist()
    trips, counts = torch.stack([view.state[0], zones[0]], 1).unique(dim=0, return_counts=True)
    for (start, end), count in zip(trips.tolist(), counts.tolist(), strict=True):
        pen.line([*places[start], *places[end]], "#bbbbbb", 2 + 100 * count // task.n_agents)
    scale = 0.45 * size * float(torch.pdist(task.places).min() / task.demand.max().sqrt())
    radii = scale * torch.stack([task.shares(zones)[0], task.demand[view.step]], 1).sqrt()
    for place, (vehicles, demand) in zip(places, radii.tolist(), strict=True):
        pen.circle(place, vehicles, fill=BLUE)
        pen.circle(place, demand, outline=ORANGE, width=2 * SMOOTHING)


def _draw_navigation(pen: ImageDraw.ImageDraw, world: World, half_width: float) -> None:
    size = SIZE * SMOOTHING
    scale = size / (2 * half_width)
    for points, radius, colour in (
        (world.positions, RADIUS, BLUE),
        (world.landmarks, 0.06, ORANGE),
    ):
        for x, y in points[0].tolist():
            pen.circle((size / 2 + scale * x, size / 2 - scale * y), scale * radius, fill=colour)


def _chart(policy: Policy, log: Trajectories, where: str) -> Image.Image:
    from safari_torch.reporting import charts  # Slow to import.

    policy, log = policy.on(log)
    last = min(policy.horizon or log.n_steps, log.longest_episode)
    steps = range(0, last, -(-last // MOST_STEPS))
    if log.has_amounts:
        chosen = (policy.act(log.observations[:, x], x, present=log.acted[:, x]) for x in steps)
        means = torch.stack([amounts.nanmean((0, 1)) for amounts in chosen], 1).cpu()

        def lines(*panels: Any) -> None:
            for axes, name, mean in zip(panels, log.labels.actions, means, strict=False):
                axes.plot(steps, mean, "o-", markersize=3)
                axes.set(xlabel="step", title=f"Mean {charts.short(name)} {where}")

        panels = min(len(means), charts.MOST_AMOUNTS)
        return Image.open(io.BytesIO(charts.render(lines, "png", panels, 3.2)))
    totals = [
        policy.probabilities(
            log.observations[:, step], step, present=log.acted[:, step], legal=log.legal[:, step]
        ).sum((0, 1))
        for step in steps
    ]
    shares = torch.nn.functional.normalize(torch.stack(totals, 1), p=1, dim=0).cpu()

    def draw(axes: Any) -> None:
        charts.stack(axes, steps, shares.T, "step", f"The policy's actions {where}")
        charts.name_actions(axes, policy.labels.actions)

    return Image.open(io.BytesIO(charts.render(draw, "png", height=3.2)))
