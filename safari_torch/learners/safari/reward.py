"""The critic's model of the reward."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.critic import Critic
from safari_torch.learners.safari.experience import likeness
from safari_torch.learners.safari.regression import Fit


class Reward:
    """`r = w·x + levels + c · (what the last step left unexplained) + ε`.

    The agent's level, the period and the previous step explain rewards, but a policy never sees
    them. Where c, the `carry`, is above 0, what an action does to the team's reward lasts, so it
    counts again in later steps, less a refund for the part that does not last.
    """

    def __init__(self, critic: Critic, control_variate: bool) -> None:
        self.critic, experience = critic, critic.experience
        self.level = experience.rewards[experience.acted].mean()
        self.targets = ((experience.rewards - self.level) * experience.acted).float()
        direct = self._fit_agents()
        # Where agents can be compared, the previous reward would only stand in for the crowd, and
        # blur the slopes that amounts need.
        control_variate &= experience.amounts is None or critic.now.direct is None
        fit = self._fit_teams(direct, control_variate)
        if experience.amounts is not None:
            critic.weigh_teams(fit.unexplained)
            fit = self._fit_teams(direct, control_variate)
        if experience.propensities is not None:
            self.targets = critic.deconfounded(critic.now, self.targets, fit)
            fit = self._fit_teams(self._fit_agents(), control_variate)
        self.fit = fit
        steps = range(experience.horizon or 0)
        self.by_step = [critic.fit_step(critic.now, self.targets, fit, step) for step in steps]
        self.unexplained = torch.cat([one.unexplained for one in self.by_step or [fit]])

        count, active = len(critic.loads.kinds), experience.active
        parts = fit.extras.tensor_split([count, 2 * count, 2 * count + 1])
        self.costs, self.cost_refunds, carry, refund = parts
        # An episode's end cuts off what would have lasted.
        goes_on = float(active[1:].sum() / active[:-1].sum().clamp_min(1))
        self.carry = float(carry.clamp(-1, 1)) * min(1.0, goes_on)
        refund = critic.brief.collapse(refund[: critic.brief.size])
        self.refund = self._centred(pad(refund, (0, fit.total.shape[1] - refund.shape[1])))
        self.lasts = self._centred(fit.total - fit.direct)
        # The share of the actions' effects that lasts in something which the states do not show
        hidden = self._contrast(self.carry * self.lasts + self.refund) / self._contrast(fit.total)
        self.hidden = float(hidden.nan_to_num(0).clamp(0, 1))
        self.hides_much = min(self.hidden, self.carry) > 0.5

    def _fit_agents(self) -> Tensor:
        """The direct weights, in turn with each agent's lasting level."""
        now = self.critic.now
        for passes in (CONSTANTS.evidence_passes // 2, CONSTANTS.evidence_passes):
            direct = now.fit_within(self.targets, passes)
            if now.direct is not None:
                predicted = now.features @ now.design.collapse(direct).float().T
                now.within.allow_for_agents(self.targets - now.experience.of_moves(predicted))
        return direct

    def _fit_teams(self, direct: Tensor, control_variate: bool) -> Fit:
        critic, now, experience = self.critic, self.critic.now, self.critic.experience
        active, count = experience.active, len(critic.loads.kinds)
        follows = active & pad(active, (0, 0, 1, -1)) & control_variate

        def previous(terms: Tensor) -> Tensor:
            return pad(terms - terms[active].mean(0), (0, 0, 0, 0, 1, -1)) * follows[..., None]

        left = now.left_to_teams(self.targets, direct)[0].view(*active.shape, 1)
        moved = critic.brief.expand(now.taken.mT @ now.features[..., : len(critic.brief.kinds)])
        moved /= experience.head_count
        terms, kinds = critic.team_terms(previous(left), previous(moved))
        terms = torch.cat(
            [terms[..., :count], previous(critic.loads.values), terms[..., count:]], 2
        )
        # A first step has no previous one to subtract, so it is far noisier.
        weights = ((1 - likeness(left, previous(left))) ** 2).where(~follows, 1)
        now.compare_teams(terms, torch.cat([kinds[:count], kinds]), weights * critic.precisions)
        fit = now.fit_between(self.targets, direct, CONSTANTS.evidence_passes)
        # Whatever drifts through an episode can pose as a clock, unless steps may differ anyway.
        if (experience.horizon or 1) > 1 and now.allow_for_steps(fit.unexplained, moved):
            fit = now.fit_between(self.targets, direct, CONSTANTS.evidence_passes)
        return fit

    def _centred(self, weights: Tensor) -> Tensor:
        """Weights `[actions, D]` whose mean over the logged moves is 0."""
        mean = (weights * self._mean_move).sum()
        return weights - pad(mean[None], (0, weights.shape[1] - 1))

    @cached_property
    def _mean_move(self) -> Tensor:
        now = self.critic.now
        return now.taken.flatten(0, 2).T @ now.features.flatten(0, 2) / now.heads.sum()

    def _contrast(self, weights: Tensor) -> Tensor:
        """The mean square of the logged actions' differences from the log's mix."""
        critic = self.critic
        values = critic.features[:-1] @ critic.at_step(weights, None).float().T
        values -= (values * critic.described.usual).sum(-1, keepdim=True)
        return (critic.experience.of_moves(values).square_() * critic.now.used).sum()
