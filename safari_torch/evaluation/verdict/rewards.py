"""The judge's model of the reward, with whatever else explains it taken out."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.embeddings.layers import hats
from safari_torch.evaluation.verdict.errors import Term
from safari_torch.evaluation.verdict.panel import FEWEST_UNITS, Panel, group_means
from safari_torch.evaluation.verdict.regressions import SURELY, Linear, ridges
from safari_torch.evaluation.verdict.sieve import Sieve
from safari_torch.learners.constants import CONSTANTS

# Differences between agents or periods count this much where they may be confounded: enough to
# be used where nothing else measures an effect.
BETWEEN = 1e-2


class Rewards:
    """`r = w·x + the period's level + the agent's + ε`.

    A team's reward whose errors last has `c · r + v·x` of the step before too, as something that
    the states do not show may carry an action's effect on.

    Attributes:
        columns: `[K]`, the feature behind each regressor, or -1. The first D are `x` itself.
        lagged: The regressors `v`, where there are any. `c` follows them.
    """

    def __init__(self, panel: Panel, sieve: Sieve, inputs: Tensor) -> None:
        self.panel, self.sieve, paid = panel, sieve, panel.paid
        self.periods = paid.step * (panel.is_episodic or panel.sees_teams)
        if panel.compares_periods:  # A level would hide the team.
            self.periods = 0 * paid.step
        if not panel.sees_teams and int(panel.log.heads.max()) > 1:
            self.periods = paid.step * panel.episodes + paid.episode
        is_shared = len(self.periods) >= 2 * len(self.periods.unique()) > 2
        self.by_period, self.by_agent = (1 - BETWEEN) * is_shared, 0 * panel.rewards
        self.scales, size = 1 + self.by_agent, inputs.shape[1]
        self.columns, self.lagged = torch.arange(size, device=inputs.device), slice(size, size)
        if not is_shared:
            inputs = self._with(inputs, _calendar(panel))
        self.fit = self._fitted(inputs)
        if panel.own_rewards:
            self._allow_for_agents(inputs)
        else:
            self._allow_for_carry(inputs)

    @property
    def carries(self) -> bool:
        return self.lagged.stop > self.lagged.start

    def among(self, features: Tensor) -> Tensor:
        """`[K]`: the regressors that go with some `features` `[D]`."""
        return pad(features, (0, 1), value=True)[self.columns]

    def weights(self, features: Tensor) -> Tensor:
        """`[K]`, of a fit on some `features` `[D]`."""
        return self.fit.solve(self.fit.moment[:, 0], self.among(features))

    def term(self, representer: Tensor) -> Term:
        """The error of the figure that has this `representer` `[K]`."""
        return Term(self.panel.paid, self.fit.inputs @ representer, self.residuals)

    @property
    def targets(self) -> Tensor:
        return self.fit.targets[:, 0]

    @cached_property
    def residuals(self) -> Tensor:
        return self.fit.residuals(self.scales.new_ones(1))

    @property
    def likeness(self) -> float:
        """The residuals' correlation with those of the step before, if that is surely above 0."""
        before, left = self.panel.paid_before, self.fit.beyond(self.targets)
        found = float((left * left[before])[before >= 0].sum() / left.square().sum())
        return found if found > SURELY / len(left) ** 0.5 else 0.0

    def levelled(self, values: Tensor) -> Tensor:
        """`[rows, k]`, less the agents' and the periods' levels."""
        for share, groups in (
            (self.by_agent, self.panel.paid.agent),
            (self.by_period, self.periods),
        ):
            share = share + 0 * self.scales
            if share.any():
                values = values.addcmul(
                    share[:, None], values.mean(0) - group_means(values, groups)
                )
        return values * self.scales[:, None]

    def _with(self, inputs: Tensor, more: Tensor, columns: Tensor | int = -1) -> Tensor:
        self.columns = torch.cat([self.columns, self.columns.new_zeros(more.shape[1]) + columns])
        return torch.cat([inputs, more], 1)

    def _fitted(self, inputs: Tensor) -> Linear:
        panel, is_plain = self.panel, self.among(self.sieve.is_plain)
        is_plain[len(self.sieve.is_plain) :] = False
        rewards = self.levelled(panel.rewards[:, None])
        return Linear(self.levelled(inputs), rewards, panel.folds(panel.paid), ridges(is_plain))

    def _allow_for_agents(self, inputs: Tensor) -> None:
        """Levels go in full where agents were treated differently for good. Otherwise they cannot
        confound, and only as much goes as generalised least squares would take."""
        agents, fit = self.panel.paid.agent, self.fit
        if len(agents.unique()) in (1, len(agents)):
            return
        mains, states = ~self.among(self.sieve.mains < 0), self.among(self.sieve.of_state)
        surprises = fit.inputs[:, mains] - fit.inputs @ fit.solve(fit.gram[:, mains], states)
        (share, _), (_, sureness) = (
            lasting(fit.beyond(fit.targets), agents),
            lasting(surprises, agents),
        )
        odds = share / (1 - share)
        self.by_agent = 1 - (1 + odds * agents.bincount()[agents].double()).rsqrt()
        if sureness > SURELY:
            self.by_agent = self.by_agent.clamp_min(1 - BETWEEN)
        self.fit = self._fitted(inputs)

    def _allow_for_carry(self, inputs: Tensor) -> None:
        if self.likeness < 0.5:
            return
        before = self.panel.paid_before
        follows = before >= 0
        brief = self.sieve.is_coarse.nonzero()[:, 0]
        self.lagged = slice(inputs.shape[1], inputs.shape[1] + len(brief))
        earlier = torch.cat([inputs[:, brief], self.panel.rewards[:, None]], 1)[before]
        inputs = self._with(inputs, earlier * follows[:, None], pad(brief, (0, 1), value=-1))
        self.scales = follows.double()  # A first step has nothing to go on from.
        self.fit = self._fitted(inputs)


def _calendar(panel: Panel) -> Tensor:
    """`[rows, ·]`: a trend and cycles, for a record that cannot have a level for each period."""
    steps, device = panel.steps, panel.rewards.device
    if panel.is_episodic or steps < 4 * FEWEST_UNITS:
        return panel.rewards[:, None][:, :0]
    times = torch.arange(steps, device=device)
    terms = [hats(steps, 4, device)]
    terms += [one_hot(times % n, n).float() for n in CONSTANTS.calendar if 8 * n <= steps]
    found = torch.cat(terms, 1)[panel.paid.step].double()
    return found - found.mean(0)


def lasting(residuals: Tensor, groups: Tensor) -> tuple[float, float]:
    """The share of the variance that a group's rows have in common, and its errors from 0."""
    residuals, sizes = residuals - residuals.mean(0), groups.bincount()
    pairs, squares = (sizes * (sizes - 1)).sum(), residuals.square().sum()
    sums = (group_means(residuals, groups).square().sum(1) * sizes[groups]).sum()
    share = ((sums - squares) / pairs / (squares / len(groups))).nan_to_num(0).clamp(0, 0.999)
    return float(share), float(share * (pairs / 2).sqrt())
