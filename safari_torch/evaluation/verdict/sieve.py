"""The judge's own features of a move, under the logged action and under the policy's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.amounts import PARTS, QUADRATIC, WAVE
from safari_torch.embeddings.deep import CURVED
from safari_torch.embeddings.encoder import NOISE, Projection
from safari_torch.evaluation.verdict.exposure import exposures
from safari_torch.evaluation.verdict.opinions import Opinions
from safari_torch.evaluation.verdict.panel import Panel
from safari_torch.posteriors.ridge import least_squares
from safari_torch.runtime.memory import by_blocks

BLOCK = 24
BY_ACTION = 160  # Weights that the actions share out among themselves
ROWS_PER_WEIGHT = 15
TEAM = 4  # Features of the others, for each action that they take
SAMPLE = 4096
LINEAR, CLOCK, CROWD = 0, 1, 4  # Among ψ's blocks


class Moves(NamedTuple):
    """Features `[rows, D]`, float64."""

    logged: Tensor
    chosen: Tensor  # Under the policy's chances
    following: Tensor  # Likewise in the next state; 0 after a true end
    paid: Tensor  # The logged ones, of whoever is paid: moves, or teams


class Sieve:
    """`x(ω, a) = (ψ, [a = b] · ψ, π(a | ω), its advantage, the team's embedding, the links')`.

    ψ holds the state, a kernel on it, the crowd, the step and what the policy makes of them, the
    strongest first. Each action has weights for as many as its rows can bear. For amounts, the
    terms of a kernel stand for `[a = b]`.

    Attributes:
        of_state: `[D]`, the features that no action changes.
        is_linear: `[D]`, those of them that are linear in the state.
        of_action: `[D]`, those that one action has to itself.
        of_team: `[D]`, those that the other agents' actions change.
        of_links: `[D]`, those of the linked agents' actions.
        of_crowd: `[D]`, those of the other agents' states alone.
        mains: `[D]`, the action whose constant, or the amount whose slope, each one is, or -1.
        is_plain: `[D]`, the constants, which no ridge shrinks.
        is_simple: `[D]`, those of a model in which each action's effect is linear in the state.
        is_coarse: `[D]`, the stronger half.
    """

    def __init__(self, panel: Panel, opinions: Opinions) -> None:
        self.panel, self.opinions, experience = panel, opinions, panel.experience
        self.states, blocks = _states(panel, opinions)
        paid, self.expected = len(panel.rewards), None
        if panel.log.has_amounts:
            # The part of a term that follows the state would pose as what ψ misses of its worth.
            rows = self.states.flatten(0, 1)[panel.slot].double()
            slopes = least_squares(rows, opinions.logged[:, 1:].double()).float()
            self.expected = self.states @ torch.cat([-slopes.sum(1, True), slopes], 1)
        # What a step adds to every value matters only to agents that can end.
        self.shared = ((blocks != CLOCK) | experience.agents_end).nonzero()[:, 0]
        self.shared = self.shared[: max(2, paid // ROWS_PER_WEIGHT)]
        sizes, orders, self.usual = _sizes(panel, self.states.shape[-1])
        self.actions = torch.repeat_interleave(sizes)
        self.columns = torch.arange(len(self.actions), device=sizes.device)
        self.columns -= (sizes.cumsum(0) - sizes)[self.actions]

        counts = experience.counts.flatten(0, 1)[..., None]
        self.taken = opinions.taken / experience.acted.sum(-1).view(-1, 1, 1).clamp_min(1)
        self.shares = counts / counts.sum(1, True).clamp_min(1)
        self.teams = [self._of_team(x) for x in (self.taken, opinions.chances * self.shares)]
        # The rest are means of the agents' own features, which a paid team has already.
        joint = panel.log.n_actions + (opinions.shown is not None)
        self.is_joint = torch.arange(self.teams[0].shape[1], device=counts.device) < joint

        shared, self.exposed = len(self.shared), exposures(panel, opinions, self.states)
        parts = shared, len(self.actions), 3, self.teams[0].shape[1], self.exposed.shape[2]
        kinds = torch.repeat_interleave(sizes.new_tensor(parts))
        self.of_state, self.of_team = kinds == 0, kinds == 3
        self.of_action, self.of_links = kinds == 1, kinds == 4
        self.is_linear = pad(blocks[self.shared] == LINEAR, (0, len(kinds) - shared))
        among = blocks[torch.cat([self.shared, self.columns])]
        self.of_crowd = pad(among == CROWD, (0, sum(parts[2:])))
        self.mains = torch.full_like(kinds, -1)
        orders, is_constant = orders[self.actions], self.columns == 0
        self.mains[kinds == 1] = self.actions.where(is_constant & (orders < QUADRATIC), -1)
        self.is_plain = kinds < 0
        self.is_plain[kinds == 1] = is_constant & (orders < WAVE)
        self.is_plain[0] = True
        self.is_simple = kinds != 2
        self.is_simple[kinds == 1] = (blocks[self.columns] <= LINEAR) & (orders < WAVE)
        self.is_coarse = torch.ones_like(self.of_state)
        self.is_coarse[(shared + 1) // 2 : shared] = False
        self.is_coarse[kinds == 1] = 2 * self.columns < sizes[self.actions]

    def moves(self) -> Moves:
        panel, chances = self.panel, self.opinions.chances.flatten(0, 1)
        logged = self._rows(panel.slot, self.opinions.logged, self.teams[0], self.exposed[0])
        chosen, following = (
            self._rows(slots, chances[slots], self.teams[1], exposed)
            for slots, exposed in zip((panel.slot, panel.next_slot), self.exposed[1:], strict=True)
        )
        paid = logged if panel.own_rewards else self._of_paid_teams()
        return Moves(logged, chosen, following.mul_(panel.goes_on[:, None]), paid)

    def blind_changes(self) -> Tensor:
        """`[N, D]`: what the log's moves gain in features by not being drawn from its plain mix."""
        codes = self.opinions.logged, self.opinions.blind()
        others = self.teams[0], self.exposed[0]
        logged, blind = (self._rows(self.panel.slot, code, *others) for code in codes)
        return logged - blind

    def _rows(self, slots: Tensor, chances: Tensor, of_teams: Tensor, exposed: Tensor) -> Tensor:
        states, teams = self.states.flatten(0, 1)[slots], slots // self.states.shape[1]
        judged = (self.opinions.features.flatten(0, 1)[slots] * chances[..., None]).sum(1)
        if self.expected is not None:
            chances = chances - self.expected.flatten(0, 1)[slots]
        parts = (
            states[:, self.shared],
            states[:, self.columns] * chances[:, self.actions],
            judged,
            of_teams[teams],
            exposed,
        )
        return torch.cat(parts, 1).double()

    def _centred(self, shares: Tensor) -> Tensor:
        """Summed codes `[teams, W, terms]`, less what their states lead one to expect."""
        if self.expected is None:
            return shares
        return shares - self.expected[: len(shares)] * shares.sum(-1, True)

    def _of_paid_teams(self) -> Tensor:
        """The mean of the moves' features over all of a team's agents."""
        taken, panel = self.taken, self.panel
        sums = self.states[: len(taken)].mT @ self._centred(taken)
        parts = (
            sums.sum(-1)[:, self.shared],
            sums[:, self.columns, self.actions],
            (self.opinions.features[: len(taken)] * taken[..., None]).sum((1, 2)),
            self.teams[0] * self.is_joint,
        )
        return torch.cat(parts, 1)[panel.experience.active.flatten()].double()

    def _of_team(self, shares: Tensor) -> Tensor:
        """`[teams, ·]`, from the shares `[teams, W, actions]` of each state and action."""
        if not self.panel.sees_teams:
            return shares[:, 0, :0]
        teams = int(self.panel.experience.active.sum()) // ROWS_PER_WEIGHT
        size = max(1, min(TEAM, min(teams, BY_ACTION // 4) // self.panel.log.n_actions))
        embedding = self.states[: len(shares), :, :size].mT @ self.opinions.moved(
            self._centred(shares)
        )
        parts = (
            embedding[:, 0].square(),
            self.opinions.crowding(shares),
            embedding.flatten(1),
            (self.opinions.features[: len(shares)] * shares[..., None]).sum((1, 2)),
        )
        return torch.cat(parts, 1)


def _sizes(panel: Panel, most: int) -> tuple[Tensor, Tensor, int]:
    """Each term's number of weights and its order, and the term that the others differ from."""
    room = min(BY_ACTION, len(panel.rewards) // ROWS_PER_WEIGHT)
    if panel.study.amounts is not None:
        orders = panel.study.amounts.kernel.orders
        shares = 1 / orders.new_tensor(PARTS)[orders]
        sizes = (shares * min(most, room / float(shares.sum()))).long()
        return pad(sizes.maximum((orders < WAVE).long()), (1, 0)), pad(orders, (1, 0)), 0
    counts = panel.action.bincount(minlength=panel.experience.n_actions)
    sizes = (counts // ROWS_PER_WEIGHT).clamp(1, max(1, min(room // max(1, len(counts) - 1), most)))
    sizes[counts.argmax()] = 0
    return sizes, 0 * sizes, int(counts.argmax())


def _states(panel: Panel, opinions: Opinions) -> tuple[Tensor, Tensor]:
    """`ψ` `[teams, W, P]`, each with a variance of about 1, and their blocks `[P]`."""
    inputs, embedding = panel.study.inputs, panel.study.encoder.embedding
    teams, width = inputs.own.shape[:2]
    sample = panel.slot[:: -(-len(panel.slot) // SAMPLE)]

    def whitened(values: Tensor, most: int = BLOCK, limit: float = 6) -> Tensor:
        values = values.expand(teams, width, -1).flatten(0, 1).float()
        found = Projection.fit(values[sample], most)(values)
        spread = found[sample].std(0, correction=0)
        return (found / spread)[:, spread > 30 * NOISE].clamp(-limit, limit)

    steps = torch.arange(panel.steps + 1, device=sample.device)
    waves = torch.arange(1, min(BLOCK, panel.steps * panel.is_episodic) or 1, device=steps.device)
    clock = 2**0.5 * torch.cos(math.pi * (steps[:, None] + 0.5) * waves / panel.steps)
    if panel.is_episodic and panel.steps > 2:  # Much is often settled in the last step.
        clock = torch.cat([(steps[:, None] == panel.steps - 1) * panel.steps**0.5, clock], 1)
    times = clock.repeat_interleave(panel.episodes * width, 0)
    linear, crowd = whitened(inputs.own, 2 * BLOCK), whitened(inputs.crowd[:, None], BLOCK // 4)
    if not panel.sees_teams:
        crowd = crowd[:, :0]
    (kernel,) = by_blocks(
        lambda own: [embedding.features(own.double()).float()], inputs.own.flatten(0, 1)
    )
    views = [whitened(x) for x in (opinions.values, opinions.chances)]
    leading = torch.cat([views[0], linear[:, : BLOCK // 4]], 1)
    blocks = {  # By how soon their features come
        linear: 4,
        times: 1,
        torch.cat(views, 1): 2,
        whitened(kernel.view(teams, width, -1)): 1,
        crowd: 1 / 2,
        (times[:, :4, None] * leading[:, None]).flatten(1): 1,
        (crowd[:, :2, None] * leading[:, None]).flatten(1): 1 / 3,
    }
    if panel.log.has_amounts:  # As in the policy, whose effects are slopes
        curved, counts = linear[:, :CURVED], panel.experience.counts.view(teams, 1, width)
        means = counts @ curved.view(teams, width, -1) / counts.sum(-1, True).clamp_min(1)
        means = means[:, 0, : CURVED // 2 * panel.sees_teams].repeat_interleave(width, 0)
        curved = torch.cat([curved, means], 1)
        first, second = torch.triu_indices(*[curved.shape[1]] * 2, device=curved.device)
        products = (curved[:, first] * curved[:, second]).view(teams, width, -1)
        blocks[whitened(products, limit=math.inf)] = 2
    ranks = [(1 + torch.arange(x.shape[1], device=x.device)) / pace for x, pace in blocks.items()]
    order = torch.cat(ranks).argsort(stable=True)[: 4 * BLOCK]
    states = pad(torch.cat(list(blocks), 1)[:, order], (1, 0), value=1.0)
    kinds = torch.repeat_interleave(order.new_tensor([x.shape[1] for x in blocks]))
    return states.view(teams, width, -1), pad(kinds[order], (1, 0), value=-1)
