"""What further columns say of a move's outcomes, beyond its own state and action."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from safari_torch.data.links import pairs, passed_back
from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.deep import products
from safari_torch.embeddings.encoder import NOISE
from safari_torch.embeddings.layers import hats
from safari_torch.embeddings.senses.memory import Coding
from safari_torch.embeddings.senses.sketch import FARTHEST, Sketch
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.sensing.misfit import guesses
from safari_torch.learners.safari.sensing.sampling import MOST_ROWS, some_teams
from safari_torch.posteriors.directions import GROUPS, directions
from safari_torch.posteriors.ridge import least_squares

SLIGHT = CONSTANTS.material / 4
SOON = 0.75  # The discount of the rewards soon after a move
ROWS_PER_WEIGHT, BY_ACTION, LEADING = 20, 128, 4


class Evidence:
    """N moves, and what their own states and actions leave of their outcomes.

    Those are the reward, the rewards soon after, and the next state. What is common to a whole team
    is left out, as anything that drifts would seem to predict it.

    Attributes:
        plain: `[N, ·]`, standardised. `outcomes` are also less each agent's lasting level.
        effects: Those times the action's surprise, which show what changes an action's effect.
        earnings: Likewise, of the rewards soon after alone.
    """

    def __init__(
        self, log: Trajectories, sketch: Sketch, coding: Coding, generator: torch.Generator
    ) -> None:
        self.log, self.teams = log, some_teams(log, MOST_ROWS, generator)
        self.acted = log.acted[self.teams]
        team, seat = self.acted.nonzero().unbind(1)
        self.rows = episode, step, _ = self.teams[0][team], self.teams[1][team], seat
        units = episode + seat * (len(log) < GROUPS)
        if len(log) * log.n_agents < GROUPS:
            units = episode + GROUPS * step // log.n_steps
        self.groups = units % GROUPS

        room = len(team) // ROWS_PER_WEIGHT
        terms = pad(sketch(log.observations[self.rows]), (1, 0), value=1.0)[:, : max(2, room)]
        clock = hats(log.n_steps, max(1, min(GROUPS, room // 4)), log.device)[step]
        self.codes = codes = coding(log.actions[self.rows])
        # The policy sees the crowd and the step too, of which any history or neighbour tells.
        leading = terms[:, : 1 + min(LEADING, sketch.axes.shape[1])]
        times = (step / log.n_steps)[:, None] ** step.new_tensor([1, 8])
        crowd = (leading - self._within_teams(leading))[:, 1:]
        around = torch.cat([times, crowd], 1)
        around = products(leading, around)[:, : min(room, BY_ACTION) // (1 + codes.shape[1])]
        self.states = torch.cat([terms, clock, around], 1)
        self.surprises = beyond(self.states, codes)
        self.surprises = self._within_teams(self.surprises) if log.ongoing else self.surprises
        self.brief = terms[:, : max(1, min(room, BY_ACTION) // codes.shape[1])]
        self.few = self.brief[:, : 1 + sketch.axes.shape[1] + 2 * LEADING]
        self.controls = torch.cat(
            [self.states, products(codes, torch.cat([self.brief, around], 1))], 1
        )

        paid = self._rewards()
        after = (episode, (step + 1).clamp_max(log.present.shape[1] - 1), seat)
        moved = sketch.linear(log.observations[after]) - sketch.linear(log.observations[self.rows])
        self._whole = torch.cat([paid, moved.where(log.present[after][:, None], 0)], 1)
        seen = terms[:, 1 : 1 + sketch.axes.shape[1]], times, crowd, codes
        self._seen = torch.cat([*seen, codes - self._within_teams(codes)], 1)
        self._settle()

    def sharpen(self, generator: torch.Generator) -> None:
        """Control for what a network makes of the state and of the team's actions too.

        Where moves have little noise, any history would predict the fixed features' misfit. It
        also tells of the others' habits, which a new policy ends.
        """
        whole = _standard(self._whole - self._whole.mean(0))
        self.controls = torch.cat([self.controls, guesses(self._seen, whole, generator)], 1)
        self._settle()

    def _settle(self) -> None:
        log, outcomes = self.log, self._whole
        left = beyond(self.controls, outcomes)
        own = self._within_teams(left)
        own[:, :2] *= log.rewards.ndim == 3 or log.n_agents == 1
        # Where little is left of an outcome, that is the controls' own error.
        floors = CONSTANTS.clearly * outcomes.std(0, correction=0)
        self.plain, self.outcomes = _standard(own, floors), _standard(self._less_later(own), floors)
        self.leading, surprises = self.outcomes[:, : 2 + LEADING], _standard(self.surprises)
        self.effects = products(self.leading, surprises)
        self.earnings = self.outcomes[:, 1:2] * surprises

    def spills(self) -> bool:
        """Whether actions surely change the outcomes of those who are linked to their agents."""
        causes = products(self.surprises, self.brief[:, : 1 + LEADING])
        return bool(self.axes(causes, self._theirs(self.leading), least=0.0).numel())

    def spillovers(self) -> Tensor:
        """`[N, c]`: as `earnings`, of those who are linked to each agent."""
        return _standard(self._theirs(self.outcomes[:, 1:2]) * self.surprises)

    def _theirs(self, values: Tensor) -> Tensor:
        table = values.new_zeros(values.shape[1], *self.acted.shape)
        table[:, self.acted] = values.T
        theirs = passed_back(table, pairs(self.log.links_at(*self.teams)), self.acted.numel())
        return _standard(theirs[:, self.acted].T)

    def _less_later(self, values: Tensor) -> Tensor:
        """Less the mean of each agent's later rows, which takes out its lasting level.

        Its mean over all rows would hold the earlier noise, which its history then predicts.
        Agents with hardly any rows are left as they are.
        """
        if self.log.heads.sum() < 3 * self.log.acted.any(1).sum():
            return values
        agents, order = (self.rows[0] * self.log.n_agents + self.rows[2]).sort(stable=True)
        ends = torch.searchsorted(agents, agents, right=True) - 1
        sums = values[order].double().cumsum(0)
        later = (ends - torch.arange(len(ends), device=ends.device))[:, None]
        left = values[order] - (sums[ends] - sums) / later.clamp_min(1)
        return torch.empty_like(values).index_copy_(
            0, order, (left * (later / (later + 1)).sqrt()).float()
        )

    def axes(self, candidates: Tensor, *targets: Tensor, least: float = SLIGHT) -> Tensor:
        """`[K, R]`: the directions in `candidates` `[N, K]` that surely predict held-out `targets`.

        Those are by default the outcomes and the effects. Each direction has a deviation of 1, and
        the best must explain the `least` share of one target. At 0, they may involve the action.
        """
        wanted = torch.cat(targets or (self.outcomes, self.effects), 1).double()
        spreads = candidates.std(0, correction=0)
        scales = (1 / spreads).where(spreads > NOISE, 0)
        inputs = (candidates - candidates.mean(0)) * scales
        inputs = (beyond(self.controls, inputs) if least else inputs).double()
        weights, gain, error = directions(inputs, wanted, self.groups, CONSTANTS.senses)
        is_sure = (gain > CONSTANTS.caution * error) & (gain.max() > least)
        axes = scales[:, None] * weights[:, is_sure].float()
        return axes / ((candidates - candidates.mean(0)) @ axes).square().mean(0).sqrt()

    def hinges_on(self, candidates: Tensor, effects: Tensor) -> bool:
        """Whether `candidates` predict some `effects`.

        The few directions that predict the outcomes are tried first, as that is the sharper test.
        """
        few = candidates @ self.axes(candidates, self.outcomes)
        return any(x.numel() and self.axes(x, effects).numel() for x in (few, candidates))

    def improves_choices(self, columns: Tensor) -> bool:
        """Whether a good part of what choosing gains over the log needs `columns` `[N, R]`."""
        columns = columns - columns.mean(0)
        views = self.few, torch.cat([self.few, columns], 1)
        paid = beyond(torch.cat([self.states, columns], 1), self._rewards()[:, 1:])
        paid = self._less_later(self._within_teams(paid))
        halves = self.groups % 2 == 0, self.groups % 2 == 1

        def advantages(view: Tensor, half: Tensor) -> Tensor:
            weights = least_squares(
                products(self.surprises[half], view[half]).double(), paid[half].double()
            )
            return view @ weights.float().view(-1, view.shape[1]).T

        found = [[advantages(view, half) for view in views] for half in halves]
        plain, wider = (
            sum(float((self._changes(found[x][view]) * found[1 - x][1]).sum()) for x in (0, 1))
            for view in (0, 1)
        )
        return wider - plain > CONSTANTS.clearly * wider > 0

    def _changes(self, advantages: Tensor) -> Tensor:
        """`[N, c]`: the best code, less the log's usual one. An amount moves by one deviation."""
        if self.log.has_amounts:
            return advantages.sign()
        usual = self.codes - self.surprises
        best = advantages.where(usual > CONSTANTS.material, -torch.inf).argmax(1)
        return one_hot(best, usual.shape[1]) - usual

    def _rewards(self) -> Tensor:
        """`[N, 2]`: each move's reward, and the discounted sum from it on."""
        log = self.log
        paid = log.rewards.view(*log.active.shape, -1).where(log.acted, 0).double()
        sums = paid.clone()
        for step in reversed(range(log.n_steps - 1)):
            sums[:, step] += SOON * sums[:, step + 1]
        found = torch.stack([paid[self.rows], sums[self.rows]], 1)
        return _standard(found - found.mean(0)).float()

    def _within_teams(self, values: Tensor) -> Tensor:
        heads, team = self.acted.sum(1), self.acted.nonzero()[:, 0]
        sums = values.new_zeros(len(heads), values.shape[1]).index_add_(0, team, values)
        return values - (sums * ((heads > 1) / heads)[:, None])[team]


def beyond(controls: Tensor, values: Tensor) -> Tensor:
    """What a regression on `controls` `[N, P]` leaves of `values` `[N, Q]`."""
    controls = controls.double()
    return values - (controls @ least_squares(controls, values.double())).float()


def _standard(values: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    spreads = (values.square().mean(0) + floor**2).sqrt()
    return (values / spreads).nan_to_num(0, 0, 0).clamp(-FARTHEST, FARTHEST)
