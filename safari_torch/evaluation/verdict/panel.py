"""A log's moves as the rows of a panel, and the independent units that they fall into."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.data.excerpt import bytes_per_slot, excerpt
from safari_torch.data.trajectories import Trajectories
from safari_torch.learners.safari.study import study_log
from safari_torch.policies.policy import Policy
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import derive_seed, stream

FEWEST_UNITS, FEWEST_REWARDS = 8, 60
RARE = 0.02
FOLDS = 5
MOST_MOVES, MOST_ROWS = 1_000_000, 70_000  # In all its teams, and taken one by one
MOST_COPIED = 4e8  # Bytes


class Units(NamedTuple):
    """Where some rows stand. Each field is `[rows]`."""

    step: Tensor
    episode: Tensor
    agent: Tensor  # Numbered through all episodes

    def at(self, index: Tensor) -> Units:
        return Units(*(part[index] for part in self))


class Panel:
    """N moves, of all the agents or of a random few, and all the log's teams.

    Rewards are paid to the moves or, where only the team's is logged, to the teams.
    """

    def __init__(
        self,
        log: Trajectories,
        horizon: int | None,
        seed: int,
        device: torch.device,
        policy: Policy | None = None,
    ) -> None:
        """The states are as wide as the senses of any `policy` make them."""
        teams = 4 * FEWEST_UNITS * (horizon or 16)
        slots = min(max(MOST_MOVES, teams * log.n_agents), MOST_COPIED / bytes_per_slot(log))
        # Its own seed gives the judge other landmarks than the policy's.
        seed, part = derive_seed(seed, "judge"), excerpt(log, slots, horizon, seed)
        part = part if policy is None else policy.on(part)[1]
        self.study = study = study_log(
            part, Monitor(), horizon=horizon, effort=1.0, seed=seed, device=device, neighbours=False
        )
        self.log, self.experience, experience = study.log, study.experience, study.experience
        self.steps, self.episodes, agents = experience.acted.shape
        self.is_episodic = experience.horizon is not None
        self.by_episode = int(experience.active.any(0).sum()) >= FEWEST_UNITS
        self.own_rewards = self.log.rewards.ndim == 3 or int(self.log.heads.max()) == 1
        # Within one long record, what agents do to each other cannot be told from the period,
        # unless nothing moves their actions together.
        self.sees_teams = int(self.log.heads.max()) > 1 and (
            self.by_episode or not self.own_rewards or experience.acts_alone
        )
        luck = torch.rand(self.episodes, agents, generator=stream(seed, "rows"), device="cpu")
        ranks = (luck.to(self.log.device) - experience.acted.any(0).float()).argsort().argsort()
        kept = max(2, agents * MOST_ROWS // int(experience.acted.sum()))
        self.kept = experience.acted & (ranks < kept)
        step, episode, seat = self.kept.nonzero().unbind(1)
        self.rows = Units(step, episode, episode * agents + seat)
        self.team = step * self.episodes + episode

        width, cells = experience.counts.shape[-1], experience.cells[self.kept]
        self.action = cells % experience.n_actions
        self.slot = self.team * width + cells // experience.n_actions
        targets = experience.targets[self.kept]
        self.next_slot = (self.team + self.episodes) * width + targets.clamp_max(width - 1)
        self.goes_on = targets < width
        self.known = experience.known[self.kept] & (step + 1 != (experience.horizon or 0))
        self.before, logged = _before(self.kept), self.log.propensities
        self.propensities = None if logged is None else logged[episode, step, seat]

        weights = self.log.step_weights(experience.horizon).T[: self.steps]
        heads, shown = experience.acted.sum(-1), self.kept.sum(-1).clamp_min(1)
        # These sum any figure of the moves to the team's return.
        self.weights = (weights * heads / shown / experience.head_count)[step, episode]
        self.usual = self._usual_rows()
        if not self.usual.all():
            steps = step * self.is_episodic
            whole, usual = (group_sums(self.weights * x, steps) for x in (1, self.usual))
            self.weights = self.weights * self.usual * (whole / usual)[steps]
        self.paid, self.rewards = self.rows, experience.rewards[self.kept]
        self.paid_before = self.before if self.own_rewards else _before(experience.active)
        if not self.own_rewards:
            step, episode = experience.active.nonzero().unbind(1)
            self.paid = Units(step, episode, episode)
            self.rewards = (experience.rewards.sum(-1) / heads)[experience.active]

    def _usual_rows(self) -> Tensor:
        """`[N]`: those of the rule that the policy is compared with.

        Where only some rows have propensities, those come from a trial or from exploring, and
        the others show today's rule.
        """
        every, steps = torch.ones_like(self.known), self.rows.step * self.is_episodic
        if self.propensities is None:
            return every
        unknown = self.propensities.isnan()
        shown = group_means(unknown.double(), steps)
        return unknown if unknown.sum() >= FEWEST_REWARDS and shown.min() > RARE else every

    @property
    def is_randomised(self) -> bool:
        """Whether the propensities of the usual rows are known."""
        return self.propensities is not None and bool((self.propensities[self.usual] > 0).any())

    @property
    def compares_periods(self) -> bool:
        """Whether only the luck of a few records shows what their agents do to each other."""
        return self.sees_teams and self.experience.acts_alone and not self.by_episode

    def folds(self, units: Units) -> Tensor:
        """`[rows]`: folds that keep each independent unit whole."""
        if self.by_episode:
            return units.episode % FOLDS
        if self.own_rewards and self.experience.head_count >= FEWEST_UNITS:
            return units.agent % FOLDS
        return (units.episode + 2 * FOLDS * units.step // self.steps) % FOLDS


def _before(kept: Tensor) -> Tensor:
    """For each place that is `kept` `[S, ...]`, the number of that one step earlier, or -1."""
    numbers = (kept.flatten().cumsum(0) - 1).view_as(kept).where(kept, -1).roll(1, 0)
    numbers[0] = -1
    return numbers[kept]


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """`[rows, ...]`: the mean of `values` in each row's group."""
    sizes = groups.bincount().clamp_min(1).view(-1, *[1] * (values.ndim - 1))
    return (group_sums(values, groups) / sizes)[groups]


def group_sums(values: Tensor, groups: Tensor) -> Tensor:
    """`[groups, ...]`."""
    return values.new_zeros(int(groups.max()) + 1, *values.shape[1:]).index_add_(0, groups, values)
