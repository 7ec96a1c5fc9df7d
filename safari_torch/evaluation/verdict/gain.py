"""A policy's gain over the log's, by double reinforcement learning with balancing weights.

The gain is `Σ_h E_log[V^π_h(ω) - Q^π_h(ω, a)]`, by the performance difference lemma. With
`Q^π_h = w_h·x`, `w_h = w + M·w_{h+1}`, where w predicts the reward and M the next features under
the policy. The Riesz representer α is the least weighting of the logged moves that gives them the
policy's mean features. The estimate is right if either the model or α is, and its error is
`Σ α · residual`.
"""

import copy
import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.evaluation.verdict.capacity import Capacity
from safari_torch.evaluation.verdict.errors import Error, Term, clustered
from safari_torch.evaluation.verdict.opinions import Opinions
from safari_torch.evaluation.verdict.panel import Panel, group_means, group_sums
from safari_torch.evaluation.verdict.regressions import RIDGE, SURELY, Linear, ridges
from safari_torch.evaluation.verdict.rewards import Rewards
from safari_torch.evaluation.verdict.sieve import Sieve

LONGEST = 256  # Steps that stand for the long run
FIXED = 0.05  # A feature with a smaller share of its variance within agents is a trait.
LEAST_NOISE = 1e-4
RANK = 8  # Of the values whose errors are followed


class Gain:
    """Figures are in the panel's reward unit.

    Attributes:
        used: `[D]`, the features that the model has.
        looks_ahead: Whether agents can end, or actions move the states.
        value: The gain. `modelled` is that before any logged propensities correct it.
    """

    def __init__(self, panel: Panel, opinions: Opinions) -> None:
        self.panel, self.opinions, self.sieve = panel, opinions, Sieve(panel, opinions)
        logged, chosen, following, paid = self.sieve.moves()
        self.rewards, self.changes = Rewards(panel, self.sieve, paid), chosen.sub_(logged)
        self.reweighted = None
        if opinions.rationed and opinions.rationed.thresholds and not panel.experience.agents_end:
            weights = opinions.rationed.thresholds.weights
            self.reweighted = (panel.weights * weights) @ self.changes
            self.reweighted += (panel.weights * (weights - 1)) @ logged
        self.steps, known = panel.rows.step * panel.is_episodic, panel.known
        self.targets = group_sums(self.changes * panel.weights[:, None], self.steps)
        logged, following = logged[known], following[known]
        if panel.is_episodic and not panel.experience.agents_end and len(logged):
            for features in (logged, following):  # The policy cannot change what step it is.
                features -= group_means(features, self.steps[known])
        folds = panel.folds(panel.rows)[known]
        self.transition = Linear(logged, following, folds, ridges(self.sieve.is_plain))
        moves_states = self.transition.needs(~self.sieve.of_state, self.sieve.is_linear)
        self.looks_ahead = panel.experience.agents_end or moves_states
        self.everything = torch.ones_like(self.sieve.is_plain)
        self.capacity = Capacity.of(self.sieve)
        self.long_run = min(2 * panel.steps, LONGEST)
        self._settle(self.everything)

    def simplified(self) -> Gain:
        """The gain by a model in which each action's effect is linear in the state."""
        return self._but(self.sieve.is_simple, self.long_run)

    def prolonged(self) -> Gain:
        """The gain if effects are followed for as long as they ever are."""
        return self._but(self.used, LONGEST)

    def far_sighted(self) -> Gain:
        """The gain if actions do move the states, though no test shows it."""
        other = copy.copy(self)
        other.looks_ahead = True
        return other._but(self.everything, self.long_run)

    @cached_property
    def unfixed(self) -> Tensor:
        panel = self.panel
        if panel.is_episodic or panel.experience.agents_end:
            return self.everything.double().diag()
        return _without_traits(self.transition.targets, panel.rows.agent[panel.known])

    def simplest(self) -> Gain:
        """The simple model is sharper, so it is used where neither an F-test nor Hausman's test
        speaks against it, and the log could have shown that it is wrong."""
        rewards = self.rewards
        if self.looks_ahead or rewards.carries or self.weighted:
            return self
        if rewards.fit.needs(~rewards.among(self.sieve.is_simple)):
            return self
        simple = self.simplified()
        wide, narrow = self.error.standard, simple.error.standard
        (full, *_), (plain, *_) = self.terms, simple.terms
        apart = clustered(self.panel, [full._replace(weights=full.weights - plain.weights)])
        agrees = abs(self.value - simple.value) < apart.reach(10)
        return simple if agrees and wide < SURELY * narrow else self

    @property
    def choices(self) -> int:
        """How many of the model's weights an action changes."""
        return int((self.used & ~self.sieve.of_state).sum())

    def _but(self, used: Tensor, long_run: int) -> Gain:
        other = copy.copy(self)
        for name in ("representer", "terms", "regrets", "error", "unsupported", "_representers"):
            vars(other).pop(name, None)
        other.long_run = long_run
        other._settle(used)
        return other

    def _settle(self, used: Tensor) -> None:
        self.used = used
        with torch.enable_grad():
            parts = [x.clone().requires_grad_() for x in self._model(used)]
            value = self._value(*parts)
            self.slopes = torch.autograd.grad(value, parts, materialize_grads=True)
        self.modelled = float(value.detach())
        self.weighted = self._by_propensities()
        self.value = self.modelled + sum(float(term.scores.sum()) for term in self.weighted)

    def without(self, features: Tensor) -> float:
        """The gain by a model that lacks some `features` `[D]`."""
        return float(self._value(*self._model(self.used & ~features)))

    @property
    def by_weights(self) -> float | None:
        """Under a budget, the gain by the weights behind its thresholds, with no model of moves."""
        if self.reweighted is None or self.rewards.carries:
            return None
        return float(self.reweighted @ self.rewards.weights(self.used)[: len(self.reweighted)])

    @property
    def at_once(self) -> float:
        """The part of the gain that comes in the step of each action."""
        weights = self.rewards.weights(self.used)[: self.targets.shape[1]]
        return float(self.targets.sum(0) @ weights)

    @cached_property
    def representer(self) -> Tensor:
        return self.rewards.fit.solve(self.slopes[1], self.rewards.among(self.used))

    @cached_property
    def terms(self) -> list[Term]:
        """The errors from the rewards, and from where the moves led."""
        terms = [self.rewards.term(self.representer)]
        if self.looks_ahead:
            fit, (weights, values) = self.transition, self._representers
            units = self.panel.rows.at(self.panel.known)
            terms.append(Term(units, fit.inputs @ weights, fit.residuals(values)))
        return terms + self.weighted

    @cached_property
    def regrets(self) -> Tensor:
        """`[N]`: `V^π(ω) - Q^π(ω, a)`."""
        return (self.changes * self.slopes[0][self.steps]).sum(1)

    @cached_property
    def error(self) -> Error:
        """From the units' scatter, and from what the log does not support."""
        panel, spread = self.panel, self.regrets - group_means(self.regrets, self.steps)
        found = clustered(panel, [*self.terms, Term(panel.rows, panel.weights, spread)])
        return found._replace(standard=math.hypot(found.standard, self.unsupported))

    @cached_property
    def unsupported(self) -> float:
        """The standard error from what no weighting can balance, by the ridge's prior."""
        own, rewards = self.sieve.of_action, self.rewards
        variance = (rewards.fit.ridges * self.representer**2)[: len(own)][own].sum()
        # A reward that never varies says nothing of what an unseen action would pay.
        variance *= self.terms[0].noise.clamp_min(LEAST_NOISE)
        if self.looks_ahead:
            # A feature of the last step alone has no move to be seen in, and needs none.
            paid, led = (
                x.gram.diagonal()[: len(own)] > 2 * RIDGE for x in (rewards.fit, self.transition)
            )
            own = own & (led | ~paid)
            weights = self._representers[0][own].square()
            variance += self.transition.ridges[own] @ weights @ self.terms[1].noise
        return float(variance.sqrt())

    @property
    def possible(self) -> tuple[float, float]:
        """The range of the gain, where no agent can be paid beyond the logged rewards for long."""
        panel, rewards = self.panel, self.panel.rewards
        if panel.experience.agents_end or panel.log.rewards.ndim == 2 or not self.looks_ahead:
            return -math.inf, math.inf
        low, high = (float(panel.weights @ (end - rewards)) for end in rewards.aminmax())
        return low, high

    @property
    def is_coupled(self) -> bool:
        """Whether agents may affect each other, as far as the log can show that."""
        return self.needs_others(self.sieve.of_team)

    @property
    def spreads(self) -> bool:
        """Whether actions change the next states of linked agents, and so may travel far."""
        return self.transition.needs(self.sieve.of_links, self.sieve.is_linear)

    def needs_others(self, features: Tensor, least: float = 0.0) -> bool:
        """Whether some `features` `[D]` of the other agents help to predict rewards or moves."""
        return self.panel.sees_teams and (
            not self.panel.own_rewards
            or self.rewards.fit.needs(~self.rewards.among(~features), least=least)
            or self.transition.needs(features, self.sieve.is_linear, least)
        )

    def _by_propensities(self) -> list[Term]:
        """The residuals, weighted by the part of `π / p - 1` that the features cannot express."""
        panel, rewards, fit = self.panel, self.rewards, self.transition
        if panel.propensities is None or not panel.is_randomised:
            return []
        chances = self.opinions.chances.flatten(0, 1)[panel.slot, panel.action]
        weights = paid = panel.weights * (chances / panel.propensities - 1).nan_to_num(0)
        if not panel.own_rewards:
            heads = panel.experience.acted.sum(-1).flatten()
            paid = heads.double().zero_().index_add_(0, panel.team, weights).mul_(heads)[heads > 0]
        terms = [Term(panel.paid, rewards.fit.beyond(paid), rewards.fit.beyond(rewards.targets))]
        if self.looks_ahead:
            values = self.slopes[0][(self.steps[panel.known] + 1) * panel.is_episodic]
            left = (fit.beyond(fit.targets) * values).sum(1)
            terms.append(Term(panel.rows.at(panel.known), fit.beyond(weights[panel.known]), left))
        return terms

    @cached_property
    def _representers(self) -> tuple[Tensor, Tensor]:
        """`[D, rank]` each: the slope by M is `G · first @ second.T`."""
        fit = self.transition
        left = fit.targets[:: 1 + len(fit.targets) // 8192]
        left = left - fit.inputs[:: 1 + len(fit.targets) // 8192] @ fit.solve(fit.moment)
        # In these axes, a direction's size is its share of the error.
        before = torch.linalg.cholesky(fit.gram)
        after = torch.linalg.cholesky(left.T @ left + 1e-6 * self.everything.double().diag())
        slope = torch.linalg.solve_triangular(before, self.slopes[2] @ after, upper=False)
        first, sizes, second = torch.linalg.svd(slope)
        return (
            torch.linalg.solve_triangular(before.T, (first * sizes)[:, :RANK], upper=True),
            torch.linalg.solve_triangular(after.T, second[:RANK].T, upper=True),
        )

    def _model(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ahead = self.transition.solve(self.transition.moment, features) * features
        return self.targets, self.rewards.weights(features), ahead

    @property
    def path(self) -> Tensor:
        """`[steps]`: the gain in each step after an ongoing log's agents take up the policy."""
        targets, weights, ahead = self._model(self.used)
        if not self.rewards.carries:
            return self._gains(targets, weights, ahead).cumsum(0)
        carry = weights[self.rewards.lagged.stop].clamp(0, 1)
        return self.modelled * (1 - carry ** torch.arange(1, self.long_run, device=carry.device))

    def change_in(self, values: Tensor) -> float:
        """As the gain, of any `values` `[N]` of the moves in place of their rewards."""
        fit, panel = self.transition, self.panel
        weights = fit.solve(fit.inputs.T @ values[panel.known])
        targets, _, ahead = self._model(self.everything)
        return float(self._summed(self._shifts(targets, ahead) @ weights))

    def _value(self, targets: Tensor, weights: Tensor, ahead: Tensor) -> Tensor:
        return self._summed(self._gains(targets, weights, ahead))

    def _summed(self, gains: Tensor) -> Tensor:
        if self.panel.is_episodic:
            return gains.sum()
        # Fading out over the long run settles the cycles that a periodic task sets off.
        left = self.long_run - torch.arange(len(gains), device=gains.device)
        return gains @ (2 * left / self.long_run).clamp_max(1).double()

    def _shifts(self, targets: Tensor, ahead: Tensor) -> Tensor:
        """`[steps, D]`: the change in the mean features, by step or by time since an action."""
        is_episodic = self.panel.is_episodic
        steps = len(targets) if is_episodic else self.long_run
        shifts, ahead = [targets[0]], ahead @ self.unfixed if self.looks_ahead else 0 * ahead
        if self.looks_ahead and not is_episodic:  # Bounded features cannot grow for ever.
            ahead = ahead - _growth(ahead.detach())
        for step in range(1, steps if is_episodic or self.looks_ahead else 1):
            shifts.append(shifts[-1] @ ahead + (targets[step] if is_episodic else 0))
        return torch.stack(shifts)

    def _gains(self, targets: Tensor, weights: Tensor, ahead: Tensor) -> Tensor:
        rewards, shift = self.rewards, self._shifts(targets, ahead)
        steps = len(targets) if self.panel.is_episodic else self.long_run
        left = steps - torch.arange(len(shift), device=shift.device)
        gains = shift @ weights[: shift.shape[1]]
        if self.capacity is not None:
            drift = shift - pad(targets, (0, 0, 0, len(shift) - len(targets)))
            gains = gains - self.capacity.charges(drift)
        if rewards.carries:
            carry = weights[rewards.lagged.stop].clamp(0, 1)
            lasts = torch.cat([carry[None] * 0, (carry ** torch.arange(steps, device=left.device))])
            lasts = lasts.cumsum(0)
            later = shift[:, rewards.columns[rewards.lagged]] @ weights[rewards.lagged]
            gains = lasts[left] * gains + lasts[left - 1] * later
        return gains


def _growth(matrix: Tensor) -> Tensor:
    """What to take off a matrix to mirror its eigenvalues above 1 in size to below 1."""
    (values, right), (others, left) = (torch.linalg.eig(x.cpu()) for x in (matrix, matrix.T))
    grows = values.abs() > 1 + 1e-6
    values, right = values[grows], right[:, grows]
    left = left[:, others.abs().argsort(descending=True)[: len(values)]].T
    excess = values * (1 - values.abs() ** -2)
    return ((right * excess) @ torch.linalg.solve(left @ right, left)).real.to(matrix)


def _without_traits(features: Tensor, agents: Tensor) -> Tensor:
    """`[D, D]`: takes out of a value what never changes for an agent.

    That part is the same after any action, but summed over the long run it would drown the rest.
    """
    centred = features - features.mean(0)
    within = centred - group_means(centred, agents)
    total = centred.T @ centred
    sizes, axes = torch.linalg.eigh(total)
    axes = axes[:, sizes > 1] / sizes[sizes > 1].sqrt()
    shares, turns = torch.linalg.eigh(axes.T @ (within.T @ within) @ axes)
    traits = axes @ turns[:, shares < FIXED]
    return torch.eye(len(total), dtype=total.dtype, device=total.device) - traits @ traits.T @ total
