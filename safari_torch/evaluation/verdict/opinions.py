"""What a policy does and expects in each of a log's states."""

import torch
from torch import Tensor

from safari_torch.evaluation.verdict.panel import Panel, group_sums
from safari_torch.policies.network import NetworkPolicy
from safari_torch.policies.policy import Policy
from safari_torch.policies.team import TeamPolicy
from safari_torch.runtime.memory import blocks, by_blocks


class Opinions:
    """Tables over the (S + 1) · E teams and their W slots.

    Attributes:
        chances: `[teams, W, actions]`.
        values: `[teams, W, 1]`, by the policy's own Q̂.
        expected: The gain by that Q̂, in the log's units, if it comes from a posterior.
        features: `[teams, W, actions, 3]`: an action's chance, and its advantage by that Q̂, plain
            and bounded. The judge fits their weights itself.
    """

    def __init__(self, policy: Policy, panel: Panel) -> None:
        self.policy, self.panel = policy, panel
        chances, q = self._ask()
        q = q.nan_to_num(neginf=torch.nan)
        self.chances, values = chances.float(), (chances * q).nansum(-1, keepdim=True)
        advantages = (q - values).nan_to_num(0).float()
        taken = advantages.flatten(0, 1)[panel.slot, panel.action]
        squares, self.expected = taken.square(), None
        if isinstance(policy, TeamPolicy):
            self.expected = -float(panel.weights @ taken.double())
        plain = (advantages / squares.mean().sqrt()).nan_to_num(0).clamp(-30, 30)
        bounded = (advantages / self._by_step(squares).sqrt()).nan_to_num(0).tanh()
        self.features = torch.stack([self.chances, plain, bounded], -1)
        values = values - self._by_step(values.flatten()[panel.slot])
        self.values = (values / values.flatten()[panel.slot].std()).nan_to_num(0).float()
        self.shown = self._shown()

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

    def _ask(self) -> tuple[Tensor, Tensor]:
        policy, log, experience = self.policy, self.panel.log, self.panel.experience
        frames, episodes, width = experience.counts.shape
        counts, legal = experience.counts.flatten(0, 1), experience.legal.flatten(0, 1)
        states = experience.states(log).flatten(0, 1).double().where(counts[..., None] > 0, 0)
        found = counts.new_zeros(2, *legal.shape, dtype=torch.float64)
        teams = (counts.sum(1) > 0).nonzero()[:, 0]
        steps = (teams // episodes).clamp_max((policy.deadline or frames) - 1)
        steps *= policy.horizon is not None
        for step in steps.unique().tolist():
            if isinstance(policy, TeamPolicy | NetworkPolicy):  # These take a slot's head count.
                for at in blocks(teams[steps == step], max(1, width // 4)):
                    decision = policy.decide(states[at], step, counts[at], legal[at])
                    chances = decision.chances
                    if chances is None:
                        chances = torch.zeros_like(decision.q).scatter_(
                            1, decision.action[:, None], 1
                        )
                    found[:, at] = torch.stack([chances, decision.q]).unflatten(1, (-1, width))
                continue
            for at in blocks(teams[steps == step], log.n_agents):
                place = at % episodes, at // episodes
                allowed = log.legal[place] | ~log.legal[place].any(-1, keepdim=True)
                advice = policy.advise(
                    log.observations[place], step, present=log.present[place], legal=allowed
                )
                agents = experience.agents.flatten(0, 1)[at, :, None]
                found[:, at] = torch.stack([x.take_along_dim(agents, 1) for x in advice[:2]])
        return found[0], found[1].where(legal, -torch.inf)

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
