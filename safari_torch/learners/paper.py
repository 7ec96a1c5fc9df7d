"""Algorithm 1 of the paper, with exact kernel mean embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.amounts import AmountScale
from safari_torch.embeddings.exact import MeanEmbedding
from safari_torch.embeddings.kernels import pairwise, resolve_kernel
from safari_torch.embeddings.scaling import Scaling, sample_states
from safari_torch.learners.loop import Backup, backward_induction
from safari_torch.learners.schedules import theorem_beta
from safari_torch.learners.settings import check_pessimism, is_open_ended, resolve_horizon
from safari_torch.policies.exact import ExactPlan, ExactPolicy, ExactStep
from safari_torch.policies.exact_amounts import ExactAmountPolicy, ExactAmountStep, grid, likeness
from safari_torch.policies.head import PessimisticHead
from safari_torch.policies.policy import log_fields
from safari_torch.posteriors.gram import GramPosterior
from safari_torch.runtime.devices import resolve_device
from safari_torch.runtime.errors import SettingError, require
from safari_torch.runtime.memory import spare_bytes
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import stream

LENGTHSCALE_SAMPLE = 1024
# Rounding in single kernel values averages out over two crowds, and the ridge damps the rest.
ROUNDING_PER_RIDGE, ENOUGH_TO_AVERAGE = 1e-5, 12
# The policy keeps a Cholesky factor for each step and action: 8 GB at this limit.
MAX_FACTOR_ENTRIES = 10**9
MAX_EPISODES, GRAM_COPIES = 15_000, 4


@dataclass(frozen=True)
class PaperSafari:
    """Algorithm 1: one kernel ridge regression a step, on one agent of each episode.

    The first present agent is the representative and the reward is the team's. The kernel is
    `K((s, d, a), (t, e, b)) = k(s, t) · <μ(d), μ(e)> · [a = b]`, where `d` and `e` are the other
    agents, and `Q̂_h = clip(Q̃_h - Γ_h, 0, H - h)` in rewards mapped onto [0, 1]. For amounts, an RBF
    kernel stands for `[a = b]`, and the choice is among a grid of candidates.

    Args:
        kernel: A name that `make_kernel` knows, or any GPyTorch kernel, which is copied.
        lengthscale: For a named kernel, by default the median distance between states.
        beta: The weight of Γ, or with a `schedule` the theorem's constant c.
        schedule: Take β from Theorem 1, for a `finite`, `exponential` or `polynomial` spectrum.
        decay: The schedule's γ.
        delta: The schedule's δ.
        ridge: The paper's λ.
        horizon: H, by default the longest episode.
        standardize: Scale each state column to variance 1, and centre each step's targets.
        own_reward: Regress the representative's own reward, as the theorem's `r(ω, a)` is, and
            not the team's, in which its action counts for one n-th.
        reward_range: The rewards that map to 0 and 1, by default the log's extremes.
    """

    kernel: str | Kernel = "rbf"
    lengthscale: float | None = None
    beta: float = 1.0
    ridge: float = 1.0
    horizon: int | None = None
    standardize: bool = True
    reward_range: Sequence[float] | None = None
    schedule: str | None = None
    decay: float | None = None
    delta: float = 0.05
    seed: int = 0
    device: str | torch.device = "auto"
    own_reward: bool = False

    def __post_init__(self) -> None:
        check_pessimism(self.beta, self.ridge, self.reward_range)

    @torch.no_grad()
    def fit(self, log: Trajectories, monitor: Monitor | None = None) -> ExactPlan:
        """Learn a policy from `log`. The policy holds the logged states."""
        monitor = monitor or Monitor()
        horizon = resolve_horizon(log, self.horizon)
        if horizon is None:
            raise SettingError("algo=paper needs episodes; use algo=safari on an ongoing log")
        require(log.types is None, "algo=paper needs like agents; use algo=safari for types")
        device = resolve_device(self.device)
        _check_size(log, horizon, device)
        log = log.to(device)
        scaling = Scaling.fit(log, self.standardize)
        sample = sample_states(log, LENGTHSCALE_SAMPLE, stream(self.seed, "lengthscale"))
        kernel = resolve_kernel(self.kernel, self.lengthscale, scaling(sample))
        rewards = _own_rewards(log) if self.own_reward else log.team_rewards
        low, high = self.reward_range or _logged_range(log, rewards, horizon)
        regression = _StepRegression(
            self, log, rewards, horizon, scaling, kernel, low, high - low, monitor
        )
        beta = self.beta
        if self.schedule is not None:
            actions = log.n_actions if regression.scale is None else len(grid(regression.scale))
            sizes = len(log), horizon, log.n_features, actions
            beta = theorem_beta(self.schedule, beta, *sizes, self.decay, self.delta)
            monitor.chose({"beta": beta})
        head = PessimisticHead(beta=beta, prior_weight=0.0)
        steps = monitor.track(range(horizon)[::-1], "value iteration")
        backward_induction(regression, head, steps, monitor)
        if kernel.has_lengthscale:
            monitor.chose({"lengthscale": float(kernel.lengthscale.mean())})
        kind: Any = ExactPolicy
        if regression.scale is not None:
            kind = partial(ExactAmountPolicy, scale=regression.scale)
        return kind(
            **log_fields(log, horizon, is_open_ended(log, self.horizon), log.device),
            scaling=scaling,
            kernel=kernel,
            head=head,
            steps=regression.steps[::-1],
            reward_low=float(low),
            reward_span=float(high - low),
        )


@dataclass
class _StepRegression:
    """Each step's own regression. Values are kept for the episodes that reach the step."""

    settings: PaperSafari
    log: Trajectories
    rewards: Tensor  # [E, T]
    horizon: int
    scaling: Scaling
    kernel: Kernel
    low: float
    span: float
    monitor: Monitor

    def __post_init__(self) -> None:
        self.steps: list[ExactStep] = []
        self.scale = AmountScale.fit(self.log) if self.log.has_amounts else None

    def backup(self, step: int, next_values: Tensor | None) -> Backup:
        log, ridge = self.log, self.settings.ridge
        episodes = log.present[:, step].any(-1).nonzero()[:, 0]
        present, acted = log.present[episodes, step], log.acted[episodes, step]
        leader = (present.byte() + acted.byte()).argmax(-1)
        crowds = self.scaling(log.observations[episodes, step]).where(present[..., None], 0)
        own = crowds[torch.arange(len(episodes), device=log.device), leader]
        crowds, others = _without(crowds, present, leader)
        tolerance = ROUNDING_PER_RIDGE * ridge if crowds.shape[1] >= ENOUGH_TO_AVERAGE else 0.0
        embedding = MeanEmbedding(self.kernel, tolerance)
        gram = self.monitor.remember("gram", lambda: embedding(crowds, None, others)).to(own)
        gram = pairwise(self.kernel, own, own) * gram

        targets, known = (array[episodes] for array in self._targets(step, next_values))
        actions, joint = log.actions[episodes, step, leader], gram
        kind: Any = ExactStep
        if self.scale is None:
            groups = [(known & (actions == x)).nonzero()[:, 0] for x in range(log.n_actions)]
        else:
            groups, amounts = [known.nonzero()[:, 0]], self.scale(actions).double()
            joint = gram * likeness(amounts, amounts)
            kind = partial(ExactAmountStep, amounts=amounts[known], candidates=grid(self.scale))
        rows = torch.cat(groups)
        centre = float(targets[rows].mean()) if self.settings.standardize and len(rows) else 0.0
        posteriors = [
            GramPosterior.fit(joint[group[:, None], group], targets[group] - centre, ridge)
            for group in groups
        ]
        fitted = kind(
            own=own[rows],
            crowds=crowds[rows],
            others=others[rows],
            posteriors=posteriors,
            centre=centre,
            steps_left=self.horizon - step,
        )
        self.steps.append(fitted)
        belief = fitted.belief(gram[:, rows], gram.diagonal(), log.legal[episodes, step, leader])
        errors = ridge * torch.cat([posterior.coefficients for posterior in posteriors])
        residual = float(errors.norm()) / max(1, len(rows)) ** 0.5
        dimension = sum(posterior.effective_dimension() for posterior in posteriors)
        return Backup(belief, residual, dimension, self.span)

    def _targets(self, step: int, next_values: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each episode's mapped reward plus next value, and whether that is known."""
        log = self.log
        rewards = (self.rewards[:, step] - self.low) / self.span
        if next_values is None:
            return rewards, log.active[:, step]
        # After a true end each step pays 0 in the user's units, so the shift is no bonus for
        # staying alive.
        future = torch.full_like(rewards, -self.low / self.span * (self.horizon - step - 1))
        continues = log.present[:, step + 1].any(-1)
        future[continues] = next_values
        return rewards + future, log.active[:, step] & (continues | log.terminated[:, step])


def _without(crowds: Tensor, present: Tensor, leader: Tensor) -> tuple[Tensor, Tensor]:
    """Drop each population's leader; one who is alone stays, as its own crowd."""
    if crowds.shape[1] == 1:
        return crowds, present
    slots = torch.arange(crowds.shape[1] - 1, device=crowds.device)
    slots = slots + (slots >= leader[:, None])
    slots[:, 0] = torch.where(present.sum(-1) == 1, leader, slots[:, 0])
    return crowds.take_along_dim(slots[..., None], 1), present.gather(1, slots)


def _of_leaders(log: Trajectories, values: Tensor) -> Tensor:
    """`[E, T, n] -> [E, T]`: the values of the first agents who act."""
    return values.gather(-1, log.acted.byte().argmax(-1, keepdim=True))[..., 0]


def _own_rewards(log: Trajectories) -> Tensor:
    require(
        log.rewards.ndim == 3, "own_reward needs each agent's reward, but the log has the team's"
    )
    return _of_leaders(log, log.rewards).where(log.active, 0).double()


def _logged_range(log: Trajectories, rewards: Tensor, horizon: int) -> tuple[float, float]:
    rewards = rewards[:, :horizon][log.active[:, :horizon]]
    low, high = float(rewards.min()), float(rewards.max())
    if log.terminated[:, : horizon - 1].any():
        low, high = min(low, 0.0), max(high, 0.0)
    return low, high if high > low else low + 1


def check_episodes(
    episodes: int, horizon: int, agreement: float, values: int, device: torch.device
) -> None:
    """Refuse too many episodes. `agreement` is the chance that two of them take the same action,
    and `values` the size of one population's states.
    """
    squared = 8 * (horizon * agreement + GRAM_COPIES)
    linear = 8 * horizon * values / (2 * squared)
    fitting = (linear**2 + spare_bytes(device) / squared) ** 0.5 - linear
    most = int(min(MAX_EPISODES, (MAX_FACTOR_ENTRIES / horizon / agreement) ** 0.5, fitting))
    require(
        episodes <= most,
        f"algo=paper takes at most {most} episodes of this kind here, not {episodes}, as its "
        f"memory grows with their square: set data.episodes={int(0.7 * most)}, or algo=safari",
    )


def _check_size(log: Trajectories, horizon: int, device: torch.device) -> None:
    agreement = 1.0
    if not log.has_amounts:
        counts = _of_leaders(log, log.actions)[:, :horizon][log.active[:, :horizon]].bincount()
        agreement = float((counts / counts.sum()).square().sum())
    check_episodes(len(log), horizon, agreement, log.n_agents * log.n_features, device)
    empty = (~log.active[:, :horizon].any(0)).nonzero().flatten().tolist()
    require(not empty, f"algo=paper regresses each step alone, but no one acts at steps {empty}")
