"""A policy's return, sub-optimality and score on a simulator."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from safari_torch.envs.actors import Actor, Playable, act_randomly, follow, stand_still, voting
from safari_torch.envs.task import Simulator
from safari_torch.runtime.errors import require
from safari_torch.runtime.seeding import derive_seed

EPISODES, BOUND_EPISODES = 100, 20


@dataclass(frozen=True)
class Evaluation:
    """Figures in the task's reward units; `None` where one cannot be had.

    `suboptimality` is the reference's return minus the policy's, and `score` is 0 for uniformly
    random actions and 100 for the reference. `result["return"]` reads by `metrics.json` key.
    """

    mean_return: float
    return_stderr: float | None
    suboptimality: float | None
    reference: str | None
    score: float | None
    upper_bound: float | None = None
    bound: float | None = None  # Theorem 1's `2·Σ_h E_π*[Γ_h]`, where π* is known

    def metrics(self) -> dict[str, Any]:
        """The figures under the keys of `metrics.json`."""
        figures = asdict(self)
        return {"return": figures.pop("mean_return"), **figures}

    def __getitem__(self, key: str) -> Any:
        return self.metrics()[key]


class Evaluator:
    """Judges any number of policies on the same episodes, and plays the yardsticks once."""

    def __init__(
        self, env: Any, episodes: int = EPISODES, seed: int = 0, vote: bool = False
    ) -> None:
        require(episodes >= 1, f"evaluation needs at least 1 episode, not {episodes}")
        self.simulator = as_simulator(env)
        self.episodes, self.seed = episodes, derive_seed(seed, "evaluation")
        self.vote = vote
        self._steps = float(self.simulator.horizon or 1)

    def __call__(self, policy: Playable) -> Evaluation:
        mean, stderr = self._return_of(policy)
        ongoing = getattr(policy, "horizon", 0) is None
        per = 1 / self._steps if ongoing else 1.0
        stderr = None if stderr is None else per * stderr
        kind, best = self._reference
        if best is None:
            return Evaluation(per * mean, stderr, None, None, None)
        most = self.simulator.upper_bound()
        bounds = (
            most and per * most,
            self._bound(policy) if kind == "optimal" and not ongoing else None,
        )
        return Evaluation(per * mean, stderr, per * (best - mean), kind, self.score(mean), *bounds)

    def yardsticks(self, per_step: bool = False) -> dict[str, dict[str, float | None]]:
        """The figures of random actions and of always taking the first, if there is a reference."""
        best, per = self._reference[1], 1 / self._steps if per_step else 1.0
        if best is None:
            return {}
        returns = {"random": self._random_return, "still": float(self._play(stand_still).mean())}
        return {
            name: {
                "return": per * value,
                "suboptimality": per * (best - value),
                "score": self.score(value),
            }
            for name, value in returns.items()
        }

    def score(self, episode_return: float) -> float | None:
        """0 for uniformly random actions and 100 for the reference, if it beats them."""
        best = self._reference[1]
        if best is None or best <= self._random_return:
            return None
        return 100 * (episode_return - self._random_return) / (best - self._random_return)

    def _return_of(self, policy: Playable) -> tuple[float, float | None]:
        is_joint = self.vote or any(getattr(policy, name, None) for name in ("budget", "senses"))
        exact = None if is_joint else self.simulator.exact_return(policy)
        if exact is not None:
            return exact, 0.0
        actor = voting(follow(policy)) if self.vote else follow(policy)
        returns = self._play(actor, getattr(policy, "occupancy", 1.0))
        stderr = float(returns.std()) / math.sqrt(len(returns)) if len(returns) > 1 else None
        return float(returns.mean()), stderr

    def _bound(self, policy: Any) -> float | None:
        reference = self.simulator.reference()
        if reference is None or not hasattr(policy, "head") or self.simulator.space is not None:
            return None
        if policy.senses is not None:
            return None
        path = self.simulator.rollout(reference, min(BOUND_EPISODES, self.episodes), self.seed)
        doubts = (
            policy.uncertainty(path.observations[:, step], step).gather(
                -1, path.actions[:, step, :, None]
            )
            for step in range(path.n_steps)
        )
        return 2 * sum(float(doubt.mean()) for doubt in doubts)

    def _play(self, actor: Actor, occupancy: float = 1.0) -> Tensor:
        played = self.simulator.rollout(actor, self.episodes, self.seed)
        self._steps = int(played.active.sum()) / len(played)
        return self.simulator.sampled_returns(played, occupancy)

    @cached_property
    def _reference(self) -> tuple[str | None, float | None]:
        optimum, controller = self.simulator.optimal_return(), self.simulator.reference()
        if optimum is not None:
            return "optimal", optimum
        if controller is None:
            return None, None
        return "controller", float(self._play(controller).mean())

    @cached_property
    def _random_return(self) -> float:
        exact = self.simulator.exact_return(_Uniform(self.simulator.n_actions))
        return float(self._play(act_randomly).mean()) if exact is None else exact


@dataclass
class _Uniform:
    n_actions: int

    def probabilities(self, observations: Tensor, step: Any = None, **masks: Any) -> Tensor:
        return observations.new_full((*observations.shape[:-1], self.n_actions), 1 / self.n_actions)


def as_simulator(env: Any) -> Simulator:
    """A built-in task as it is, or a PettingZoo `ParallelEnv` behind the same interface."""
    if isinstance(env, Simulator):
        return env
    from safari_torch.envs.from_pettingzoo import PettingZoo  # Only now is PettingZoo loaded.

    return PettingZoo(env)


def evaluate(policy: Playable, env: Any, episodes: int = EPISODES, seed: int = 0) -> Evaluation:
    """Play `policy` on a built-in task or a PettingZoo `ParallelEnv`.

    The episodes depend on `seed` and the task alone. Where the task computes values exactly,
    none are played. Episodes stop at the policy's deadline, and the returns of a policy from an
    ongoing log are given per step.
    """
    simulator = as_simulator(env).cut_to(
        getattr(policy, "deadline", getattr(policy, "horizon", None))
    )
    return Evaluator(simulator, episodes, seed)(policy)
