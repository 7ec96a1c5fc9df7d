"""Value iteration over the log, in closed form on fixed features."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.learners.head import Belief, PessimisticHead
from safari_torch.learners.loop import Backup, backward_induction
from safari_torch.learners.monitor import Monitor
from safari_torch.learners.team.credit import Credit
from safari_torch.learners.team.experience import GONE, Experience
from safari_torch.learners.team.ladder import Fit, Ladder
from safari_torch.learners.team.policy import Described, widths
from safari_torch.memory import by_blocks
from safari_torch.pool import ALONE, Pool

ONGOING_BACKUPS = 300
# A value rests on few moves if its squared width, about one over their number, is above this.
THIN_EVIDENCE = 0.02
LONGEST_ODDS = 50.0
LOW_QUANTILE, QUANTILE_SAMPLE = 0.05, 4096


class Plan(NamedTuple):
    """A solved policy, by step: `Q̃ = weights·φ` and `Γ = β · noise · width`."""

    weights: Tensor  # [steps, actions, D]
    noise: Tensor  # [steps]
    carried: Tensor  # [steps], the weight that a gain at this step has in the objective
    remaining: Tensor  # [steps], the discounted number of steps left
    dispersion: float
    # In units of `noise`: an agent's and a team's residual in the reward, then in the next value.
    noise_shares: list[float]


class Planner:
    """What all the settings tried on one log share: the regressions, and Γ's shape.

    The first `solve` also chooses the ridges, and `settle` then fixes them.

    Args:
        reward_range: The team's reward lies within it, in `experience`'s units.
        seasonal: The task changes with the step.
    """

    def __init__(
        self,
        experience: Experience,
        states: Described,
        credit: Credit,
        ridge: float | None,
        reward_range: tuple[float, float] | None,
        seasonal: bool,
        pool: Pool = ALONE,
    ) -> None:
        self.experience, self.states, self.credit = experience, states, credit
        self.reward_range, self.agents_join = reward_range, bool(experience.states.arrivals.any())
        moves, teams = experience.moves, experience.teams
        everyone, confounded = torch.ones_like(moves.known), credit.persistence > 0
        self.now = Ladder(experience, states.features, everyone, ridge, confounded, seasonal, pool)
        self.gains = self.now.fit(credit.gains, credit.unexplained)
        self.now.tuning = False
        self.refunds = self.now.fit(credit.refunds, torch.zeros_like(credit.unexplained))
        self.later = self.now.for_values() if moves.known.any() else None
        self.earlier_rewards = teams.reward[teams.previous] * (teams.previous != GONE)
        self.reward_noise = math.hypot(float(self.gains.noise), credit.noise)
        self.reward_size = float(credit.gains.square().mean().sqrt()) + self.reward_noise
        self._set_widths([1.0, float(self.gains.team_noise) / self.reward_noise, 0.0, 0.0])

    def paying(self, rewards: Tensor) -> Planner:
        """The same planner, with other `rewards` `[moves]`."""
        twin = copy.copy(self)
        twin.gains = self.now.fit(rewards, torch.zeros_like(self.credit.unexplained))
        return twin

    def settle(self, pilot: Plan, beta: float) -> None:
        """Fix the ridges, and shape Γ so that at `beta` its team part is one standard deviation.

        The agents' Γs already overstate the team's, and shared noise, which raises `beta`, is
        what the team part measures; more would count both twice.
        """
        if self.later is not None:
            self.later.tuning = False
        now, now_team, later, later_team = pilot.noise_shares
        self._set_widths([now, now_team / beta, later, later_team / beta])

    def solve(
        self,
        discount: float,
        head: PessimisticHead,
        noise: Tensor | None = None,
        monitor: Monitor | None = None,
    ) -> Plan:
        """Run the backward loop. An ongoing log gets one plan, averaged over the later backups.

        `noise` `[steps]` is Γ's scale; by default each regression's own residual.
        """
        horizon, regression = self.experience.horizon, _TeamRegression(self, discount, noise)
        regression.tempered = head.beta > 0
        steps = range(horizon or min(ONGOING_BACKUPS, math.ceil(5 / max(1 - discount, 1e-9))))[::-1]
        tracked = steps if monitor is None else monitor.track(steps, "value iteration")
        backward_induction(regression, head, tracked, monitor)
        weights = torch.stack(regression.weights[::-1])
        scales = torch.stack(regression.scales[::-1])
        dispersion, *shares = scales[:, 3:].mean(0).tolist()
        if horizon is None:
            # Averaging also settles the cycles that a periodic task sets off.
            later = slice((len(steps) + 1) // 2)
            weights, scales = weights[later].mean(0, True), scales[later].mean(0, True)
        used, carried, remaining = scales[:, :3].T.contiguous()
        return Plan(weights, used, carried, remaining, dispersion, shares)

    def belief(self, plan: Plan, rows: Tensor) -> Belief:
        """The plan at the states `rows`, which are in order of step, each at its own step."""
        steps = self.experience.teams.step[self.experience.states.team[rows]]
        features, by_step = self.states.features, rows.split(steps.bincount().tolist())
        weights = plan.weights.float().mT
        mean = torch.cat([features[some] @ weights[step] for step, some in enumerate(by_step)])
        noise, legal = plan.noise.float()[steps, None], self.experience.states.legal[rows]
        return Belief(mean, noise * self.widths[rows], legal, noise * self.states.log_prior[rows])

    def team_residuals(self, plan: Plan, discount: float, mean: Tensor, values: Tensor) -> Tensor:
        """`[teams]`: the centred Bellman errors of every state's Q̃ `mean` and value."""
        experience, credit = self.experience, self.credit
        moves, teams = experience.moves, experience.teams
        carried = plan.carried.float()[teams.step]
        goes_on = teams.step != (experience.horizon or 0) - 1
        future, joining = self.future(values)
        ahead = (discount * goes_on)[moves.team] * future
        if credit.persistence:
            ahead -= ((carried - 1) / credit.persistence)[moves.team] * credit.refunds
        errors = carried[moves.team] * credit.gains + ahead - mean[moves.source, moves.action]
        usable = moves.known | ~goes_on[moves.team]
        errors = (errors - errors[usable].mean().nan_to_num(0)) * usable
        residuals = experience.team_sums(errors) + carried * credit.unexplained
        residuals += discount * goes_on * joining
        return (residuals - residuals[teams.active].mean()) * teams.active

    def side_effects(self, chances: Tensor, residuals: Tensor) -> Tensor:
        """`[teams]`: samples of what a policy does to other agents, beyond the plan.

        To first order that is `residual · Σ_i (π(a_i) / π_b(a_i) - 1)`, where `chances` `[moves]`
        holds π(a_i). A team layer that was too noisy to turn on leaves it unknown, not zero.
        """
        experience = self.experience
        return experience.head_count * experience.team_sums(self._lifts(chances)) * residuals

    def independence(self, chances: Tensor) -> float:
        """What `side_effects` must be scaled by: 1, or less where logged agents act in concert."""
        experience, lifts = self.experience, self._lifts(chances)
        apart = experience.team_sums(lifts.square()).sum() / experience.head_count
        return float(
            (apart / experience.team_sums(lifts).square().sum()).nan_to_num(1).clamp_max(1)
        )

    def _lifts(self, chances: Tensor) -> Tensor:
        moves = self.experience.moves
        odds = (-self.states.log_prior[moves.source, moves.action]).exp().clamp_max(LONGEST_ODDS)
        return chances * odds - 1

    def future(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each move's next value, and what joining agents add to each team's."""
        experience = self.experience
        states, teams = experience.states, experience.teams
        if experience.horizon is None and not experience.agents_end:
            # Only differences matter in the long run, and the level would grow without bound.
            values = values - values.mean()
        joining = torch.zeros_like(teams.reward)
        if self.agents_join:
            before = teams.previous[states.team]
            joining.index_add_(0, before.clamp_min(0), values * states.arrivals * (before != GONE))
        padded = torch.cat([values, values.new_zeros(1)])
        return padded[experience.moves.target], joining / experience.head_count

    def in_reward_units(self, plan: Plan) -> Tensor:
        """The plan's weights for the value itself, in the log's units.

        The loop's values leave out what the previous reward carries forward. It is the same for
        every action, and a policy cannot see it, so it is estimated from the states.
        """
        experience, weights = self.experience, plan.weights.clone()
        if self.credit.persistence:
            teams = experience.teams
            # A first step's previous reward is not logged; its own reward stands in.
            before = self.earlier_rewards.where(teams.previous != GONE, teams.reward)
            level = self.now.state_weights(before)
            weights += self.credit.persistence * plan.carried[:, None, None] * level
        weights *= experience.reward_unit
        if experience.horizon is not None:
            weights[..., 0] += experience.reward_centre * plan.remaining[:, None]
        return weights

    def _set_widths(self, noise_shares: list[float]) -> None:
        covariance = self.now.covariance(*noise_shares[:2])
        if self.later is not None:
            covariance += self.later.covariance(*noise_shares[2:])
        values, vectors = torch.linalg.eigh(covariance)
        self.roots = (vectors * values.clamp_min(0).sqrt()[:, None]).float()
        (self.widths,) = by_blocks(
            lambda features, novelty, _: [widths(features, novelty, self.roots)], *self.states
        )
        doubt = (self.widths.square() - THIN_EVIDENCE).clamp(0, 1)
        self.doubtful = doubt.any(1).nonzero()[:, 0]
        self.doubt = doubt[self.doubtful]

    def temper(self, mean: Tensor) -> None:
        """Pull the values `[states, actions]` that rest on few moves down towards a low value.

        Where a record stops at the edge of the data, any value for its last state satisfies the
        Bellman equation, and Γ, which scales with the noise, does not stop it from climbing.
        """
        if len(self.doubtful):
            low = mean[:: -(-len(mean) // QUANTILE_SAMPLE)].amax(1).quantile(LOW_QUANTILE)
            mean[self.doubtful] -= self.doubt * (mean[self.doubtful] - low).clamp_min(0)


class _TeamRegression:
    """Regresses `w·gain - γ·w'·refund + γ·V'`, where `w = 1 + γ·c·w'` and the last `w` is 1.

    With those weights the sum over steps is still the sum of the team's rewards.
    """

    def __init__(self, planner: Planner, discount: float, noise: Tensor | None) -> None:
        self.planner, self.discount, self.noise = planner, discount, noise
        self.weights: list[Tensor] = []
        self.scales: list[Tensor] = []
        self.carried = self.remaining = 0.0
        self.tempered = False

    def backup(self, step: int, next_values: Tensor | None) -> Backup:
        planner, experience, discount = self.planner, self.planner.experience, self.discount
        at = step if experience.horizon else 0

        def weights_of(fit: Fit) -> Tensor:
            return fit.weights + fit.by_step[at]

        weights = -discount * self.carried * weights_of(planner.refunds)
        self.carried = 1 + discount * planner.credit.persistence * self.carried
        self.remaining = 1 + discount * self.remaining
        weights += self.carried * weights_of(planner.gains)
        own, team = self.carried * planner.reward_noise, self.carried * planner.gains.team_noise
        later = later_team = torch.zeros_like(team)
        dispersion = planner.gains.dispersion
        if next_values is not None and planner.later is not None:
            future = planner.later.fit(*planner.future(next_values))
            weights += discount * weights_of(future)
            later, later_team = discount * future.noise, discount * future.team_noise
            dispersion = future.dispersion.where(later > own, dispersion)
        residual = (own**2 + later.square()).sqrt()
        # Γ adds to the next targets' spread, so without a limit the two could feed each other.
        noise = residual.clamp_max(self.carried * self.remaining * planner.reward_size)
        noise = noise if self.noise is None else self.noise[at]
        spans = (torch.full_like(noise, span) for span in (self.carried, self.remaining))
        shares = (source / residual for source in (own, team, later, later_team))
        self.weights.append(weights)
        self.scales.append(torch.stack([noise, *spans, dispersion, *shares]))
        belief = Belief(
            planner.states.features @ weights.float().T,
            noise * planner.widths,
            experience.states.legal,
            noise * planner.states.log_prior,
        )
        if self.tempered:
            planner.temper(belief.mean)
        if planner.reward_range is not None and experience.horizon is not None:
            carried = planner.credit.persistence * self.carried * planner.earlier_rewards
            low, high = (self.remaining * end - carried for end in planner.reward_range)
            heads = experience.states.count / experience.head_count
            belief = belief._replace(bounds=(low, high), shares=heads, teams=experience.states.team)
        dimension = (planner.later or planner.now).effective_dimension()
        return Backup(belief, residual, dimension, experience.reward_unit)
