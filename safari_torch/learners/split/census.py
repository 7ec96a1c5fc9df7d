"""A log as one row for each team: its embedding by cell and action, and what followed."""

import torch
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from safari_torch.learners.split.cells import Cells
from safari_torch.learners.team.experience import GONE, Experience

# A log follows a schedule if its steps leave this share of the variance of its shares.
SCHEDULED, FEWEST_BY_STEP = 0.5, 20
EXAMPLES, MOST_PAIRS_ALONE = 16, 32


class Census:
    """A team's `state` is its shares by cell, then its context: the shared columns, and the log of
    its head count against the log's mean. `shares` `[teams, cells, actions]` sum to 1.
    """

    def __init__(self, experience: Experience, generator: torch.Generator) -> None:
        self.experience, self.cells = experience, Cells.fit(experience, generator)
        teams, states, moves = experience.teams, experience.states, experience.moves
        self.size, self.n_actions = len(self.cells.centres), experience.n_actions
        self.cell = self.cells(states.own)
        counts = _totals(states.team, self.cell, states.count, (len(teams), self.size))
        heads = counts.sum(1, keepdim=True)
        shared = states.own[
            torch.searchsorted(states.team, torch.arange(len(teams), device=states.team.device))
        ]
        context = [shared[:, self.cells.shared], (heads / experience.head_count).log()]
        every_state = torch.cat([counts / heads, *context], 1)

        self.rows = rows = teams.active.nonzero()[:, 0]
        following = torch.full_like(teams.previous, GONE)
        following[teams.previous[teams.previous != GONE]] = (teams.previous != GONE).nonzero()[:, 0]
        self.step, self.reward, self.held_out = (
            teams.step[rows],
            teams.reward[rows],
            teams.held_out[rows],
        )
        self.state, self.after = every_state[rows], every_state[following[rows]]
        self.goes_on = following[rows] != GONE
        self.ends = ~self.goes_on & (experience.team_sums(moves.known.float())[rows] > 0)
        self.first = (teams.frame[rows] == teams.frame.min()).nonzero()[:, 0]
        self.shares = self.embed(slice(None), moves.action)
        within = self.shares - self.step_means(self.shares)[self.step]
        self.scheduled = len(rows) >= FEWEST_BY_STEP * experience.n_steps and bool(
            within.var(0).sum() < SCHEDULED * self.shares.var(0).sum()
        )
        self.reward_spread = float((self.reward - self.step_means(self.reward)[self.step]).std())
        self.directions = self._directions()

        shape = experience.n_steps, self.size
        legal = _totals(teams.step[states.team], self.cell, states.legal.float(), shape) > 0
        self.legal = legal.where(legal.any(-1, keepdim=True), legal.any(0))
        order, sizes = self.cell.argsort(stable=True), self.cell.bincount(minlength=self.size)
        places = (torch.arange(EXAMPLES, device=sizes.device) * sizes[:, None]) // EXAMPLES
        self.examples = order[
            (places + (sizes.cumsum(0) - sizes)[:, None]).clamp_max(len(order) - 1)
        ]

    def embed(self, rows: Tensor | slice, actions: Tensor) -> Tensor:
        """The teams' shares if the moves `rows` took `actions`; 0 for teams with none of them."""
        moves = self.experience.moves
        pairs = self.cell[moves.source[rows]] * self.n_actions + actions
        shape = len(self.experience.teams), self.size * self.n_actions
        totals = _totals(moves.team[rows], pairs, moves.count[rows], shape)[self.rows]
        return normalize(totals, p=1).view(-1, self.size, self.n_actions)

    def step_means(self, values: Tensor) -> Tensor:
        """`[teams, ...] -> [steps, ...]`."""
        means = values.new_zeros(self.experience.n_steps, *values.shape[1:])
        return means.scatter_reduce_(0, self._steps(values), values, "mean", include_self=False)

    def usual(self, values: Tensor) -> Tensor:
        """`[teams, ...] -> [steps, ...]`: means, by step only if the log follows a schedule."""
        means = self.step_means(values)
        return means if self.scheduled else values.mean(0).expand_as(means)

    def ranges(self, values: Tensor) -> Tensor:
        """`[teams, k] -> [2, steps, k]`: the lowest and highest values, likewise."""
        ends = torch.stack(values.aminmax(dim=0))[:, None].repeat(1, self.experience.n_steps, 1)
        for end, kind in zip(ends, ("amin", "amax"), strict=True) if self.scheduled else ():
            end.scatter_reduce_(0, self._steps(values), values, kind, include_self=False)
        return ends

    def _steps(self, values: Tensor) -> Tensor:
        return self.step.view(-1, *[1] * (values.ndim - 1)).expand_as(values)

    def _directions(self) -> Tensor:
        """`[cells · actions, directions]`: the groups of agents that may get in each other's way.

        Those in one cell, those who take one action, those whose moves lead to like places, and,
        if there are few, those who share both cell and action.
        """
        moves, pairs = self.experience.moves, self.size * self.n_actions
        moves, numbers = moves[moves.target != GONE], torch.arange(pairs, device=self.cell.device)
        groups = [numbers // self.n_actions, numbers % self.n_actions]
        groups += [numbers] * (pairs <= MOST_PAIRS_ALONE)
        columns = [one_hot(group).float() for group in groups]
        taken = self.cell[moves.source] * self.n_actions + moves.action
        flows = _totals(taken, self.cell[moves.target], moves.count, (pairs, self.size))
        used = flows.any(1)
        if self.size > 1 and int(used.sum()) > self.size:
            tree = linkage(normalize(flows[used], p=1).sqrt().cpu().numpy(), "ward")
            found = numbers.new_tensor(fcluster(tree, self.size, "maxclust"))
            columns.append(
                one_hot(torch.zeros_like(numbers).masked_scatter(used, found))[:, 1:].float()
            )
        directions = torch.cat(columns, 1)
        return directions[:, (self.shares.flatten(1) @ directions).std(0, correction=0) > 1e-5]


def _totals(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    totals = values.new_zeros(shape[0] * shape[1], *values.shape[1:])
    return totals.index_add_(0, rows * shape[1] + columns, values).unflatten(0, shape)
