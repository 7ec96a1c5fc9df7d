"""The critic: a posterior over the reward, and one over any next value."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.embeddings.deep import LAST_KIND
from safari_torch.embeddings.layers import hats
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.crowding import Loads
from safari_torch.learners.safari.experience import Experience
from safari_torch.learners.safari.features import Described
from safari_torch.learners.safari.regression import Design, Fit, Regression
from safari_torch.policies.team import contrast_variances
from safari_torch.runtime.memory import by_blocks


class Doubt(NamedTuple):
    """What one posterior does not know."""

    draws: Tensor  # [P, draws, actions]
    variances: Tensor  # [S + 1, E, W, actions], of each action's contrast with the log's mix
    prices: Tensor  # [loads], the deviation of each one's price
    curvature: Tensor  # That of the squares' summed price, which is better known than each
    noise: Tensor


class StepFit(NamedTuple):
    weights: Tensor  # [actions, D]
    unexplained: Tensor  # [1, E]
    log_noise: Tensor


class Critic:
    """Models the reward as `r = w·x + levels + c · (what the last step left unexplained) + ε`.

    The agent's level, the period and the previous step explain rewards, but a policy never sees
    them. Where c is above 0, what an action does to the team's reward lasts, so it counts again
    in later steps, less a refund for the part that does not last.
    """

    def __init__(
        self,
        experience: Experience,
        described: Described,
        loads: Loads,
        ridge: float | None,
        control_variate: bool,
    ) -> None:
        self.experience, self.loads, self.ridge = experience, loads, ridge
        self.features, self.log_prior = described.features, described.log_prior
        kinds, actions, steps = (
            described.representation.features.kinds,
            experience.n_actions,
            len(experience.acted),
        )
        room = max(2, CONSTANTS.by_action // actions)
        self.clock = hats(steps, min(CONSTANTS.block, room // 4 + 1), kinds.device)
        self.clock = self.clock[:, : self.clock.shape[1] * ((experience.horizon or 1) > 1)]
        self.size, knots = len(kinds), self.clock.shape[1]
        self.own = min(self.size, room - knots)
        numbers = torch.arange(self.size + knots, device=kinds.device)
        picked = numbers[(numbers < self.own) | (numbers >= self.size)]
        self.design = Design(pad(kinds, (0, knots), value=LAST_KIND + 1), picked, actions)
        brief = min(self.size, 3 * CONSTANTS.block // 2)
        # Within one step the crowd hardly varies, so a step's own fit leaves it out.
        self.brief = Design(kinds[:brief], numbers[: min(brief, room // 4 + 1)], actions, math.inf)
        clock = self.clock[:, None, None].expand(*self.features[:-1].shape[:3], -1)
        timed = torch.cat([self.features[:-1], clock], -1) if knots else self.features[:-1]

        self.now = Regression(experience, timed, self.design, experience.acted, ridge)
        self.mean_move = self.now.sums.sum(0).double() / self.now.heads.sum()
        self.later = None
        if experience.known.any():
            self.later = Regression(experience, timed, self.design, experience.known, ridge)
            self.later.compare_teams(*self._team_terms())
        taken = self.now.taken
        entropy = torch.special.entr(taken.sum((0, 1, 2)) / taken.sum()).sum()
        surprise = -(taken * self.log_prior[:-1]).sum() / taken.sum()
        self.narrow = float((1 - surprise / entropy).nan_to_num(0).clamp(0, 1))  # How predictable
        self.reward = self._fit_reward(control_variate)

    def _team_terms(self, *more: Tensor) -> tuple[Tensor, Tensor]:
        """The loads, `more`, and an ongoing log's periods, each in a block of its own."""
        steps, episodes = self.experience.acted.shape[:2]
        terms = [*self.loads.values.unbind(-1)]
        terms, kinds = [term[..., None] for term in terms] + [*more], self.loads.kinds.tolist()
        if self.experience.horizon is None:
            times = torch.arange(steps, device=self.features.device)
            periods = [hats(steps, knots, times.device) for knots in (4, CONSTANTS.block)]
            periods += [
                one_hot(times % cycle, cycle).float()
                for cycle in CONSTANTS.calendar
                if 2 * cycle <= steps
            ]
            terms += [period[:, None].expand(-1, episodes, -1) for period in periods]
        for term in terms[len(kinds) :]:
            kinds += [max(kinds) + 1] * term.shape[-1]
        joined, active = torch.cat(terms, -1), self.experience.acted.any(-1)
        return joined - joined[active].mean(0), self.loads.kinds.new_tensor(kinds)

    def _fit_reward(self, control_variate: bool) -> Fit:
        experience, now, passes = self.experience, self.now, CONSTANTS.evidence_passes
        self.level = experience.rewards[experience.acted].mean()
        self.rewards = rewards = ((experience.rewards - self.level) * experience.acted).float()
        for some in (passes // 2, passes):
            direct = now.fit_within(rewards, some)
            if now.direct is not None:
                predicted = now.features @ self.design.collapse(direct).float().T
                now.allow_for_agents(rewards - experience.of_moves(predicted))

        left = now.left_to_teams(rewards, direct)[0].view(rewards.shape[:2])
        active = experience.acted.any(-1)
        follows = active & pad(active, (0, 0, 1, -1)) & control_variate

        def previous(terms: Tensor) -> Tensor:
            return pad(terms - terms[active].mean(0), (0, 0, 0, 0, 1, -1)) * follows[..., None]

        before = previous(left[..., None])
        likeness = (
            ((left * before[..., 0]).sum() / before.square().sum()).nan_to_num(0).clamp(0, 0.999)
        )
        moved = self.brief.expand(now.taken.mT @ now.features[..., : len(self.brief.kinds)])
        earlier = previous(self.loads.values), previous(moved / experience.head_count)
        # A first step has no previous one to subtract, so it is far noisier.
        terms, kinds = self._team_terms(before, *earlier)
        count, weights = len(self.loads.kinds), ((1 - likeness) ** 2).where(~follows, 1)
        kinds[count + 1 : 2 * count + 1] = kinds[:count]
        now.compare_teams(terms, kinds, weights)
        fit = now.fit_between(rewards, direct, passes)
        self.by_step, error = self._reward_by_step(now, fit)

        # The crowd and the previous step can both pose as a clock. Each stays only if it explains
        # more than the step itself does.
        for drops_crowd in (True, False) if len(self.by_step) > 1 else ():
            if drops_crowd and not fit.total[:, self.design.of_crowd].any():
                continue
            plainer = self.now.twin(with_crowd=not drops_crowd)
            if not drops_crowd:
                terms, weights = (
                    pad(terms[..., :count], (0, terms.shape[-1] - count)),
                    1 + 0 * weights,
                )
            plainer.compare_teams(terms, kinds, weights)
            other = plainer.fit(rewards, passes)
            by_step, other_error = self._reward_by_step(plainer, other)
            if other_error < error + CONSTANTS.material:
                self.now, fit, self.by_step, error = plainer, other, by_step, other_error

        self.unexplained = torch.cat([one.unexplained for one in self.by_step] or [fit.unexplained])
        self.costs, carry, self.cost_refunds, refund = fit.extras[
            : 2 * count + 1 + moved.shape[-1]
        ].split([count, 1, count, moved.shape[-1]])
        # An episode's end cuts off what would have lasted.
        goes_on = float(active[1:].sum() / active[:-1].sum().clamp_min(1))
        self.carry = float(carry.clamp(-1, 1)) * min(1.0, goes_on)
        refund = self.brief.collapse(refund)
        self.refund = self._centred(pad(refund, (0, fit.total.shape[1] - refund.shape[1])))
        self.lasts = self._centred(fit.total - fit.direct)
        hidden, whole = (
            self._contrast(w) for w in (self.carry * self.lasts + self.refund, fit.total)
        )
        self.hidden = float((hidden / whole).nan_to_num(0).clamp(0, 1))
        self.hides_much = min(self.hidden, self.carry) > 0.5
        return fit

    def _reward_by_step(self, regression: Regression, fit: Fit) -> tuple[list[StepFit], float]:
        """Each step's further fit, and the mean logarithm of the noise that they leave."""
        steps = range(self.experience.horizon or 0)
        found = [self.fit_step(regression, self.rewards, fit, step) for step in steps]
        return found, sum(float(one.log_noise) for one in found) / max(1, len(found))

    def _centred(self, weights: Tensor) -> Tensor:
        """Weights `[actions, D]` whose mean over the logged moves is 0."""
        mean = self.mean_move @ torch.cat(
            [weights[0], (weights - weights[0])[:, self.design.picked].flatten()]
        )
        return weights - pad(mean[None], (0, weights.shape[1] - 1))

    def _contrast(self, weights: Tensor) -> Tensor:
        """The mean square of the logged actions' differences from the log's mix."""
        values = self.features[:-1] @ self.at_step(weights, None).float().T
        values -= (values * self.log_prior[:-1].exp()).sum(-1, keepdim=True)
        return (values.square_() * self.now.taken).sum()

    def at_step(self, weights: Tensor, step: int | None) -> Tensor:
        """Fold the clock's weights into the constant's: `[..., D]`. `None` is a typical step."""
        clock = (
            self.mean_move[self.size : weights.shape[-1]]
            if step is None
            else self.clock[step].double()
        )
        return weights[..., : self.size] + pad(
            (weights[..., self.size :] @ clock)[..., None], (0, self.size - 1)
        )

    def fit_step(self, regression: Regression, targets: Tensor, fit: Fit, step: int) -> StepFit:
        """What one step's own rows add to a `fit` on all steps."""
        at, size = slice(step, step + 1), len(self.brief.kinds)
        if len(targets) == 1 or not regression.used[at].any():
            return StepFit(
                0 * fit.total[:, : self.size], fit.unexplained[at], fit.total.new_zeros(())
            )
        alone = Regression(
            self.experience.at(step),
            self.features[at, ..., :size],
            self.brief,
            regression.used[at],
            self.ridge,
        )
        alone.compare_teams(fit.unexplained[at, :, None][..., :0], self.loads.kinds[:0])
        found = alone.fit(regression.residuals(targets, fit, at), CONSTANTS.evidence_passes // 2)
        noises = (part.noise.clamp_min(1e-8) for part in (alone.direct, alone.between) if part)
        weights = pad(found.total, (0, self.size - size))
        return StepFit(weights, found.unexplained, torch.stack([*noises]).log().sum())

    def doubt(self, regression: Regression, generator: torch.Generator) -> Doubt:
        errors, extras = regression.draws(generator)
        draws = self.at_step(errors, None)[..., : self.own].permute(2, 0, 1).float().contiguous()
        (variances,) = by_blocks(
            lambda features, log_prior: [contrast_variances(features, log_prior, draws)],
            self.features.flatten(0, 2),
            self.log_prior.flatten(0, 2),
        )
        errors = extras[:, : len(self.loads.kinds)] / math.sqrt(len(extras))
        prices = errors.norm(dim=0), errors[:, self.loads.kinds < 0].sum(1).norm()
        return Doubt(draws, variances.view_as(self.log_prior), *prices, regression.noise.float())
