"""The default learner: team SAFARI with a deep kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.deep import DeepFeatures, MetaStateFeatures
from safari_torch.errors import require
from safari_torch.learners.head import PessimisticHead
from safari_torch.learners.monitor import Monitor
from safari_torch.learners.settings import check_effort, check_pessimism
from safari_torch.learners.split.model import TeamModel
from safari_torch.learners.split.search import find_split
from safari_torch.learners.team.budget import MOST_MOVES
from safari_torch.learners.team.experience import Kept
from safari_torch.learners.team.planning import ONGOING_BACKUPS, Plan, Planner
from safari_torch.learners.team.policy import Described, Describer, TeamPolicy
from safari_torch.learners.team.representation import Representation, RepresentationFit
from safari_torch.learners.team.study import Study, study_log
from safari_torch.learners.team.surroundings import thin
from safari_torch.learners.team.survey import Findings
from safari_torch.learners.team.tuning import Choices, tune
from safari_torch.memory import by_blocks
from safari_torch.pool import Pool
from safari_torch.seeding import stream

DEEP_LANDMARKS, FIXED_LANDMARKS, FEATURE_SAMPLE = 32, 192, 4096
# The closed-form head takes whole episodes, up to this many moves times backups.
HEAD_WORK, FEWEST_MOVES = 60_000_000, 30_000
PREVIEW_EFFORT = 0.05


class Solution(NamedTuple):
    """A policy, and the model of the log that it came from."""

    policy: TeamPolicy
    log: Trajectories  # The part that was used
    findings: Findings
    planner: Planner
    team_model: TeamModel | None  # Where the policy splits like agents


@dataclass(frozen=True)
class Safari:
    """Pessimistic value iteration on the team's mean embedding.

    The team's value is `Q̃ = mean_i w_a · φ(ω_i)`, by ridge regression, and each agent picks
    `argmax_a Q̃ - Γ + prior_weight · σ · log π_b`, with `Γ = β · σ · (φᵀ(G + λI)⁻¹φ)^(1/2)` and σ
    the regression's noise. Every setting left at `None` is chosen from held-out data.

    Args:
        kernel: `deep`, a name that `make_kernel` knows, or any GPyTorch kernel, which is copied.
        lengthscale: Of the kernel on the states.
        beta: The weight of Γ.
        ridge: λ.
        prior_weight: The weight of the cloned logging policy.
        discount: Below 1, a shorter view that stands in for the summed reward.
        horizon: By default the longest episode.
        standardize: Scale each state column to variance 1.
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
        monitor = monitor or Monitor()
        study = study_log(
            log,
            monitor,
            horizon=self.horizon,
            effort=self.effort,
            seed=self.seed,
            device=self.device,
            kernel="rbf" if self._is_deep else self.kernel,
            lengthscale=self.lengthscale,
            landmarks=self._landmarks,
            standardize=self.standardize,
            mean_field=self.mean_field,
        )
        if not self.control_variate:
            study = replace(study, findings=replace(study.findings, persistence=0.0))
        fit = RepresentationFit(study.experience, study.findings, study.generator)

        def preview(model: Representation, updates: int, progress: float) -> None:
            quick = replace(self, effort=PREVIEW_EFFORT)
            monitor.preview(
                lambda: quick._solve(study, fit, model, Monitor()).policy, updates, progress
            )

        return self._solve(study, fit, fit.run(self.effort, monitor, preview), monitor)

    @property
    def _is_deep(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "deep"

    @property
    def _landmarks(self) -> int:
        return DEEP_LANDMARKS if self._is_deep else FIXED_LANDMARKS

    def _solve(
        self, study: Study, fit: RepresentationFit, model: Representation, monitor: Monitor
    ) -> Solution:
        """Everything after the network's training, in closed form."""
        planner, describer, kept = self._planner(study, fit, model, monitor.pool)
        coupled = study.findings.surroundings.encoder.crowd is not None
        given = Choices(self.beta, self.prior_weight, self.discount)
        head, discount, noise = tune(planner, given, coupled)
        plan = planner.solve(discount, head, noise, monitor)
        policy = self._policy(study, planner, describer, head, plan)
        split = find_split(
            study.experience, kept, planner, plan, policy, self.effort, self.seed, monitor
        )
        monitor.chose(
            {
                "beta": head.beta,
                "ridge": (planner.later or planner.now).actions.ridge,
                "prior_weight": head.prior_weight,
                "discount": discount,
                "persistence": planner.credit.persistence,
                "splits": float(split is not None),
            }
        )
        splitter, team_model = split or (None, None)
        return Solution(
            policy.but(splitter=splitter), study.log, study.findings, planner, team_model
        )

    def _planner(
        self, study: Study, fit: RepresentationFit, model: Representation, pool: Pool
    ) -> tuple[Planner, Describer, Kept]:
        whole, surroundings = study.experience, study.findings.surroundings
        # Choosing a discount takes further loops, so each gets less of the log.
        backups = (whole.horizon or ONGOING_BACKUPS) * (4 if study.findings.persistence else 1)
        most = min(max(FEWEST_MOVES, round(self.effort * HEAD_WORK / backups)), MOST_MOVES)
        experience, kept = whole.subset(most, MOST_MOVES)

        some = thin(kept.states, FEATURE_SAMPLE, stream(self.seed, "landmarks", kept.states.device))
        visible = surroundings.encoder.visible
        own, seen = visible(whole.states.own[some]), surroundings(some)
        fixed = MetaStateFeatures.fit(study.kernel, own, seen.crowd, self._landmarks)
        hidden = model.clone.trunk(seen) if self._is_deep else None
        features = DeepFeatures.fit(fixed, own, seen.crowd, hidden)
        describer = Describer(clone=model.clone, features=features)

        def describe(rows: Tensor) -> Described:
            states = whole.states[rows]
            steps = whole.teams.step[states.team]
            return describer(visible(states.own), surroundings(rows), steps, states.legal)

        described = Described(*by_blocks(describe, kept.states))
        reward_range = None
        if self.reward_range is not None:
            low, high = (
                (end - whole.reward_centre) / whole.reward_unit for end in self._range(study)
            )
            reward_range = low, high
        credit = fit.credit(model, experience, kept)
        seasonal = study.findings.seasonal
        planner = Planner(experience, described, credit, self.ridge, reward_range, seasonal, pool)
        return planner, describer, kept

    def _range(self, study: Study) -> tuple[float, float]:
        assert self.reward_range is not None
        low, high = self.reward_range
        # Steps after an early end pay 0.
        return (min(low, 0), max(high, 0)) if study.experience.teams_end_early else (low, high)

    def _policy(
        self,
        study: Study,
        planner: Planner,
        describer: Describer,
        head: PessimisticHead,
        plan: Plan,
    ) -> TeamPolicy:
        bounds = None
        if self.reward_range is not None and study.experience.horizon is not None:
            bounds = plan.remaining[:, None] * plan.remaining.new_tensor(self._range(study))
        return TeamPolicy(
            **study.policy_fields(),
            describer=describer,
            head=head,
            weights=planner.in_reward_units(plan),
            noise=plan.noise * study.experience.reward_unit,
            roots=planner.roots,
            bounds=bounds,
            splitter=None,
        )
