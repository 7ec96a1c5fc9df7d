"""A first, small model of the log, which tells what the later ones should look at.

One network predicts next states and rewards while parts of its input are hidden at random. A
part is kept only if showing it lowers a held-out error. Inputs that do not matter would let a
network recognise episodes, and would tie the policy to the logged population size.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from safari_torch.learners.monitor import Monitor
from safari_torch.learners.team.batches import TeamBatch, TeamBatches
from safari_torch.learners.team.experience import GONE, Experience
from safari_torch.learners.team.surroundings import Surroundings
from safari_torch.networks.layers import Inputs, Network
from safari_torch.networks.training import Schedule, train

UPDATES, FEWEST_UPDATES, AGENTS_PER_BATCH, WIDTHS = 400, 150, 768, [64, 64]
CHANCE_SHOWN = 0.6
# A part must explain this share of a target's variance, by this many standard errors.
STRONG, WEAK = (0.005, 4.0), (0.002, 1.5)
EVIDENCE = {"neighbours": STRONG, "crowd": STRONG, "step": STRONG, "place": (0.005, 3.0)}
# The previous reward is used only where it explains this share of what the model leaves, and
# where what the model leaves is this large against the reward's change in a step.
SMALLEST_CARRY_OVER, SMALLEST_UNEXPLAINED = 0.3, 0.3
# The reward is understood if this share of its variance is left, and a log is narrow if a clone
# leaves this share of its actions' entropy.
UNDERSTOOD, NARROW = 0.85, 0.75
# Decisions follow the crowd if seeing it leaves a clone this share of its surprise.
FOLLOWS_CROWD = 0.93
FEWEST_SWAPS = 400
# A step stands out if its error is this many times the mean.
ODD_STEP = 3.0
LARGEST_PERSISTENCE, FEWEST_PAIRS = 0.985, 40
# Agents' own rewards are set aside only if the team's model cuts their error by this factor.
TEAM_MODEL_ADVANTAGE = 0.8


@dataclass(frozen=True)
class Findings:
    """What matters in a log.

    `persistence` is the c of `r[h] - c·r[h-1]`: how much of the reward that states and actions
    leave unexplained carries over to the next step.
    """

    surroundings: Surroundings
    reward_changes_with_step: bool
    seasonal: bool  # Rewards or moves change with the step.
    persistence: float
    use_own_rewards: bool
    narrow: bool  # The logged actions are very predictable.


class _Shown(NamedTuple):
    crowd: bool = True
    neighbours: bool = True
    step: bool = True
    place: bool = True


class _Errors(NamedTuple):
    """Each tensor has one row for each team, in units of its target's spread."""

    agents: Tensor  # Mean squared errors of each column's change, and of the own reward.
    team: Tensor  # Residuals of the reward, of its change, and of the summed own rewards.


def survey(
    experience: Experience,
    surroundings: Surroundings,
    mean_field: bool,
    effort: float,
    generator: torch.Generator,
    monitor: Monitor,
) -> Findings:
    """Try each notion of who is near, and report on the one that explains most."""
    batches = TeamBatches(experience, AGENTS_PER_BATCH, generator)
    candidates = surroundings.position_candidates(experience) if mean_field else []
    surroundings = surroundings if mean_field else surroundings.without_crowd()
    trials = [
        _Survey(batches, seen).run(effort, monitor)
        for seen in [surroundings.with_neighbours(c) for c in candidates] or [surroundings]
    ]
    return max(trials, key=lambda trial: trial[0])[1]


class _Survey:
    def __init__(self, batches: TeamBatches, surroundings: Surroundings) -> None:
        self.batches, self.surroundings = batches, surroundings
        self.experience = batches.experience
        teams = self.experience.teams
        self.targets = torch.stack([teams.reward, teams.reward - teams.reward[teams.previous]], 1)
        self.weights = torch.stack([teams.active, batches.follows], 1).float()
        scales = map(batches.level_and_spread, self.targets.T, self.weights.T, strict=True)
        self.levels, self.spreads = teams.reward.new_tensor(list(scales)).T
        self.gain = batches.gain(surroundings)
        has_places = surroundings.encoder.neighbourhood is not None
        self.placeless = surroundings.without_places() if has_places else surroundings
        self.pace = surroundings.pace(self.experience)

    def run(self, effort: float, monitor: Monitor) -> tuple[float, Findings]:
        batches, generator, self.monitor = self.batches, self.batches.generator, monitor
        example = self.surroundings(batches.fitted[:0])
        outputs = example.own.shape[1] + 3
        extra = self.experience.n_actions + 3 + _nearest(example).shape[1]
        example = example._replace(offsets=example.offsets[:, :0])
        network = Network.new(example, WIDTHS, outputs, self.experience.n_steps, generator, extra)
        updates = max(FEWEST_UPDATES, round(UPDATES * min(effort, 1)))
        plan = (
            torch.rand(updates, len(EVIDENCE), generator=generator, device=generator.device)
            < CHANCE_SHOWN
        )
        coming = iter(plan.tolist())
        some = batches.of(batches.checked[:: -(-len(batches.checked) // (2 * batches.size))])

        def loss(model: Network, batch: TeamBatch, shown: _Shown) -> Tensor:
            errors = self._errors(model, batch, shown)
            return errors.agents.mean(0).sum() / 2 + errors.team[:, :2].square().mean()

        self.network = train(
            network,
            lambda model, _: loss(model, batches.draw(), _Shown(*next(coming))),
            lambda model: float(loss(model, some, _Shown())),
            Schedule("survey", updates, rate=1e-2, weight_decay=0.05, at_least=updates // 2),
            monitor,
        )
        return self._judge()

    def _errors(
        self, network: Network, batch: TeamBatch, shown: _Shown, crowds_of: Tensor | None = None
    ) -> _Errors:
        moves, own = batch.moves, self.surroundings.own
        seen = (self.surroundings if shown.place else self.placeless)(moves.source)
        near = _nearest(seen) * shown.neighbours
        crowd = (
            seen.crowd if crowds_of is None else self.surroundings.crowds[crowds_of[batch.places]]
        )
        seen = seen._replace(crowd=crowd * shown.crowd)
        steps = self.experience.teams.step[moves.team] if shown.step else None
        flags = [
            own.new_full((len(moves), 1), on) for on in (shown.crowd, shown.neighbours, shown.place)
        ]
        outputs = network(seen, steps, self.batches.actions(moves.action), near, *flags)
        change, own_reward, team_terms = outputs.split([own.shape[1], 1, 2], 1)
        moved = (own[moves.target] - own[moves.source]) / self.pace
        change = (change - moved) * (moves.target != GONE)[:, None]
        own_reward = own_reward - moves.reward[:, None]
        predicted = batch.sums(self.levels + self.gain * self.spreads * team_terms)
        residuals = (self.targets[batch.teams] - predicted) * self.weights[batch.teams]
        return _Errors(
            batch.sums(torch.cat([change, own_reward], 1).square()),
            torch.cat([residuals / self.spreads, -batch.sums(own_reward) / self.spreads[0]], 1),
        )

    def _judge(self) -> tuple[float, Findings]:
        """The gain from neighbours, and the findings."""
        self.checked = self.batches.of(self.batches.checked)
        self.steps = self.experience.teams.step[self.checked.teams]
        errors = self._errors(self.network, self.checked, _Shown())
        self.persistence, self.use_own_rewards = self._persistence(errors, self.checked.teams)
        evidence = dict(EVIDENCE)
        if self.persistence:  # Neighbours may show what the agent's own state hides.
            evidence["neighbours"] = WEAK
        if self.experience.merged:  # Few states give a summary too small to tell episodes by.
            evidence["crowd"] = WEAK

        # One part at a time, so that of two which tell the same, one stays.
        shown, kept, rises, matters = _Shown(), self._losses(_Shown(), self.checked), {}, {}
        for part, needed in evidence.items():
            fewer = shown._replace(**{part: False})
            hidden = self._losses(fewer, self.checked)
            rises[part] = hidden - kept
            matters[part] = _is_clear(rises[part], *needed)
            if part == "neighbours":
                matters[part] &= self.surroundings.encoder.neighbourhood is not None
            if part == "crowd":
                matters[part] &= self._is_more_than_a_clock(shown, rises[part])
            if not matters[part].any():
                shown, kept = fewer, hidden

        narrow, follows_crowd = self._habits()
        seen = self.surroundings.without_neighbours()
        if shown.neighbours:
            # A model that has not understood the reward cannot vouch that places do not matter.
            relative = kept[:, -1].mean() < UNDERSTOOD and not shown.place and not narrow
            seen = self.placeless if relative else self.surroundings.without_districts()
        seen = seen if shown.crowd or follows_crowd else seen.without_crowd()
        with_step = bool(matters["step"][-2:].any())
        if not self.persistence:
            # A short fit can miss a pay-off at one late step, which then stands out in its errors.
            by_step = self.steps.bincount(kept[:, -1]) / self.steps.bincount().clamp_min(1)
            with_step |= bool(by_step.max() > ODD_STEP * by_step.mean().clamp_min(0.05))
        findings = Findings(
            seen, with_step, with_step or shown.step, self.persistence, self.use_own_rewards, narrow
        )
        return float(rises["neighbours"].mean(0).sum()), findings

    def _losses(self, shown: _Shown, batch: TeamBatch, crowds_of: Tensor | None = None) -> Tensor:
        """For each team, its agents' errors and last the error in its reward."""
        errors = self._errors(self.network, batch, shown, crowds_of)
        mix = self.spreads * self.spreads.new_tensor([1 - self.persistence, self.persistence])
        innovation = errors.team[:, :2] @ mix / mix.norm()
        if self.use_own_rewards:
            innovation = errors.team[:, 2]
        elif self.persistence:
            innovation = innovation * self.batches.follows[batch.teams]
        return torch.cat([errors.agents, innovation.square()[:, None]], 1)

    def _is_more_than_a_clock(self, shown: _Shown, otherwise: Tensor) -> Tensor:
        """Whether errors rise when teams get the crowd of another team at the same step."""
        batch, teams = self.checked, self.experience.teams
        if self.experience.merged and len(batch.teams) < FEWEST_SWAPS:
            # A few held-out episodes have much the same crowds, and this summary cannot overfit.
            batch = self.batches.of(teams.active.nonzero()[:, 0])
            otherwise = otherwise.mean(0)
        steps = teams.step[batch.teams]
        places = torch.arange(len(steps), device=steps.device)
        first, last = (torch.searchsorted(steps, steps, right=end) for end in (False, True))
        partners = first + last - 1 - places
        rise = self._losses(shown, batch, batch.teams[partners]) - self._losses(shown, batch)
        return _is_clear(rise.where((partners != places)[:, None], otherwise), *WEAK)

    def _habits(self) -> tuple[bool, bool]:
        """Whether the logged actions are very predictable, and whether they follow the crowd.

        A policy must see all that a narrow log's decisions relied on, or it cannot clone them.
        """
        batches, actions, generator = (
            self.batches,
            self.experience.n_actions,
            self.batches.generator,
        )
        alone, checked = self.surroundings.without_neighbours(), self.checked

        def surprise(clone: Network, batch: TeamBatch, shown: Tensor) -> Tensor:
            seen, shown = alone(batch.moves.source), shown[batch.places, None].float()
            steps = self.experience.teams.step[batch.moves.team]
            logits = clone(seen._replace(crowd=seen.crowd * shown), steps, shown)
            return batch.mean(cross_entropy(logits, batch.moves.action, reduction="none"))

        every_other = torch.arange(batches.size, device=generator.device) % 2
        example, steps = alone(batches.fitted[:0]), self.experience.n_steps
        clone = train(
            Network.new(example, WIDTHS, actions, steps, generator, extra=1),
            lambda clone, _: surprise(clone, batches.draw(), every_other),
            lambda clone: 0.0,
            Schedule("habits", FEWEST_UPDATES, rate=1e-2, weight_decay=0.05),
            self.monitor,
        )
        blind, seeing = (
            surprise(clone, checked, torch.full_like(checked.teams, shown)) for shown in (0, 1)
        )
        shares = checked.moves.action.bincount(checked.shares) / checked.shares.sum()
        narrow = bool(seeing.minimum(blind) < NARROW * torch.special.entr(shares).sum())
        return narrow, narrow and bool(seeing < FOLLOWS_CROWD * blind)

    def _persistence(self, errors: _Errors, teams: Tensor) -> tuple[float, bool]:
        """Fit c jointly with the reward model, by regressing one residual on the other.

        The plain autocorrelation of rewards would also count what the states explain.
        """
        experience, follows = self.experience, self.batches.follows[teams]
        level, change, own = errors.team[follows].T
        before = level - change * self.spreads[1] / self.spreads[0]
        persistence, left = _regress(level, before)
        unexplained = float(level.square().mean())
        # An early end would cut the sum short that carries the change forward.
        if (
            experience.teams_end_early
            or len(level) < FEWEST_PAIRS
            or unexplained < SMALLEST_UNEXPLAINED * float(self.spreads[1] / self.spreads[0]) ** 2
            or left > (1 - SMALLEST_CARRY_OVER) * unexplained
            or persistence < 0
        ):
            return 0.0, experience.own_rewards
        if experience.own_rewards:
            earlier = self.batches.of(experience.teams.previous[teams[follows]])
            own_before = self._errors(self.network, earlier, _Shown()).team[:, 2]
            if left > TEAM_MODEL_ADVANTAGE * _regress(own, own_before)[1]:
                return 0.0, True
        return min(persistence, LARGEST_PERSISTENCE), False


def _is_clear(rise: Tensor, smallest: float, standard_errors: float) -> Tensor:
    """`[teams, targets] -> [targets]`: whether the mean rise is both large and significant."""
    noise = standard_errors * rise.std(0, correction=0) / len(rise) ** 0.5
    return rise.mean(0) > noise.clamp_min(smallest)


def _nearest(seen: Inputs) -> Tensor:
    """The two nearest neighbours side by side, which a short fit reads sooner than a pool."""
    return seen.offsets[:, :2].flatten(1)


def _regress(values: Tensor, on: Tensor) -> tuple[float, float]:
    """The slope through the origin, and the mean squared error that it leaves."""
    slope = (values @ on / (on @ on)).nan_to_num(0)
    return float(slope), float((values - slope * on).square().mean())
