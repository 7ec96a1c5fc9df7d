"""What one log says about a policy that was not fitted on it."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.envs.actors import Playable
from safari_torch.learners.safari.learner import Solution
from safari_torch.learners.safari.planning import Planner
from safari_torch.policies.head import PessimisticHead
from safari_torch.runtime.memory import blocks

# The log hardly shows an action that it takes with this share of the chance of a random one.
RARE = 0.01
NARROW = 0.25  # A log is narrow if its clone explains this share of its actions' entropy.


class Opinion(NamedTuple):
    """A policy's gain over the logging policy, in the log's reward units."""

    gain: float
    doubt: float  # Γ at β = 1, summed along the policy's own path
    unseen: float  # The share of the policy's choices that the log hardly shows
    hidden: bool  # Actions change something lasting that the log does not hold.
    coupled: bool  # Agents affect each other.


class Judge:
    """Fitted Q evaluation, with the default learner's critic.

    The gain is `Σ_h E_log[V^π(ω) - Q^π(ω, logged a)]`, by the performance difference lemma. Errors
    that the two terms share cancel, so it is far steadier than the value itself.
    """

    def __init__(self, solution: Solution) -> None:
        self.log, self.planner = solution.study.log, solution.planner
        self.critic, self.experience = self.planner.critic, self.planner.experience
        self.hidden = self.planner.reward.hides_much
        self.narrow = solution.narrow > NARROW

    @torch.no_grad()
    def __call__(self, policy: Playable) -> Opinion:
        critic, experience, chances = self.critic, self.experience, self._chances(policy)
        gain, least = (self._gain(chances, beta) for beta in (0.0, 1.0))
        rare = critic.log_prior.exp() < RARE / experience.n_actions
        unseen = ((chances * rare).sum(-1) * experience.counts).sum() / experience.counts.sum()
        total, direct = self.planner.reward.fit.total[:, 1:], self.planner.reward.fit.direct[:, 1:]
        spills = total.dist(direct) > 0.1 * total.norm()
        return Opinion(
            gain, abs(gain - least), float(unseen), self.hidden, bool(spills) or self.planner.splits
        )

    def _gain(self, chances: Tensor, beta: float) -> float:
        fitted, experience = self.planner, self.experience
        head = PessimisticHead(beta=beta, prior_weight=0.0)
        planner = Planner(
            fitted.reward, head, fitted.discount, fitted.open_ended, fitted.splits, given=chances
        )
        plan, gains = planner.solve(), []
        taken = self.critic.now.taken
        logged = taken / taken.sum(-1, keepdim=True).clamp_min(1)
        for step, frames, row in planner.own_steps(plan):
            values = []
            for given in (chances, logged):
                belief = planner.believe(row, step, frames, given[frames])
                # Only the policy's own choices are doubted.
                belief = belief._replace(width=belief.width * (given is chances))
                values.append(head(belief).value.view(taken[frames].shape[:3]))
            gains.append(((values[0] - values[1]) * taken[frames].sum(-1)).sum(-1))
        weights = self.log.step_weights(experience.horizon).T[: len(taken)]
        return float((torch.cat(gains) * weights).sum()) * experience.unit / experience.head_count

    def _chances(self, policy: Playable) -> Tensor:
        """`[S + 1, E, W, actions]`: what the policy does in each state, at the state's own step."""
        log, experience = self.log, self.experience
        chances = torch.zeros_like(self.critic.log_prior)
        for frame in range(min(len(chances), log.present.shape[1])):
            step = min(frame, (getattr(policy, "deadline", None) or frame + 1) - 1)
            for episodes in blocks(
                torch.arange(len(log), device=log.device), log.n_agents // 32 + 1
            ):
                legal = log.legal[episodes, frame]
                found = policy.probabilities(
                    log.observations[episodes, frame],
                    step=step,
                    present=log.present[episodes, frame],
                    legal=legal | ~legal.any(-1, keepdim=True),
                )
                agents = experience.agents[frame, episodes, :, None]
                chances[frame, episodes] = (
                    torch.as_tensor(found).to(chances).take_along_dim(agents, 1)
                )
        return chances
