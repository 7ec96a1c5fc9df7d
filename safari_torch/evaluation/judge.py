"""What one log says about a policy that was not fitted on it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.scaling import Scaling
from safari_torch.envs.actors import Playable
from safari_torch.learners.head import Belief, Decision, PessimisticHead
from safari_torch.learners.safari import Solution
from safari_torch.learners.split.model import TeamModel
from safari_torch.learners.split.rollouts import asking, value
from safari_torch.learners.team.credit import Credit
from safari_torch.learners.team.experience import GONE
from safari_torch.learners.team.planning import Plan, Planner
from safari_torch.memory import blocks, by_blocks
from safari_torch.posteriors.features import FeaturePosterior
from safari_torch.seeding import stream

AGENTS_PER_BLOCK = 1 << 18
# The log hardly shows an action that it takes with this share of the chance of a random one.
RARE = 0.01
LEVEL_RIDGE_PER_TEAM = 1e-5
PLAYS = 64


class Opinion(NamedTuple):
    """A policy's gain over the logging policy, in the log's reward units."""

    gain: float
    least: float  # By the least and the most favourable readings of the log
    most: float
    doubt: float  # Γ at β = 1, summed along the policy's own path
    unseen: float  # The share of the policy's choices that the log hardly shows
    hidden: bool  # Something lasting that the log does not hold drives the reward.
    coupled: bool  # Agents affect each other.


class _Followed(NamedTuple):
    advantage: float
    drift: float  # How fast an ongoing log's states change in value
    values: Tensor  # [states]
    mean: Tensor  # [states, actions]
    plan: Plan


class Following(PessimisticHead):
    """Values a given policy: `V = Σ_a π(a) · (Q̃ - Γ)`."""

    chances: Tensor

    def forward(self, belief: Belief) -> Decision:
        decision = super().forward(belief._replace(bounds=None))
        return decision._replace(value=(decision.q * self.chances).sum(-1))


class AgentJudge:
    """Fitted Q evaluation, with the default learner's features and regressions on its log.

    The gain is `Σ_h E_log[V^π(ω) - Q^π(ω, logged a)]`, by the performance difference lemma. Errors
    that the two terms share cancel, so it is far steadier than the value itself.
    """

    def __init__(self, solution: Solution) -> None:
        self.log = log = solution.log
        self.findings, self.planner = solution.findings, solution.planner
        self.experience = experience = self.planner.experience
        teams = experience.teams
        weights = log.step_weights(experience.horizon)
        # The planner may hold only a sample of the teams, which then stands for the rest.
        totals = weights.sum(0)[: experience.horizon] if experience.horizon else weights.sum()[None]
        sizes = teams.step.bincount(teams.active.double(), len(totals)).clamp_min(1)
        self.weights = (totals / sizes)[teams.step] * teams.active * experience.reward_unit
        self.by_levels = self._level_planner() if self.findings.persistence else None

    @torch.no_grad()
    def __call__(self, policy: Playable) -> Opinion:
        planner, findings, moves = self.planner, self.findings, self.experience.moves
        chances = self._chances(policy)
        found = self._follow(planner, chances)
        doubt = found.advantage - self._follow(planner, chances, 1.0, found.plan.noise).advantage
        gain = found.advantage + found.drift
        readings = [gain]
        if self.by_levels is not None:
            other = self._follow(self.by_levels, chances)
            readings.append(other.advantage + other.drift)
            # What is hidden tends to flatter a policy by either reading.
            gain = sum(readings) / 2
            readings = [gain, min(readings)]
        elif self.experience.horizon is None and not self.experience.agents_end:
            # The long run differs from a stretch like the log's, if that has not settled.
            readings += [found.advantage, gain + self._head_start(found.values, chances)]
        rare = planner.states.log_prior.exp() < RARE / self.experience.n_actions
        unseen = float((chances * rare).sum(1)[moves.source] @ moves.count / moves.count.sum())
        encoder = findings.surroundings.encoder
        coupled = bool(encoder.crowd or encoder.neighbourhood)
        if coupled and not findings.persistence:
            residuals = planner.team_residuals(found.plan, 1.0, found.mean, found.values)
            taken = chances[moves.source, moves.action]
            effects = planner.side_effects(taken, residuals) * planner.independence(taken)
            readings.append(gain + float(effects.double() @ self.weights))
            doubt = math.hypot(doubt, float((effects * self.weights).norm()))
        return Opinion(
            gain,
            min(readings),
            max(readings),
            abs(doubt),
            unseen,
            findings.persistence > 0,
            not findings.use_own_rewards or coupled,
        )

    def _follow(
        self, planner: Planner, chances: Tensor, beta: float = 0.0, noise: Tensor | None = None
    ) -> _Followed:
        experience, moves = self.experience, self.experience.moves
        head = Following(beta=beta, prior_weight=0.0, chances=chances)
        plan = planner.solve(1.0, head, noise)
        belief = planner.belief(plan, torch.arange(len(chances), device=chances.device))
        values = head(belief).value
        advantage = self._total(values[moves.source] - belief.mean[moves.source, moves.action])
        drift = 0.0
        if experience.horizon is None and not experience.agents_end:
            changes = values[moves.target] - values[moves.source]
            drift = self._total(changes * (moves.target != GONE))
        return _Followed(advantage, drift, values, belief.mean, plan)

    def _total(self, values: Tensor) -> float:
        return float(self.experience.team_sums(values).double() @ self.weights)

    def _head_start(self, values: Tensor, chances: Tensor) -> float:
        """What the log's first states are worth over the policy's usual ones, by logged step."""
        moves, teams = self.experience.moves, self.experience.teams
        own = values[moves.source]
        paid_in_values = self._follow(self.planner.paying(own), chances)
        usual = self._total(own) + paid_in_values.advantage + paid_in_values.drift
        usual /= self.experience.reward_unit
        return self._total((own - usual) * (teams.frame == 0)[moves.team])

    def _chances(self, policy: Playable) -> Tensor:
        """`[states, actions]`: what the policy does in each state, at the state's own step."""
        log, teams, states = self.log, self.experience.teams, self.experience.states
        starts = torch.searchsorted(
            states.team, torch.arange(len(teams) + 1, device=states.team.device)
        )
        rows, chances = torch.arange(len(teams), device=states.team.device), []
        for step, at_step in enumerate(rows.split(teams.step.bincount().tolist())):
            for block in at_step.split(max(1, AGENTS_PER_BLOCK // log.n_agents)):
                if not len(block):
                    continue
                at = teams.episode[block], teams.frame[block]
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
        arrived = moves.target.where(moves.target != GONE, moves.source)
        shares = moves.count[:, None] / experience.head_count

        def terms(rows: Tensor) -> Tensor:
            taken = one_hot(moves.action[rows], experience.n_actions)
            return torch.cat([planner.states.features[arrived[rows]], taken], 1)

        every = torch.arange(len(moves), device=shares.device)
        design = shares.new_zeros(len(teams), terms(every[:1]).shape[1])
        for rows in blocks(every):
            design.index_add_(0, moves.team[rows], terms(rows) * shares[rows])
        design = design.double()
        weights = FeaturePosterior(design.T @ design).weights(
            teams.reward.double() @ design, LEVEL_RIDGE_PER_TEAM * len(teams)
        )
        (gains,) = by_blocks(lambda rows: [terms(rows) @ weights.float()], every)
        credit = Credit(gains, torch.zeros_like(gains), torch.zeros_like(teams.reward), 0.0, 0.0)
        return Planner(experience, planner.states, credit, None, None, self.findings.seasonal)


class TeamJudge:
    """Plays the policy in the team model, for a log in which agents get in each other's way."""

    def __init__(self, log: Trajectories, model: TeamModel, scaling: Scaling) -> None:
        self.model, self.scaling, self.experience = model, scaling, model.census.experience
        self.level = float((log.step_weights(self.experience.horizon) * log.team_rewards).sum())

    @torch.no_grad()
    def __call__(self, policy: Playable) -> Opinion:
        experience, generator = self.experience, stream(0, "judge", self.model.scale.device)
        found, doubt = value(self.model, asking(self.model, policy, self.scaling), PLAYS, generator)
        shift = experience.reward_centre * experience.n_steps - self.level
        gain = experience.reward_unit * found + shift
        return Opinion(gain, gain, gain, experience.reward_unit * doubt, 0.0, False, True)


def judge_of(solution: Solution) -> Callable[[Playable], Opinion]:
    """The judge that suits the default learner's `solution`, on its log."""
    if solution.team_model is None:
        return AgentJudge(solution)
    return TeamJudge(solution.log, solution.team_model, solution.policy.scaling)
