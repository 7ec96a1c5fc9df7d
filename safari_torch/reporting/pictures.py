"""Pictures of a policy at work."""

import io
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.envs import Navigation, Simulator
from safari_torch.envs.actors import View, follow
from safari_torch.envs.navigation import RADIUS, World
from safari_torch.learners.policy import Policy
from safari_torch.seeding import derive_seed

SIZE, SMOOTHING = 360, 2
BLUE, ORANGE, GREY = "#2a6fbb", "#e08214", "#555555"
EPISODES, MOST_STEPS = 5, 200


def draw_policy(
    policy: Policy, simulator: Simulator | None, log: Trajectories, seed: int
) -> list[Image.Image]:
    """A film of one navigation episode; for other tasks, one chart of the actions by step."""
    seed = derive_seed(seed, "picture")
    if isinstance(simulator, Navigation):
        return _film(policy, simulator, seed)
    if simulator is None:
        log = log[:EPISODES]
        return [_chart(policy, log, "on the logged states")]
    return [_chart(policy, simulator.rollout(follow(policy), EPISODES, seed), "when played")]


def _film(policy: Policy, task: Navigation, seed: int) -> list[Image.Image]:
    frames, play = [], follow(policy)

    def record(view: View, generator: torch.Generator) -> Tensor:
        frames.append(_frame(view.state, 1.15 * task.half_width + RADIUS, view.step))
        return play(view, generator)

    task.rollout(record, 1, seed)
    return frames


def _frame(world: World, half_width: float, step: int) -> Image.Image:
    size = SIZE * SMOOTHING
    image = Image.new("RGB", (size, size), "white")
    pen, scale = ImageDraw.Draw(image), size / (2 * half_width)
    for points, radius, colour in (
        (world.positions, RADIUS, BLUE),
        (world.landmarks, 0.06, ORANGE),
    ):
        for x, y in points[0].tolist():
            pen.circle((size / 2 + scale * x, size / 2 - scale * y), scale * radius, fill=colour)
    pen.text((12, 8), f"step {step}", fill=GREY, font_size=14 * SMOOTHING)
    return image.reduce(SMOOTHING)


def _chart(policy: Policy, log: Trajectories, where: str) -> Image.Image:
    from safari_torch.reporting import charts  # Slow to import.

    last = min(policy.horizon or log.n_steps, log.longest_episode)
    steps = range(0, last, -(-last // MOST_STEPS))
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
