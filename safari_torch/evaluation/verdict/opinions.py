"""What a policy does and expects in each of a log's states."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from safari_torch.evaluation.verdict.panel import Panel, group_sums
from safari_torch.policies.policy import Policy
from safari_torch.policies.team import TeamPlan, TeamPolicy
from safari_torch.runtime.memory import by_blocks


class Opinions(ABC):
    """Tables over the (S + 1) · E teams and their W slots.

    An action's code is one-hot for a label. For amounts it is signed, and sums to 1 too.

    Attributes:
        chances: `[teams, W, terms]`, the mean code of the policy's action.
        logged: `[N, terms]`, the code of each row's action.
        taken: `[S · E, W, terms]`, the summed codes of all logged actions.
        values: `[teams, W, 1]`, by the policy's own Q̂.
        expected: The gain by that Q̂, in the log's units, if it comes from a posterior.
        features: `[teams, W, terms, 3]`: times a code, the action's chance or nearness to the
            policy's, and its advantage by that Q̂, plain and bounded. The judge fits their weights.
        unseen: The share of the policy's choices that the log hardly ever shows.
        rationed: Under a budget, the `Rationed` behind the chances.
    """

    chances: Tensor
    logged: Tensor
    taken: Tensor
    features: Tensor
    unseen: float
    rationed: Any = None

    def __init__(self, policy: Policy, panel: Panel, values: Tensor, advantages: Tensor) -> None:
        """`advantages` `[N]` are those of the rows' actions."""
        self.policy, self.panel, self.squares = policy, panel, advantages.square()
        self.expected = None
        if isinstance(policy, TeamPlan):
            self.expected = -float(panel.weights @ advantages.double())
        values = values - self._by_step(values.flatten()[panel.slot])
        self.values = (values / values.flatten()[panel.slot].std()).nan_to_num(0).float()
        self.shown = self._shown()

    @abstractmethod
    def blind(self) -> Tensor:
        """`[N, terms]`: the mean code of an action from the log's plain mix."""

    @abstractmethod
    def moved(self, codes: Tensor) -> Tensor:
        """The part of `codes` `[..., terms]` by which agents may affect each other."""

    def _scaled(self, advantages: Tensor) -> list[Tensor]:
        """`[teams, W, ·]`, plain and bounded."""
        return [
            (advantages / self.squares.mean().sqrt()).nan_to_num(0).clamp(-30, 30),
            (advantages / self._by_step(self.squares).sqrt()).nan_to_num(0).tanh(),
        ]

    def crowding(self, shares: Tensor) -> Tensor:
        """`[teams, 0 or 1]`: what the policy takes the teams' `shares` to cost, if anything."""
        if self.shown is None:
            return shares[:, 0, :0]
        assert isinstance(self.policy, TeamPolicy) and self.policy.crowding  # noqa: PT018
        embeddings = (self.shown[: len(shares)].mT @ shares).split(self.panel.episodes)
        steps = torch.arange(len(embeddings), device=shares.device)[:, None]
        costs = [self.policy.crowding(*both)[0] for both in zip(embeddings, steps, strict=True)]
        return torch.cat(costs)[:, None]

    def _by_step(self, values: Tensor) -> Tensor:
        """`[teams, 1, 1]`: the mean of the rows' `values`, at each step of an episodic log."""
        panel = self.panel
        steps = panel.rows.step * panel.is_episodic
        means = group_sums(values, steps) / steps.bincount().clamp_min(1)
        frames = torch.arange(panel.steps + 1, device=steps.device).clamp_max(len(means) - 1)
        return means[frames].repeat_interleave(panel.episodes)[:, None, None]

    def _shown(self) -> Tensor | None:
        policy, experience = self.policy, self.panel.experience
        if not isinstance(policy, TeamPolicy) or not policy.crowding or not self.panel.sees_teams:
            return None
        seeing, columns = policy.representation, policy.crowding.columns

        def shown(states: Tensor, counts: Tensor) -> list[Tensor]:
            inputs = seeing.encoder(states, counts)[0]
            features = seeing.features(seeing.encoder.embedding, inputs, seeing.trunk(inputs))
            return [features[..., columns]]

        states, counts = experience.states(self.panel.log), experience.counts
        return by_blocks(shown, states.flatten(0, 1), counts.flatten(0, 1), width=counts.shape[2])[
            0
        ]


def teams_by_step(policy: Policy, panel: Panel) -> Iterator[tuple[int, Tensor]]:
    """Each step that the policy tells apart, and the teams that it is asked about there."""
    frames, episodes, _ = panel.experience.counts.shape
    teams = (panel.experience.counts.flatten(0, 1).sum(1) > 0).nonzero()[:, 0]
    steps = (teams // episodes).clamp_max((policy.deadline or frames) - 1)
    steps *= policy.horizon is not None
    for step in steps.unique().tolist():
        yield step, teams[steps == step]
