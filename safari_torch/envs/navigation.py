"""Cooperative navigation, the paper's task: n agents spread out to cover n landmarks."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn.functional import pad, softplus

from safari_torch.embeddings.neighbours import nearest, nearest_others, take
from safari_torch.envs.actors import Actor, View
from safari_torch.envs.task import Task
from safari_torch.runtime.errors import require

PAPER_HALF_WIDTHS = {15: 2.2, 30: 3.0, 100: 5.0}
LANDMARK_SPACING = 0.675
FORCES = ((0.0, 0.0), (-5.0, 0.0), (5.0, 0.0), (0.0, -5.0), (0.0, 5.0))
TIME_STEP, MOMENTUM = 0.1, 0.75
RADIUS, STIFFNESS, MARGIN = 0.15, 100.0, 0.001
# The contact force is below 1e-9 beyond this distance.
CONTACT_REACH = 2 * RADIUS + 20 * MARGIN
SEEN_LANDMARKS, SEEN_AGENTS = 3, 2
REPLAN_EVERY, LOOKAHEAD = 5, 0.25
# The controller's matching takes cubic time: seconds for each plan at this size.
MOST_ASSIGNED = 4000


class World(NamedTuple):
    """Each field is `[episodes, agents, 2]`."""

    positions: Tensor
    velocities: Tensor
    landmarks: Tensor


class Navigation(Task[World]):
    """Agents push themselves along the axes; the team pays for landmarks left uncovered.

    A step is `v ← 0.75·v + 0.1·force`, then `x ← x + 0.1·v`, and the team's reward is
    `-Σ_landmarks min_agents |landmark - x|`. An agent observes its velocity and position, and
    the offsets to its 3 nearest landmarks and 2 nearest agents (zeros where there are fewer).

    Args:
        collision_penalty: Subtracted from the reward for each touching pair.
        force_noise: Standard deviation of Gaussian noise on each force.
    """

    n_actions, n_features = len(FORCES), 4 + 2 * (SEEN_LANDMARKS + SEEN_AGENTS)

    def __init__(
        self,
        n_agents: int = 15,
        horizon: int = 50,
        collision_penalty: float = 0.0,
        force_noise: float = 0.0,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(n_agents, horizon, device)
        require(0 <= force_noise < math.inf, f"force_noise must be 0 or more, not {force_noise}")
        self.collision_penalty, self.force_noise = collision_penalty, force_noise
        self.half_width = PAPER_HALF_WIDTHS.get(n_agents, 0.5 * math.sqrt(n_agents))
        self.forces = torch.tensor(FORCES, dtype=torch.float32, device=self.device)

    def reset(self, episodes: int, generator: torch.Generator) -> World:
        positions = self._scatter(episodes, self.n_agents, generator)
        landmarks = self._scatter(episodes, self.n_agents, generator)
        for index in range(1, self.n_agents):
            waiting = torch.arange(episodes, device=self.device)
            while len(waiting):
                offers = self._scatter(len(waiting), 8, generator)
                clear = torch.cdist(offers, landmarks[waiting, :index]).amin(-1) >= LANDMARK_SPACING
                found, first = clear.max(-1)
                landmarks[waiting[found], index] = offers[found, first[found]]
                waiting = waiting[~found]
        return World(positions, torch.zeros_like(positions), landmarks)

    def observe(self, state: World) -> Tensor:
        positions, velocities, landmarks = state
        seen = nearest(positions, landmarks, min(SEEN_LANDMARKS, self.n_agents))
        to_landmarks = (take(landmarks, seen) - positions[:, :, None]).flatten(2)
        to_agents = self._offsets_to_others(positions, SEEN_AGENTS).flatten(2)
        return torch.cat(
            [
                velocities,
                positions,
                pad(to_landmarks, (0, 2 * SEEN_LANDMARKS - to_landmarks.shape[-1])),
                pad(to_agents, (0, 2 * SEEN_AGENTS - to_agents.shape[-1])),
            ],
            -1,
        )

    def step(
        self, state: World, actions: Tensor, step: int, generator: torch.Generator
    ) -> tuple[World, Tensor]:
        positions, velocities, landmarks = state
        offsets = self._offsets_in_reach(positions)
        distances = offsets.norm(dim=-1, keepdim=True)
        push = STIFFNESS * MARGIN * softplus((2 * RADIUS - distances) / MARGIN)
        forces = self.forces[actions] - (push * offsets / distances.clamp_min(1e-12)).sum(2)
        if self.force_noise:
            forces += self.force_noise * torch.empty_like(forces).normal_(generator=generator)
        velocities = MOMENTUM * velocities + TIME_STEP * forces
        positions = positions + TIME_STEP * velocities
        closest = take(positions, nearest(landmarks, positions, 1))[:, :, 0]
        rewards = -(landmarks - closest).norm(dim=-1).sum(-1)
        if self.collision_penalty:
            touching = self._offsets_in_reach(positions).norm(dim=-1) < 2 * RADIUS
            rewards -= self.collision_penalty * touching.sum((1, 2)) / 2
        return World(positions, velocities, landmarks), rewards

    def reference(self) -> Actor | None:
        return AssignmentController(self.forces) if self.n_agents <= MOST_ASSIGNED else None

    def _scatter(self, episodes: int, count: int, generator: torch.Generator) -> Tensor:
        return (2 * self.uniform(generator, episodes, count, 2) - 1) * self.half_width

    def _offsets_to_others(self, positions: Tensor, count: int) -> Tensor:
        others = nearest_others(positions, min(count, self.n_agents - 1))
        return take(positions, others) - positions[:, :, None]

    def _offsets_in_reach(self, positions: Tensor) -> Tensor:
        """Offsets to enough neighbours that no contact is missed."""
        # A GPU would rather take everyone than wait for the host to check.
        count = 5 if self.device.type == "cpu" else 128
        while True:
            offsets = self._offsets_to_others(positions, count)
            if count >= self.n_agents - 1 or offsets[:, :, -1].norm(dim=-1).min() > CONTACT_REACH:
                return offsets
            count *= 4


class AssignmentController:
    """Matches agents to landmarks by least total squared distance, and steers each to its own."""

    def __init__(self, forces: Tensor) -> None:
        self.forces = forces

    def __call__(self, view: View, generator: torch.Generator) -> Tensor:
        positions, velocities, landmarks = view.state
        if view.step % REPLAN_EVERY == 0:
            pairs = zip(positions.cpu().numpy(), landmarks.cpu().numpy(), strict=True)
            found = [linear_sum_assignment(cdist(*pair, "sqeuclidean"))[1] for pair in pairs]
            matches = torch.from_numpy(np.stack(found))
            self.targets = take(landmarks, matches.to(landmarks.device)[..., None])
        next_velocities = MOMENTUM * velocities[:, :, None] + TIME_STEP * self.forces
        misses = LOOKAHEAD * next_velocities - (self.targets - positions[:, :, None])
        return misses.square().sum(-1).argmin(-1)
