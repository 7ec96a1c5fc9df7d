"""COMA with and without a vote, independent actor-critic, and VDN."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from safari_torch.baselines.online.credit import (
    counterfactual_advantages,
    counterfactual_values,
    differenced,
    lambda_returns,
)
from safari_torch.embeddings.scaling import Scaling
from safari_torch.envs import Simulator, Task
from safari_torch.envs.actors import View, act_randomly, plurality
from safari_torch.learners.settings import check_effort
from safari_torch.learners.training.optimiser import Soap
from safari_torch.learners.training.snapshots import restore, snapshot
from safari_torch.policies.head import at_actions
from safari_torch.policies.policy import log_fields
from safari_torch.policies.reactive import Perceptron, ReactivePolicy
from safari_torch.runtime.errors import require
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import derive_seed, draw, stream

METHODS = ("coma", "coma_o", "iac", "vdn")
POLICY_WIDTH, CRITIC_WIDTH = 64, 512
AGENTS_PER_ROUND, MINIBATCHES, TRACE = 480, 16, 0.3
WEIGHT_DECAY = 0.01
PILOT_EPISODES, LARGEST_CARRY = 64, 0.98


@dataclass(frozen=True)
class Online:
    """Each round plays a batch of episodes, and takes one pass of SOAP over them.

    Args:
        method: `coma` (all agents take the plurality's action), `coma_o`, `iac` or `vdn`.
        exploration: The chance of a random action, which `anneal` multiplies in each round.
        entropy: The weight of a bonus for it, without which the policy settles too soon.

    Example:
        >>> from safari_torch.envs import Linear
        >>> Online("iac", rounds=2).fit(Linear()).horizon
        8
    """

    method: str = "coma_o"
    rounds: int = 160
    discount: float = 0.95
    exploration: float = 0.2
    anneal: float = 0.998
    policy_rate: float = 0.01
    critic_rate: float = 0.01
    entropy: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        require(self.method in METHODS, f"method must be one of {', '.join(METHODS)}")
        require(self.rounds >= 1, f"rounds must be at least 1, not {self.rounds}")
        check_effort(1, self.discount)
        for name in ("exploration", "anneal", "policy_rate", "critic_rate", "entropy"):
            require(0 <= getattr(self, name) <= 1, f"{name} must be from 0 to 1")

    @torch.no_grad()
    def fit(self, task: Simulator | None, monitor: Monitor | None = None) -> ReactivePolicy:
        """Learn by playing a batched `task`, on its device."""
        require(
            isinstance(task, Task),
            f"{self.method} learns by playing, so it needs a built-in task or a Task",
        )
        assert isinstance(task, Task)
        require(task.space is None, f"{self.method} takes labels, but this task has amounts")
        monitor, training = monitor or Monitor(), _Training(self, task)
        parts: dict[str, object] = {"policy": training.policy, "critic": training.critic}
        parts |= {f"optimiser {at}": found for at, found in enumerate(training.optimisers)}
        with monitor.stage(self.method) as stage:
            (first,) = restore(stage.saved, parts, training.generator) if stage.saved else [0]
            for done in monitor.track(range(int(first) + 1, self.rounds + 1), self.method):
                monitor.record(training.round(done), done)
                monitor.preview(lambda: training.policy, done, done / self.rounds)
                stage.offer(partial(snapshot, parts, training.generator, done), done == self.rounds)
        return training.policy.requires_grad_(False)

    def explorer(self, policy: ReactivePolicy, done: int | None = None) -> Explorer:
        """The policy as it behaves in round `done` of its training; by default the last."""
        return Explorer(
            policy, self.exploration * self.anneal ** (done or self.rounds), self.method != "vdn"
        )


class Explorer:
    """Plays a policy with random slips, and remembers each agent's choice before any vote."""

    def __init__(self, policy: ReactivePolicy, slip: float, samples: bool) -> None:
        self.policy, self.slip, self.samples = policy, slip, samples
        self.choices: list[Tensor] = []

    def chances(self, outputs: Tensor, legal: Tensor) -> Tensor:
        own = outputs.softmax(-1) if self.samples else one_hot(outputs.argmax(-1), legal.shape[-1])
        return (1 - self.slip) * own + self.slip * normalize(legal.float(), p=1, dim=-1)

    def __call__(self, view: View, generator: torch.Generator) -> Tensor:
        outputs = self.policy.outputs(view.observations, view.legal)
        choices = draw(self.chances(outputs, view.legal), generator)
        self.choices.append(choices)
        return (
            plurality(one_hot(choices, view.legal.shape[-1]), view.legal)
            if self.policy.vote
            else choices
        )


class _Batch(NamedTuple):
    """One row for each step of each episode."""

    observations: Tensor
    context: Tensor  # What the critic sees
    legal: Tensor
    choices: Tensor
    actions: Tensor

    def at(self, rows: Tensor) -> _Batch:
        return _Batch(*(column[rows] for column in self))


class _Training:
    def __init__(self, settings: Online, task: Task) -> None:
        self.settings, self.task, method = settings, task, settings.method
        self.generator = generator = stream(settings.seed, "online", task.device)
        pilot = task.rollout(act_randomly, PILOT_EPISODES, derive_seed(settings.seed, "pilot"))
        rewards = pilot.team_rewards - pilot.team_rewards.mean(0)
        carry = (rewards[:, 1:] * rewards[:, :-1]).mean() / rewards.square().mean()
        self.carry = float(carry.nan_to_num(0).clamp(0, LARGEST_CARRY))
        changes = differenced(rewards, self.carry, settings.discount)[:, task.horizon > 1 :]
        self.unit = float(changes.std()) or 1.0
        self.policy = ReactivePolicy(
            **log_fields(pilot, task.horizon, False, task.device),
            scaling=Scaling.fit(pilot),
            network=Perceptron.new(task.n_features, POLICY_WIDTH, task.n_actions, generator),
            vote=method == "coma",
        )
        # IAC's critic sees one agent. The others see the population's mean observation too.
        inputs, outputs = (
            (task.n_features + 1, 1)
            if method == "iac"
            else (2 * task.n_features + 1, task.n_actions + 1)
        )
        self.critic = Perceptron.new(
            inputs, POLICY_WIDTH if method == "vdn" else CRITIC_WIDTH, outputs, generator
        )
        self.optimisers = [
            Soap(part.parameters(), WEIGHT_DECAY) for part in (self.policy, self.critic)
        ]

    def round(self, done: int) -> dict[str, float]:
        settings, task = self.settings, self.task
        explorer = settings.explorer(self.policy, done)
        episodes = max(8, AGENTS_PER_ROUND // task.n_agents)
        log = task.rollout(explorer, episodes, derive_seed(settings.seed, f"round {done}"))
        observations = log.observations[:, :-1]
        states = self.policy.scaling(observations).float()
        clock = torch.linspace(-1, 1, task.horizon, device=task.device)[:, None, None] ** 3
        crowd = [states.mean(2, keepdim=True).expand_as(states)] * (settings.method != "iac")
        context = torch.cat([states, *crowd, clock.expand_as(states[..., :1])], -1)
        parts = (
            observations,
            context,
            log.legal[:, :-1],
            torch.stack(explorer.choices, 1),
            log.actions,
        )
        batch = _Batch(*(part.flatten(0, 1) for part in parts))

        rewards = (log.team_rewards - log.team_rewards.mean(0)).float()
        rewards = differenced(rewards, self.carry, settings.discount)[..., None] / self.unit
        rows = torch.arange(len(batch.actions), device=task.device)
        values = torch.cat(
            [self._values(explorer, batch.at(some)) for some in rows.chunk(MINIBATCHES)]
        )
        targets = lambda_returns(
            rewards, values.unflatten(0, (episodes, -1)), settings.discount, TRACE
        )
        # A first step has no earlier reward to subtract, so it is far noisier.
        weights = torch.where(rows % task.horizon == 0, (1 - self.carry) ** 2, 1.0)[:, None]

        total = targets.new_zeros(())
        for some in torch.randperm(len(rows), generator=self.generator, device=task.device).chunk(
            MINIBATCHES
        ):
            with torch.enable_grad():
                errors, gain = self._loss(
                    explorer, batch.at(some), targets.flatten(0, 1)[some], weights[some]
                )
                (errors - gain).backward()
            for optimiser, rate in zip(
                self.optimisers, (settings.policy_rate, settings.critic_rate), strict=True
            ):
                optimiser.step(rate * min(1, 2 * (1 - (done - 1) / settings.rounds)))
            total += errors / MINIBATCHES
        return {
            "training/loss": float(total),
            "training/exploring_return": float(log.returns().mean()),
        }

    def _terms(self, batch: _Batch) -> Tensor:
        """`[rows, agents, actions]`: each agent's term of the team's Q."""
        level, actions = self.critic(batch.context).tensor_split([1], -1)
        if self.settings.method == "vdn":
            actions = self.policy.outputs(batch.observations, batch.legal)
        return (level + actions) / self.task.n_agents**0.5

    def _values(self, explorer: Explorer, batch: _Batch) -> Tensor:
        """`[rows, 1]` for the team, or `[rows, agents]` for IAC."""
        if self.settings.method == "iac":
            return self.critic(batch.context)[..., 0]
        terms = self._terms(batch)
        if self.settings.method == "vdn":
            return terms.amax(-1).sum(-1, keepdim=True)
        if self.settings.method == "coma":
            return at_actions(terms, batch.actions).sum(-1, keepdim=True)
        outputs = self.policy.outputs(batch.observations, batch.legal)
        return (terms * explorer.chances(outputs, batch.legal)).sum((1, 2))[:, None]

    def _loss(
        self, explorer: Explorer, batch: _Batch, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The critic's squared error, and the objective whose gradient is the policy's."""
        method = self.settings.method
        outputs = self.policy.outputs(batch.observations, batch.legal)
        chances, logits = explorer.chances(outputs, batch.legal), outputs.log_softmax(-1)
        bonus = -self.settings.entropy * (method != "vdn") * (logits.exp() * logits).sum(-1).mean()
        if method == "iac":
            errors = targets - self._values(explorer, batch)
            gain = weights * errors.detach() * at_actions(chances, batch.choices).log()
            return (weights * errors.square()).mean(), gain.mean() + bonus
        terms = self._terms(batch)
        errors = targets - at_actions(terms, batch.actions).sum(-1, keepdim=True)
        gain = errors.new_zeros(())
        if method != "vdn":
            values = counterfactual_values(terms.detach(), batch.choices, method == "coma")
            # The sum over actions is the expectation of COMA's sampled gradient.
            gain = (chances * counterfactual_advantages(values, chances.detach())).sum(-1).mean()
        return (weights * errors.square()).mean(), gain + bonus
