"""The default learner: team SAFARI with a deep kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.data.trajectories import Trajectories
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.batches import Batches
from safari_torch.learners.safari.critic import Critic
from safari_torch.learners.safari.crowding import Loads
from safari_torch.learners.safari.features import Described, describe
from safari_torch.learners.safari.network import Network, NetworkFit
from safari_torch.learners.safari.planning import Planner, Row
from safari_torch.learners.safari.study import Study, study_log
from safari_torch.learners.settings import check_effort, check_pessimism
from safari_torch.policies.head import PessimisticHead
from safari_torch.policies.team import TeamPolicy
from safari_torch.runtime.errors import require
from safari_torch.runtime.monitor import Logging, Monitor
from safari_torch.runtime.seeding import stream


class Solution(NamedTuple):
    """A policy, and the model of the log that it came from."""

    policy: TeamPolicy
    study: Study
    planner: Planner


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
        discount: By default 1, or less where actions change something that the log does not show.
        horizon: By default the longest episode.
        standardize: Scale each state column to a variance of about 1.
        reward_range: The range of the team's reward, which then bounds the team's value.
        mean_field: Whether agents may look at the crowd and their neighbours.
        control_variate: Whether the previous reward may be used to cancel lasting noise.
        effort: Scales the training time.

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

    def __post_init__(self) -> None:
        check_pessimism(self.beta, self.ridge, self.reward_range)
        check_effort(self.effort, self.discount)
        weight = self.prior_weight
        require(
            weight is None or 0 <= weight < math.inf,
            f"prior_weight must be 0 or more, not {weight}",
        )

    def fit(self, log: Trajectories, monitor: Monitor | None = None) -> TeamPolicy:
        """Learn a policy from `log`."""
        return self.solve(log, monitor).policy

    @torch.no_grad()
    def solve(self, log: Trajectories, monitor: Monitor | None = None) -> Solution:
        """As `fit`, keeping the model too, which can then judge other policies."""
        monitor = monitor or Logging()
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
        )
        batches = Batches(study, self.effort, monitor.pool)

        def preview(network: Network, updates: int) -> None:
            done = updates / batches.schedule.updates
            monitor.preview(lambda: self.plan(study, network, Monitor()).policy, updates, done)

        network = NetworkFit(batches, self.control_variate).run(monitor, preview)
        return self.plan(study, network, monitor)

    def plan(self, study: Study, network: Network, monitor: Monitor) -> Solution:
        """Everything after the network's training: the critic, the backups and the actor."""
        experience, generator = study.experience, stream(self.seed, "crowding", study.log.device)
        described = describe(study, network, isinstance(self.kernel, str) and self.kernel == "deep")
        loads = Loads.of_shares(experience, described)
        critic = Critic(experience, described, loads, self.ridge, self.control_variate)
        _check_clone(critic, monitor)
        planner = self._planner(study, critic, splits=False)
        plan = planner.solve(monitor)

        # Agents who each take their best action may herd. If so, plan again with that priced in.
        rewards = critic.rewards.sum(-1) / experience.head_count
        crowded = loads.with_hinges(
            rewards, critic.unexplained, experience.acted.any(-1), generator
        )
        futures, left = planner.futures
        crowded = crowded.with_hinges(futures, left, left != 0, generator)
        if crowded is not loads:
            critic = Critic(experience, described, crowded, self.ridge, self.control_variate)
        if crowded is not loads or _herds(planner, plan):
            planner = self._planner(study, critic, splits=True)
            plan = planner.solve(monitor)
        head = planner.head
        monitor.chose(
            {
                "beta": head.beta,
                "prior_weight": head.prior_weight,
                "discount": planner.discount,
                "persistence": critic.carry,
                "splits": float(planner.splits),
            }
        )
        return Solution(_policy(study, described, planner, plan), study, planner)

    def _planner(self, study: Study, critic: Critic, splits: bool) -> Planner:
        # The posterior is too sure where it cannot see all that the log's decisions relied on.
        blind = max(critic.hidden, 1 - critic.own / critic.size)
        weight = CONSTANTS.prior_weight + CONSTANTS.hidden_weight * blind * critic.narrow
        head = PessimisticHead(
            beta=CONSTANTS.beta if self.beta is None else self.beta,
            prior_weight=weight if self.prior_weight is None else self.prior_weight,
        )
        discount = 1 - critic.hidden * (1 - CONSTANTS.hidden_discount)
        limits = None
        if self.reward_range is not None:
            low, high = (end / study.experience.unit for end in self.reward_range)
            # Steps after an early end pay 0.
            limits = (min(low, 0), max(high, 0)) if study.experience.agents_end else (low, high)
        discount = discount if self.discount is None else self.discount
        return Planner(critic, head, discount, study.fields["open_ended"], splits, limits)


def _herds(planner: Planner, plan: Row) -> bool:
    """Whether the greedy choices' crowding may cost a good part of what those choices gain."""
    critic, cost, gain = planner.critic, plan.prices.new_zeros(()), plan.prices.new_zeros(())
    for step, frames, row in planner.own_steps(plan):
        belief, shares = planner.believe(row, step, frames), planner.shares[frames].flatten(0, 1)
        chosen = one_hot(planner.head(belief).action, belief.mean.shape[1]) * shares.view(-1, 1)
        usual = critic.log_prior[frames].exp().flatten(0, 2) * shares.view(-1, 1)
        gain += ((chosen - usual) * belief.mean).sum()
        shown = critic.loads.shown[frames].flatten(0, 1)
        embedding = shown.mT @ chosen.unflatten(0, shares.shape)
        costs, _ = critic.loads.priced(row.prices[None])(embedding, shown.new_zeros(1).long())
        cost += (costs * shares.sum(1)).sum()
    return bool(4 * cost > gain > 0)


def _check_clone(critic: Critic, monitor: Monitor) -> None:
    """Say so if the log's decisions seem to have relied on something that the clone misses."""
    experience = critic.experience
    pairs, taken = (
        experience.acted[1:] & experience.acted[:-1],
        experience.cells % experience.n_actions,
    )
    chances, slots = critic.log_prior[:-1].exp().flatten(2), experience.cells - taken

    def surplus(earlier: Tensor) -> Tensor:
        """How much more often than the clone expects agents take these `earlier` actions."""
        expected = chances[1:].gather(2, slots[1:] + earlier)
        return ((taken[1:] == earlier).float() - expected)[pairs].mean()

    # What all agents follow together, such as a roll-out, is the period's doing.
    together = surplus(taken[:-1].roll(1, 2)).relu() * (taken.shape[2] > 1)
    if surplus(taken[:-1]) - together > CONSTANTS.habit + 2 / pairs.sum().sqrt():
        sign = "agents repeat their own actions more often than their states explain"
    elif critic.hides_much and critic.narrow > CONSTANTS.material:
        sign = "its actions work through something lasting that the model cannot see in the states"
    else:
        return
    monitor.note(
        f"The log's own policy cannot be learned from this log: {sign}. "
        "So this policy may do worse than the log."
    )


def _policy(study: Study, described: Described, planner: Planner, plan: Row) -> TeamPolicy:
    bounds = None
    if planner.reward_range is not None and study.experience.horizon is not None:
        bounds = plan.remaining[:, None] * plan.remaining.new_tensor(planner.reward_range)
    policy = TeamPolicy(
        **study.fields,
        representation=described.representation,
        head=planner.head,
        weights=plan.weights,
        draws=torch.stack([planner.now.draws, planner.later.draws]),
        scales=plan.scales,
        crowding=planner.critic.loads.priced(plan.prices) if planner.splits else None,
        bounds=bounds,
        unit=study.experience.unit,
    )
    policy.check()
    return policy
