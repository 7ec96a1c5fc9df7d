"""Turning a log into the tables of `Experience`, and choosing what to hold out."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.scaling import Scaling
from safari_torch.learners.team.experience import (
    ENOUGH_BLOCKS,
    GONE,
    Experience,
    Moves,
    States,
    Teams,
    renumbering,
)
from safari_torch.memory import block_size

HELD_OUT_SHARE, TIME_BLOCKS = 0.1, 40
VALUES_PER_BLOCK = 1 << 20
# Merging is used where it leaves at most this share of the agents.
WORTH_MERGING = 0.7
SMALLEST_BATCH = 4


def lay_out(
    log: Trajectories, horizon: int | None, scaling: Scaling, generator: torch.Generator
) -> Experience:
    """Lay out the first `horizon` steps. `generator`, on the CPU, picks what is held out."""
    return _Builder(log, horizon, scaling, generator).build()


def _is_held_out(numbers: Tensor) -> Tensor:
    # Evenly spaced, so that any run of the first blocks holds its share.
    return numbers % round(1 / HELD_OUT_SHARE) == 1


def _merge(keys: list[Tensor] | None, there: Tensor) -> tuple[Tensor, Tensor]:
    """Number the groups of agents that agree on all `keys`, within each population `[P, n]`.

    Returns each agent's group (GONE if not there), and one flat index of a member of each.
    """
    order = torch.arange(there.shape[1], device=there.device).expand(there.shape)
    fresh = there
    if keys is not None:
        for key in (*keys, (~there).byte()):
            order = order.gather(1, key.gather(1, order).argsort(dim=1, stable=True))
        changes = torch.stack([key.gather(1, order).diff(dim=1) != 0 for key in keys]).any(0)
        fresh = pad(changes, (1, 0), value=True) & there.gather(1, order)
    numbers = fresh.flatten().cumsum(0).view(there.shape) - 1
    groups = torch.empty_like(numbers).scatter_(1, order, numbers).where(there, GONE)
    starts = torch.arange(len(there), device=there.device)[:, None] * there.shape[1]
    return groups, (order + starts)[fresh]


def _totals(groups: Tensor, values: Tensor, size: int) -> Tensor:
    there = groups != GONE
    return torch.zeros(size, dtype=torch.float64, device=groups.device).index_add_(
        0, groups[there], values.expand(groups.shape)[there].double()
    )


class _Builder:
    def __init__(
        self, log: Trajectories, horizon: int | None, scaling: Scaling, generator: torch.Generator
    ) -> None:
        self.log, self.horizon, self.scaling, self.generator = log, horizon, scaling, generator
        self.last = horizon or log.n_steps
        observed = log.present[:, : self.last + 1].any(-1)
        self.steps, self.episodes = observed.T.nonzero().unbind(1)
        # Padded with GONE, which then answers for the steps before the first and after the last.
        self.team_at = pad(
            renumbering(observed.T.flatten())[:-1].view(observed.T.shape).T, (0, 2), value=GONE
        )
        size = max(
            1, block_size(VALUES_PER_BLOCK, log.device) // (log.n_agents * (log.n_features + 8))
        )
        self.chunks = torch.arange(len(self.steps), device=log.device).split(size)
        frames = torch.arange(log.present.shape[1], dtype=torch.int32, device=log.device)[:, None]
        self.first_seen = torch.stack([frames.where(p, len(frames)).amin(0) for p in log.present])
        self.last_seen = torch.stack([frames.where(p, -1).amax(0) for p in log.present])
        self.agents_leave = horizon is not None or not self._records_end_in_batches()
        # Two random projections stand for a state when agents are compared.
        shape = (log.n_features + log.n_actions, 2)
        draws = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        self.fingerprint = draws.to(log.device)

    def build(self) -> Experience:
        log = self.log
        probe = self.chunks[0].new_tensor(range(0, len(self.steps), -(-len(self.steps) // 64)))
        distinct = self._states(probe, merge=True)[0]
        self.merged = len(distinct) <= WORTH_MERGING * float(distinct.count.sum())
        tables, start = [], 0
        self.rows = self.steps.new_full(
            (len(self.steps) + 1, log.n_agents), GONE, dtype=torch.int32
        )
        for chunk in self.chunks:
            table, groups = self._states(chunk, self.merged)
            tables.append(table)
            self.rows[chunk] = (groups + start).where(groups != GONE, GONE).int()
            start += len(table)
        states = States.join(tables)
        del tables
        teams, held_agents = self._teams()
        moves = Moves.join(
            [self._moves(c[teams.active[c]], teams, held_agents) for c in self.chunks]
        )

        agents_end = bool((moves.known & (moves.target == GONE)).any())
        centre, unit, own_rewards = self._reward_scale(teams, moves, agents_end)
        return Experience(
            teams=replace(teams, reward=((teams.reward - centre) / unit * teams.active).float()),
            states=states,
            moves=replace(moves, reward=((moves.reward - centre) / unit * own_rewards).float()),
            n_actions=log.n_actions,
            horizon=self.horizon,
            head_count=log.head_count,
            reward_centre=centre,
            reward_unit=unit,
            own_rewards=own_rewards,
            merged=self.merged,
            blocks_are_episodes=len(log) >= ENOUGH_BLOCKS,
            agents_end=agents_end,
            teams_end_early=bool(log.terminated[:, : self.last - (self.horizon is not None)].any()),
        )

    def _reward_scale(
        self, teams: Teams, moves: Moves, agents_end: bool
    ) -> tuple[float, float, bool]:
        """The rewards' centre and unit, and whether agents have rewards of their own."""
        head_count, rewards = self.log.head_count, teams.reward[teams.active]
        heads = torch.zeros_like(teams.reward).index_add_(0, moves.team, moves.count.double())
        steady = not agents_end and (heads[teams.active] - head_count).abs().max() < 1e-6
        centre = float(rewards.mean()) if steady else 0.0
        # Many logs pay every agent a copy of the team's reward, which says nothing about anyone.
        deviations = moves.reward - teams.reward[moves.team] * head_count / heads[moves.team]
        differ = bool(deviations.abs().max() > 1e-5 * rewards.abs().max())
        own_rewards = self.log.rewards.ndim == 3 and (differ or head_count < 1.5)
        unit = float(((moves.reward if own_rewards else rewards) - centre).square().mean().sqrt())
        return centre, unit or 1.0, own_rewards

    def _records_end_in_batches(self) -> bool:
        """Whether agents vanish by cohort, which marks where their records stop, not they."""
        exits = self.last_seen[(self.last_seen >= 0) & (self.last_seen < self.last - 1)].bincount()
        in_batches = exits[exits >= max(SMALLEST_BATCH, 10 * int(exits.sum()) / self.last)]
        return bool(in_batches.sum() > 0.8 * exits.sum())

    def _teams(self) -> tuple[Teams, Tensor]:
        """Hold out episodes; with few of them blocks of time, and with few steps too, agents."""
        log, steps, episodes = self.log, self.steps, self.episodes
        acting = steps.clamp_max(self.last - 1)
        blocks = episodes
        if len(log) < ENOUGH_BLOCKS:
            per_episode = min(self.last, -(-TIME_BLOCKS // len(log)))
            blocks = episodes * per_episode + acting * per_episode // self.last
        numbers, blocks = blocks.unique(return_inverse=True)
        blocks = torch.randperm(len(numbers), generator=self.generator, device="cpu").to(
            log.device
        )[blocks]
        by_agent = len(numbers) < ENOUGH_BLOCKS
        agents = torch.randperm(log.n_agents, generator=self.generator, device="cpu").to(log.device)
        teams = Teams(
            episode=episodes,
            frame=steps,
            step=acting * (self.horizon is not None),
            active=log.active[episodes, acting] & (steps < self.last),
            reward=log.team_rewards[episodes, acting],
            previous=self.team_at[episodes, steps - 1],
            block=blocks,
            held_out=_is_held_out(blocks) & (not by_agent),
        )
        return teams, _is_held_out(agents) & by_agent

    def _states(self, teams: Tensor, merge: bool) -> tuple[States, Tensor]:
        log, at = self.log, (self.episodes[teams], self.steps[teams])
        there, legal = log.present[at], log.legal[at]
        own = self.scaling(log.observations[at]).where(there[..., None], 0)
        keys = (torch.cat([own, legal.double()], -1) @ self.fingerprint).float() if merge else None
        groups, members = _merge(None if keys is None else list(keys.unbind(-1)), there)
        arrives = (self.first_seen[at[0]] == at[1][:, None]) & (at[1][:, None] > 0)
        legal = legal.flatten(0, 1)[members]
        table = States(
            own=own.flatten(0, 1)[members].float(),
            legal=legal | ~legal.any(-1, keepdim=True),
            team=teams[members // log.n_agents],
            agent=(members % log.n_agents).int(),
            count=_totals(groups, there, len(members)).float(),
            arrivals=_totals(groups, arrives, len(members)).float(),
        )
        return table, groups

    def _moves(self, chunk: Tensor, teams: Teams, held_agents: Tensor) -> Moves:
        log, episodes, steps = self.log, self.episodes[chunk], self.steps[chunk]
        following = self.team_at[episodes, steps + 1]
        source, target = self.rows[chunk].long(), self.rows[following].long()
        action, acted = log.actions[episodes, steps], log.acted[episodes, steps]
        # An end at the horizon is the horizon's doing, and says nothing about earlier steps.
        ended = log.terminated[episodes, steps] & (steps + 1 != (self.horizon or -1))
        # An agent has left if it never returns while others carry on acting.
        after = (steps + 1).clamp_max(log.n_steps - 1)
        carries_on = (following != GONE) & log.active[episodes, after] & (steps + 1 < self.last)
        left = (
            carries_on[:, None] & (self.last_seen[episodes] == steps[:, None]) & self.agents_leave
        )
        known = (target != GONE) | ended[:, None] | left
        held_out = teams.held_out[chunk, None] | held_agents
        kind = 4 * action + 2 * known + held_out
        groups, members = _merge([source, target, kind] if self.merged else None, acted)
        count = _totals(groups, acted, len(members))
        paid = log.rewards[episodes, steps] if log.rewards.ndim == 3 else count.new_zeros(())
        return Moves(
            source=source.flatten()[members],
            action=action.flatten()[members],
            target=target.flatten()[members],
            known=known.flatten()[members],
            reward=_totals(groups, paid, len(members)) / count,
            team=chunk[members // log.n_agents],
            count=count.float(),
            held_out=held_out.flatten()[members],
        )
