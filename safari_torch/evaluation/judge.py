"""What one log says about a policy that was not fitted on it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.data.trajectories import Trajectories
from safari_torch.envs.actors import Playable
from safari_torch.learners.head import Belief, Decision, PessimisticHead
from safari_torch.learners.safari import Solution
from safari_torch.learners.team.credit import Credit
from safari_torch.learners.team.experience import GONE
from safari_torch.learners.team.planning import Planner
from safari_torch.posteriors.features import FeaturePosterior

AGENTS_PER_BLOCK = 1 << 18
# The log hardly shows an action that it takes with this share of the chance of a random one.
RARE = 0.01
LEVEL_RIDGE_PER_TEAM = 1e-5


class Opinion(NamedTuple):
    """A policy's gain over the logging policy, in the log's reward units."""

    gain: float
    other_gain: float  # By a second, equally plausible reading of the log
    doubt: float  # Γ at β = 1, summed along the policy's own path
    unseen: float  # The share of the policy's choices that the log hardly shows
    hidden: bool  # Something lasting that the log does not hold drives the reward.
    narrow: bool  # The logged actions are very predictable.
    coupled: bool  # Agents affect each other.


class Following(PessimisticHead):
    """Values a given policy: `V = Σ_a π(a) · (Q̃ - Γ)`."""

    chances: Tensor

    def forward(self, belief: Belief) -> Decision:
        decision = super().forward(belief._replace(bounds=None))
        return decision._replace(value=(decision.q * self.chances).sum(-1))


class Judge:
    """Fitted Q evaluation, with the default learner's features and regressions on `log`.

    The gain is `Σ_h E_log[V^π(ω) - Q^π(ω, logged a)]`, by the performance difference lemma. Errors
    that the two terms share cancel, so it is far steadier than the value itself.
    """

    def __init__(self, log: Trajectories, solution: Solution) -> None:
        self.log, self.findings, self.planner = log, solution.findings, solution.planner
        self.experience = experience = self.planner.experience
        teams = experience.teams
        weights = log.step_weights(experience.horizon).to(teams.frame.device)
        # The planner may hold only a sample of the teams, which then stands for the rest.
        totals = weights.sum(0)[: experience.horizon] if experience.horizon else weights.sum()[None]
        sizes = teams.step.bincount(teams.active.double(), len(totals)).clamp_min(1)
        self.weights = (totals / sizes)[teams.step] * teams.active * experience.reward_unit
        self.by_levels = self._level_planner() if self.findings.persistence else None

    @torch.no_grad()
    def __call__(self, policy: Playable) -> Opinion:
        planner, findings, moves = self.planner, self.findings, self.experience.moves
        chances = self._chances(policy)
        gain, drift, noise = self._gain(planner, chances, 0.0)
        doubt = gain - self._gain(planner, chances, 1.0, noise)[0]
        # An ongoing log need not have settled, and then the long run differs from its own stretch.
        other = gain if self.by_levels is None else self._gain(self.by_levels, chances, 0.0)[0]
        rare = planner.states.log_prior.exp() < RARE / self.experience.n_actions
        unseen = float((chances * rare).sum(1)[moves.source] @ moves.count / moves.count.sum())
        encoder = findings.surroundings.encoder
        return Opinion(
            gain + drift,
            other,
            abs(doubt),
            unseen,
            findings.persistence > 0,
            findings.narrow,
            not findings.use_own_rewards or bool(encoder.crowd or encoder.neighbourhood),
        )

    def _gain(
        self, planner: Planner, chances: Tensor, beta: float, noise: Tensor | None = None
    ) -> tuple[float, float, Tensor]:
        """The gain, how fast the log's states drift in value if it is ongoing, and Γ's scale."""
        experience, moves = self.experience, self.experience.moves
        head = Following(beta=beta, prior_weight=0.0, chances=chances)
        plan = planner.solve(1.0, head, noise)
        belief = planner.belief(plan, torch.arange(len(chances), device=chances.device))
        values = head(belief).value
        advantages = values[moves.source] - belief.mean[moves.source, moves.action]
        gain, drift = float(experience.team_sums(advantages).double() @ self.weights), 0.0
        if experience.horizon is None and not experience.agents_end:
            changes = (values[moves.target] - values[moves.source]) * (moves.target != GONE)
            drift = float(experience.team_sums(changes).double() @ self.weights)
        return gain, drift, plan.noise

    def _chances(self, policy: Playable) -> Tensor:
        """`[states, actions]`: what the policy does in each state, at the state's own step."""
        log, teams, states = self.log, self.experience.teams, self.experience.states
        starts = torch.searchsorted(states.team, torch.arange(len(teams) + 1).to(states.team))
        rows, chances = torch.arange(len(teams)).to(states.team), []
        for step, at_step in enumerate(rows.split(teams.step.bincount().tolist())):
            for block in at_step.split(max(1, AGENTS_PER_BLOCK // log.n_agents)):
                if not len(block):
                    continue
                at = teams.episode[block].to(log.device), teams.frame[block].to(log.device)
                legal = log.legal[at] | ~log.legal[at].any(-1, keepdim=True)
                found = policy.probabilities(
                    log.observations[at], step=step, present=log.present[at], legal=legal
                )
                some = states[int(starts[block[0]]) : int(starts[block[-1] + 1])]
                found = torch.as_tensor(found).to(some.own)
                chances.append(found[some.team - block[0], some.agent])
        return torch.cat(chances)

    def _level_planner(self) -> Planner:
        """A planner that reads the reward off where agents are, not off how it changes.

        Summed changes can be pumped by going in circles, and levels hide what the log lacks, so
        the two err in different ways.
        """
        planner, experience = self.planner, self.experience
        moves, teams = experience.moves, experience.teams
        arrived = planner.states.features[moves.target.where(moves.target != GONE, moves.source)]
        terms = torch.cat([arrived, one_hot(moves.action, experience.n_actions).float()], 1)
        shares = moves.count[:, None] / experience.head_count
        design = terms.new_zeros(len(teams), terms.shape[1]).index_add_(
            0, moves.team, terms * shares
        )
        design = design.double()
        weights = FeaturePosterior(design.T @ design).weights(
            teams.reward.double() @ design, LEVEL_RIDGE_PER_TEAM * len(teams)
        )
        gains = terms @ weights.float()
        credit = Credit(gains, torch.zeros_like(gains), torch.zeros_like(teams.reward), 0.0, 0.0)
        return Planner(experience, planner.states, credit, None, None, self.findings.seasonal)
