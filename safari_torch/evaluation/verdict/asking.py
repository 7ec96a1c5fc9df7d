"""Asking a policy about a log's states, for labels and for amounts."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.embeddings.amounts import as_mixture
from safari_torch.evaluation.verdict.opinions import Opinions, teams_by_step
from safari_torch.evaluation.verdict.panel import Panel
from safari_torch.evaluation.verdict.populations import populations
from safari_torch.evaluation.verdict.rationed import Rationed
from safari_torch.policies.amounts import AmountPolicy
from safari_torch.policies.network import NetworkPolicy
from safari_torch.policies.policy import Policy
from safari_torch.policies.team import TeamPolicy
from safari_torch.runtime.memory import blocks

FAR = 1.1  # For a scaled amount


def ask(policy: Policy, panel: Panel) -> Opinions:
    if isinstance(policy, AmountPolicy):
        return AmountOpinions(policy, panel)
    return LabelOpinions(policy, panel, Rationed.of(policy, panel) if policy.budget else None)


class LabelOpinions(Opinions):
    def __init__(self, policy: Policy, panel: Panel, rationed: Rationed | None = None) -> None:
        experience, self.rationed = panel.experience, rationed
        chances, q = rationed.chances_and_q() if rationed else _chances_and_q(policy, panel)
        q = q.where(experience.legal.flatten(0, 1) & q.isfinite(), torch.nan)
        self.chances, values = chances.float(), (chances * q).nansum(-1, keepdim=True)
        advantages = (q - values).nan_to_num(0).float()
        super().__init__(policy, panel, values, advantages.flatten(0, 1)[panel.slot, panel.action])
        self.features = torch.stack([self.chances, *self._scaled(advantages)], -1)
        self.logged = one_hot(panel.action, experience.n_actions).float()
        self.taken = experience.by_cell(experience.acted.float()).flatten(0, 1)
        chosen = self.chances.flatten(0, 1)[panel.slot]
        self.unseen = float(chosen[:, self.logged.sum(0) < 2].sum(1).mean())

    def blind(self) -> Tensor:
        mix = self.logged.sum(0) * self.panel.experience.legal.flatten(0, 2)[self.panel.slot]
        return mix / mix.sum(-1, True).clamp_min(1)

    def moved(self, codes: Tensor) -> Tensor:
        return codes


class AmountOpinions(Opinions):
    """The features are the code's last three terms, as they are not linear in the kernel's."""

    def __init__(self, policy: AmountPolicy, panel: Panel) -> None:
        experience = panel.experience
        assert panel.study.amounts is not None and experience.amounts is not None  # noqa: PT018
        scale, kernel = panel.study.amounts
        amounts, values, q = _amounts_and_q(policy, panel)
        advantages, chosen = (q - values).float(), scale(amounts)
        super().__init__(policy, panel, values, advantages.flatten()[panel.slot])
        self.unseen = float((chosen.flatten(0, 1)[panel.slot].abs() > FAR).any(1).float().mean())
        chosen, logged = chosen.clamp(-FAR, FAR), experience.amounts.flatten(0, 1)
        apart = (logged - chosen[: len(logged)]) * kernel.share_slopes
        own = [part[: len(logged)] for part in self._scaled(advantages)]
        nearness = (-2 * apart.square().mean(-1, True)).exp()
        codes = as_mixture(torch.cat([kernel(logged), nearness, *own], -1))
        self.logged = codes.flatten(0, 1)[panel.slot]
        self.taken = codes * experience.by_slot(experience.acted.float()).flatten(0, 1)
        self.chances = as_mixture(pad(pad(kernel(chosen), (0, 1), value=1.0), (0, 2)))
        last = torch.eye(codes.shape[-1], device=codes.device)[:, -3:]
        self.features = last.expand(*self.chances.shape, 3)

    def blind(self) -> Tensor:
        return self.logged.mean(0).expand_as(self.logged)

    def moved(self, codes: Tensor) -> Tensor:
        return codes[..., 1 : 1 + self.policy.n_actions] / 2


def _chances_and_q(policy: Policy, panel: Panel) -> Tensor:
    """`[2, teams, W, actions]`."""
    log, experience = panel.log, panel.experience
    _, episodes, width = experience.counts.shape
    counts, legal = experience.counts.flatten(0, 1), experience.legal.flatten(0, 1)
    states = experience.states(log).flatten(0, 1).double().where(counts[..., None] > 0, 0)
    found = counts.new_zeros(2, *legal.shape, dtype=torch.float64)
    for step, teams in teams_by_step(policy, panel):
        if isinstance(policy, TeamPolicy | NetworkPolicy):  # These take a slot's head count.
            for at in blocks(teams, max(1, width // 4)):
                decision = policy.decide(states[at], step, counts[at], legal[at])
                chances = decision.chances
                if chances is None:
                    chances = torch.zeros_like(decision.q).scatter_(1, decision.action[:, None], 1)
                found[:, at] = torch.stack([chances, decision.q]).unflatten(1, (-1, width))
            continue
        for at in blocks(teams, log.n_agents):
            place = at % episodes, at // episodes
            seen, present, allowed = populations(policy, log, place, log.present[place])
            advice = policy.advise(seen, step, present=present, legal=allowed)
            agents = experience.agents.flatten(0, 1)[at, :, None]
            found[:, at] = torch.stack([x.take_along_dim(agents, 1) for x in advice[:2]])
    return found


def _amounts_and_q(policy: AmountPolicy, panel: Panel) -> tuple[Tensor, ...]:
    """The policy's amounts `[teams, W, k]`, their Q̂ and that of the logged ones `[teams, W, 1]`."""
    log, agents = panel.log, panel.experience.agents.flatten(0, 1)
    found = agents.new_zeros(*agents.shape, log.n_actions + 2, dtype=torch.float64)
    for step, teams in teams_by_step(policy, panel):
        for at in blocks(teams, log.n_agents):
            episodes, frames = at % panel.episodes, at // panel.episodes
            states, present = log.observations[episodes, frames], log.present[episodes, frames]
            own = policy.advise(states, step, present=present)
            logged = log.actions[episodes, frames.clamp_max(log.n_steps - 1)]
            logged = own.actions.where(logged.isnan(), logged)
            other = policy.advise(states, step, actions=logged, present=present)
            # Γ leaps at the edge of the support, which says nothing of what those rows earned.
            q = other.q + other.uncertainty - own.uncertainty
            figures = torch.cat([own.actions, own.q[..., None], q[..., None]], -1).nan_to_num(0)
            found[at] = figures.take_along_dim(agents[at, :, None], 1)
    return found.tensor_split([-2, -1], -1)
