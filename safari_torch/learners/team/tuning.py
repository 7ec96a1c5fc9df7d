"""Choosing β, the prior's weight and the discount from held-out data."""

import math
import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from safari_torch.learners.head import Belief, PessimisticHead, at_actions
from safari_torch.learners.team.planning import Plan, Planner

# Γ is a one-sided 95% bound if the posterior is calibrated.
CALIBRATED_BETA, LARGEST_BETA = 1.645, 3.0
PRIOR_WEIGHTS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
# The pilot measures the noise that scales Γ, and its own Γ would add to that noise. So it has
# none, unless something hidden drives the reward and unguarded values cannot be trusted.
PLAIN_PILOT = {"beta": 0.0, "prior_weight": 0.03}
CAUTIOUS_PILOT = {"beta": CALIBRATED_BETA, "prior_weight": 3.03}
DISCOUNTS = (0.8, 0.95)
# A shorter view may give up this share of the gain that the undiscounted values promise.
AFFORDABLE_REGRET = 0.3
CHECKED_MOVES = 50_000


@dataclass(frozen=True)
class Choices:
    """Each is `None` until it is given or chosen."""

    beta: float | None
    prior_weight: float | None
    discount: float | None


def tune(planner: Planner, given: Choices, coupled: bool) -> tuple[PessimisticHead, float, Tensor]:
    """Fix the planner's ridges, and return the head, the discount and Γ's scale by step.

    The pilot never sees the given β or prior weight, so they change nothing but themselves.
    `coupled` says that the crowd matters, so that agents may affect each other.
    """
    longest = 1.0 if given.discount is None else given.discount
    hidden = planner.credit.persistence > 0
    head = PessimisticHead(**(CAUTIOUS_PILOT if hidden else PLAIN_PILOT))
    pilot = plan = planner.solve(longest, head)
    beta = min(LARGEST_BETA, CALIBRATED_BETA * math.sqrt(pilot.dispersion))
    planner.settle(pilot, beta)
    held_out = _HeldOut(planner)
    discount = longest
    # Errors in credit add up over the horizon, but only if something hidden drives the reward.
    if hidden and given.discount is None:
        for shorter in DISCOUNTS:
            candidate = planner.solve(shorter, head)
            if held_out.regret(candidate, pilot, head) <= AFFORDABLE_REGRET:
                plan, discount = candidate, shorter
                break
    heads = [PessimisticHead(beta=beta, prior_weight=weight) for weight in PRIOR_WEIGHTS]
    bounds = [held_out.lower_bound(plan, head) for head in heads]
    if coupled and not hidden:
        bounds = list(
            map(operator.add, bounds, _side_effects(planner, plan, discount, heads), strict=True)
        )
    best = heads[bounds.index(max(bounds))]
    chosen = PessimisticHead(
        beta=beta if given.beta is None else given.beta,
        prior_weight=best.prior_weight if given.prior_weight is None else given.prior_weight,
    )
    return chosen, discount, plan.noise


def _side_effects(
    planner: Planner, plan: Plan, discount: float, heads: list[PessimisticHead]
) -> list[float]:
    """For each head, a lower bound on what its choices do to other agents, beyond the plan."""
    moves, teams = planner.experience.moves, planner.experience.teams
    belief = planner.belief(plan, torch.arange(len(planner.widths), device=moves.team.device))
    residuals = planner.team_residuals(plan, discount, belief.mean, heads[0](belief).value)
    residuals = residuals / plan.noise.float()[teams.step]
    bounds = []
    for head in heads:
        agrees = head(belief).action[moves.source] == moves.action
        effects = planner.side_effects(agrees, residuals)[teams.active]
        error = effects.std(correction=0) / math.sqrt(len(effects))
        bounds.append(min(0.0, float(effects.mean() - CALIBRATED_BETA * error)))
    return bounds


class _HeldOut:
    """The held-out moves, which neither the features nor the clone were trained on."""

    def __init__(self, planner: Planner) -> None:
        self.planner, experience = planner, planner.experience
        moves = experience.moves
        moves = moves[moves.held_out] if moves.held_out.any() else moves
        self.moves = moves[:: -(-len(moves) // CHECKED_MOVES)]
        self.steps = experience.teams.step[self.moves.team]
        self.shares = self.moves.count / self.moves.count.sum()
        self.loudness = self._loudness()[self.steps]

    def _loudness(self) -> Tensor:
        """`[steps]`: the variance of the unexplained reward, relative to its mean."""
        teams, credit = self.planner.experience.teams, self.planner.credit
        squares = teams.step.bincount(credit.unexplained.square().double()).float()
        squares = squares / teams.step.bincount(teams.active.double()).clamp_min(1).float()
        if not credit.persistence or len(squares) == 1:
            return torch.ones_like(squares)
        squares[0] = squares[1]  # The first step's is not known.
        return squares / squares.mean().clamp_min(1e-30)

    def belief(self, plan: Plan) -> Belief:
        """The plan at each move's own step, in units of that step's noise."""
        scaled = plan._replace(
            weights=plan.weights / plan.noise[:, None, None], noise=torch.ones_like(plan.noise)
        )
        return self.planner.belief(scaled, self.moves.source)

    def regret(self, short: Plan, long: Plan, head: PessimisticHead) -> float:
        """The share of `long`'s gain over the log that `short`'s choices give up, by `long`."""
        judge = head(self.belief(long))
        lost, gained = (
            float((judge.value - at_actions(judge.q, actions)) @ self.shares)
            for actions in (head(self.belief(short)).action, self.moves.action)
        )
        return lost / gained if gained > 0 else 0.0

    def lower_bound(self, plan: Plan, head: PessimisticHead) -> float:
        """A policy's mean value, less what errors in the values could cost it.

        An error of root mean square ε under the log is at most `ε·√E[1/π_b(a)]` under the
        policy. ε is the sampling error plus the lasting reward that no state explains.
        """
        planner, belief = self.planner, self.belief(plan)
        log_prior = planner.states.log_prior[self.moves.source]
        decision, credit = head(belief), planner.credit
        shift = float(
            (-at_actions(log_prior, decision.action)).exp() @ (self.shares * self.loudness)
        )
        hidden = credit.persistence * credit.noise * float((plan.carried / plan.noise).mean())
        error = 1 / math.sqrt(planner.now.total) + 2 * hidden
        gain = decision.value - at_actions(decision.q, self.moves.action)
        return float(gain @ self.shares) - error * math.sqrt(shift)
