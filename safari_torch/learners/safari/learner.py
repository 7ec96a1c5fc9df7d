"""The default learner: team SAFARI with a deep kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel

from safari_torch.data.trajectories import Trajectories
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.batches import Batches
from safari_torch.learners.safari.capacity import check_budget, note_overuse
from safari_torch.learners.safari.cloning import has_habits, narrowness
from safari_torch.learners.safari.critic import Critic
from safari_torch.learners.safari.crowding import Loads
from safari_torch.learners.safari.features import Described, describe
from safari_torch.learners.safari.market import Market
from safari_torch.learners.safari.network import Network, NetworkFit
from safari_torch.learners.safari.planners import AmountPlanner, LabelPlanner
from safari_torch.learners.safari.planning import Planner, Row
from safari_torch.learners.safari.reward import Reward
from safari_torch.learners.safari.sensing.fitting import note_forgetting
from safari_torch.learners.safari.study import Study, study_log
from safari_torch.learners.settings import (
    check_effort,
    check_pessimism,
    check_weight,
    resolve_horizon,
)
from safari_torch.policies.budgets import Budget, ByAction, read_budget
from safari_torch.policies.head import PessimisticHead
from safari_torch.policies.team import TeamPlan, TeamPolicy
from safari_torch.policies.team_amounts import TeamAmountPolicy
from safari_torch.runtime.monitor import Logging, Monitor
from safari_torch.runtime.seeding import stream

UNLEARNABLE = (
    "The log's own policy cannot be learned from this log: {}. "
    "So this policy may do worse than the log."
)
HABITS = "agents repeat their own actions more often than their states explain"
HIDDEN = "its actions work through something lasting that the model cannot see in the states"


class Solution(NamedTuple):
    """A policy, and the log as the fit saw it."""

    policy: TeamPlan
    study: Study


@dataclass(frozen=True)
class Safari:
    """Pessimistic value iteration on the team's mean embedding.

    The team's value is `Q̃ = mean_i w[a_i] · φ(ω_i) - crowding`, by Bayesian linear regression.
    The policy maximises `Q̃ - Γ + prior_weight · τ · log π_b`, where Γ is β deviations of an
    action's difference from the log's mix, and τ is the deviation of a typical logged action's.

    Args:
        kernel: `deep`, a name that `make_kernel` knows, or any GPyTorch kernel, which is copied.
        lengthscale: Of the kernel on the states.
        beta: The weight of Γ.
        ridge: λ, for every weight. By default the evidence sets one for each block.
        prior_weight: The weight of the cloned logging policy.
        discount: By default 1, or less with no deadline, or where actions change something hidden.
        horizon: By default the longest episode.
        standardize: Scale each state column to a variance of about 1.
        reward_range: The range of the team's reward, which then bounds the team's value.
        mean_field: Whether agents may look at the crowd and their neighbours.
        control_variate: Whether the previous reward may be used to cancel lasting noise.
        effort: Scales the training time.
        budget: The most agents that may take an action at one step, by its index or label. A
            number below 1 is a share of those present.
        prices: What each action takes from one purse.
        spend: That purse, for each step.
        memory: Let the policy see a summary of each agent's own history. It then acts through
            `policy.start()`.

    Example:
        >>> from safari_torch.envs import Linear
        >>> log = Linear(horizon=3).collect("random", episodes=20)
        >>> Safari(effort=0.01).fit(log).act(log.observations[0, 0], step=0).shape
        torch.Size([10])
    """

    kernel: str | Kernel = "deep"
    lengthscale: float | None = None
    beta: float | None = None
    ridge: float | None = None
    prior_weight: float | None = None
    discount: float | None = None
    horizon: int | None = None
    standardize: bool = True
    reward_range: Sequence[float] | None = None
    mean_field: bool = True
    control_variate: bool = True
    effort: float = 1.0
    seed: int = 0
    device: str | torch.device = "auto"
    budget: ByAction | None = None
    prices: ByAction | None = None
    spend: float | None = None
    memory: bool = False

    def __post_init__(self) -> None:
        check_pessimism(self.beta, self.ridge, self.reward_range)
        check_effort(self.effort, self.discount)
        check_weight("prior_weight", self.prior_weight)

    def fit(self, log: Trajectories, monitor: Monitor | None = None) -> TeamPlan:
        """Learn a policy from `log`."""
        return self.solve(log, monitor).policy

    @torch.no_grad()
    def solve(self, log: Trajectories, monitor: Monitor | None = None) -> Solution:
        """As `fit`, keeping the study too."""
        monitor = monitor or Logging()
        resolve_horizon(log, self.horizon)
        check_budget(self.limits(log), log)
        study = study_log(
            log,
            monitor,
            horizon=self.horizon,
            effort=self.effort,
            seed=self.seed,
            device=self.device,
            kernel=self.kernel,
            lengthscale=self.lengthscale,
            standardize=self.standardize,
            mean_field=self.mean_field,
            memory=self.memory,
        )
        if not (self.memory or log.is_widened):
            note_forgetting(study.log, study.experience.horizon, self.seed, monitor)
        batches = Batches(study, self.effort, monitor)

        def preview(network: Network, updates: int) -> None:
            done = updates / batches.schedule.updates
            monitor.preview(lambda: self.plan(study, network, Monitor()).policy, updates, done)

        network = NetworkFit(batches, self.control_variate).run(monitor, preview)
        return self.plan(study, network, monitor)

    def plan(self, study: Study, network: Network, monitor: Monitor) -> Solution:
        """Everything after the network's training: the critic, the backups and the actor."""
        described = describe(study, network)
        loads, narrow = Loads.of_shares(described), narrowness(described)
        reward = Reward(
            Critic(described, loads, study.log.labels, self.ridge), self.control_variate
        )
        generator = stream(self.seed, "crowding", study.log.device)
        has_crowds = int(study.log.heads.max()) > 1
        is_tried = has_crowds and described.experience.trials > CONSTANTS.block
        crowded = is_tried and loads.with_hinges(study.experience, reward.unexplained, generator)
        if crowded:
            reward = Reward(
                Critic(described, crowded, study.log.labels, self.ridge), self.control_variate
            )
        planner, plan = self._solved(study, reward, narrow, bool(crowded), monitor)
        if has_crowds and not crowded and planner.herds(plan):
            planner, plan = self._solved(study, reward, narrow, True, monitor)

        if has_habits(described):
            monitor.note(UNLEARNABLE.format(HABITS))
        elif reward.hides_much and narrow > CONSTANTS.material:
            monitor.note(UNLEARNABLE.format(HIDDEN))
        if isinstance(planner, LabelPlanner) and has_crowds:
            note_overuse(planner, plan, study.log.labels, monitor)
        monitor.chose(
            {
                "beta": planner.head.beta,
                "prior_weight": planner.head.prior_weight,
                "discount": planner.discount,
                "persistence": reward.carry,
                "splits": float(planner.splits),
            }
        )
        return Solution(_policy(study, described, planner, plan), study)

    def limits(self, log: Trajectories) -> Budget | None:
        """The budget, for the actions of `log`."""
        return read_budget(log.labels, self.budget, self.prices, self.spend)

    def _solved(
        self, study: Study, reward: Reward, narrow: float, splits: bool, monitor: Monitor
    ) -> tuple[Planner, Row]:
        """Under a budget, plans and the prices of capacity are worked out in turn."""
        planner = self._planner(study, reward, narrow, splits)
        is_priced = planner.budget is not None and not splits and reward.critic.later is not None
        if isinstance(planner, LabelPlanner) and is_priced and study.log.n_agents > 1:
            market = Market(planner)
            for _ in monitor.track(range(CONSTANTS.repricings), "pricing capacity"):
                prices = market.prices(planner, planner.solve())
                planner = planner.at_prices(prices)
        return planner, planner.solve(monitor)

    def _planner(self, study: Study, reward: Reward, narrow: float, splits: bool) -> Planner:
        # The posterior is too sure where it cannot see all that the log's decisions relied on:
        # because that is hidden, or because many actions leave each one few features.
        least, if_cramped, if_hidden = CONSTANTS.prior_weights
        cramped = 1 - reward.critic.own / reward.critic.size
        odds = narrow / max(1 - narrow, 0.1)
        weight = least + odds * max(if_cramped * cramped, if_hidden * reward.hidden)
        # With no deadline, errors in the values pile up and make every end look bad, and nothing
        # urges a policy on. So it is more careful, and looks about one longest episode ahead.
        open_ended = study.fields["open_ended"]
        head = PessimisticHead(
            beta=CONSTANTS.beta * (1 + open_ended) if self.beta is None else self.beta,
            prior_weight=weight if self.prior_weight is None else self.prior_weight,
        )
        discount = 1 - reward.hidden * (1 - CONSTANTS.discounts[0])
        discount = min(discount, 1 - open_ended / (study.experience.horizon or 1))
        discount = discount if self.discount is None else self.discount
        limits = None
        if self.reward_range is not None:
            low, high = (end / study.experience.unit for end in self.reward_range)
            # Steps after an early end pay 0.
            limits = (min(low, 0), max(high, 0)) if study.experience.agents_end else (low, high)
        planner = LabelPlanner if study.amounts is None else AmountPlanner
        return planner(reward, head, discount, open_ended, splits, limits, self.limits(study.log))


def _policy(study: Study, described: Described, planner: Planner, plan: Row) -> TeamPlan:
    bounds = None
    if planner.reward_range is not None and study.experience.horizon is not None:
        bounds = plan.remaining[:, None] * plan.remaining.new_tensor(planner.reward_range)
    kind: Any = TeamPolicy
    if described.climber is not None:
        turns, narrowing = CONSTANTS.climbs[planner.splits]
        climber = described.climber.but(turns=turns, narrowing=narrowing)
        kind = partial(TeamAmountPolicy, climber=climber)
    policy = kind(
        **study.fields,
        representation=described.representation,
        head=planner.head,
        weights=plan.weights,
        draws=torch.stack([planner.now.draws, planner.later.draws]),
        scales=plan.scales,
        crowding=planner.critic.loads.priced(plan.prices) if planner.splits else None,
        bounds=bounds,
        budget=planner.budget,
        unit=study.experience.unit,
    )
    policy.check()
    return policy
