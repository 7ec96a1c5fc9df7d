"""From a log to what its agents saw. The default learner and the baselines all start here."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.amounts import AmountKernel, AmountScale, sample_amounts
from safari_torch.embeddings.deep import Trunk
from safari_torch.embeddings.encoder import NOISE, Crowd, Encoder, Inputs, Neighbourhood, extents
from safari_torch.embeddings.finite import FiniteMeanEmbedding
from safari_torch.embeddings.kernels import resolve_kernel
from safari_torch.embeddings.layers import Readout
from safari_torch.embeddings.scaling import sample_states
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.affording import affordable
from safari_torch.learners.safari.cleaning import scale_amounts, scale_states, tame_rewards
from safari_torch.learners.safari.experience import Experience
from safari_torch.learners.safari.independence import acts_alone
from safari_torch.learners.safari.sensing.fitting import fit_senses
from safari_torch.learners.settings import is_open_ended, resolve_horizon
from safari_torch.policies.loading import unpacked
from safari_torch.policies.modes import Modes
from safari_torch.policies.policy import log_fields
from safari_torch.policies.saving import packed
from safari_torch.runtime.devices import resolve_device
from safari_torch.runtime.memory import by_blocks
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import stream

SAMPLE = 4096


class Amounts(NamedTuple):
    scale: AmountScale
    kernel: AmountKernel


@dataclass(frozen=True)
class Study:
    log: Trajectories  # The part that is used, on the device
    fields: dict[str, Any]  # What every policy keeps of its log
    experience: Experience
    encoder: Encoder
    inputs: Inputs  # Of the (S + 1) · E populations
    generator: torch.Generator  # On the device, for whatever follows
    is_deep: bool
    learned: int  # How many learned features the log can bear
    amounts: Amounts | None

    @property
    def width(self) -> int:
        """Of the trunk. Amounts need a value's slopes, which are harder to learn than its order."""
        return CONSTANTS.width * (1 + self.log.has_amounts)

    def new_clone(self) -> Readout:
        count = self.log.n_actions
        return self.new_readout(count if self.amounts is None else Modes.outputs(count))

    def new_trunk(self) -> Trunk:
        scales = torch.ones_like(self.encoder.limits[0])
        if self.encoder.neighbourhood is not None:
            scales[self.encoder.neighbourhood.places] = CONSTANTS.faint
        return Trunk.new(self.inputs, scales, self.width, self.generator)

    def new_readout(self, outputs: int, sees_crowd: bool = True) -> Readout:
        # With few teams, many numbers of the crowd would only memorise periods.
        room = int(self.log.active.sum()) // CONSTANTS.teams_per_feature * sees_crowd
        crowd, steps = min(room, self.inputs.crowd.shape[-1]), self.experience.horizon or 1
        return Readout.new(self.width, outputs, steps, crowd, self.generator)


def study_log(
    log: Trajectories,
    monitor: Monitor,
    *,
    horizon: int | None,
    effort: float,
    seed: int,
    device: str | torch.device,
    kernel: str | Kernel = "deep",
    lengthscale: float | None = None,
    standardize: bool = True,
    mean_field: bool = True,
    neighbours: bool = True,
    memory: bool = False,
) -> Study:
    """Clean the log, widen its states, lay it out, and fit the encoder."""
    steps = resolve_horizon(log, horizon)
    senses = fit_senses(log, steps, memory, seed, monitor)
    if senses and (earlier := monitor.settle("senses", partial(packed, senses, 0))):
        senses = unpacked(earlier, None)
    whole, log = log, affordable(log, steps, effort, seed, resolve_device(device), senses)
    if log.actions.shape != whole.actions.shape:
        monitor.chose({"share_of_log": int(log.heads.sum()) / int(whole.heads.sum())})
    fields = log_fields(whole, steps, is_open_ended(whole, horizon), log.device)
    if senses is not None:
        fields["senses"], log = senses.to(log.device), senses.widen(log)
    sample, generator = (
        sample_states(log, SAMPLE, stream(seed, "sample")),
        stream(seed, "training", log.device),
    )
    log.origin = whole.origin if log.actions.shape == whole.actions.shape else None
    scaling, limits = scale_states(log, sample, standardize, monitor)
    log = tame_rewards(log, monitor)
    experience = Experience.of(log, steps, stream(seed, "slots"))
    if senses and senses.links and not senses.links.spills:
        experience = replace(experience, links=None)

    is_deep = isinstance(kernel, str) and kernel == "deep"
    own = scaling(sample[: SAMPLE // 4]).clamp(*limits.double())
    # The median distance sees only a smooth trend, so a named kernel takes half of it.
    resolved = resolve_kernel("rbf" if is_deep else kernel, lengthscale, coarse(own) / 2)
    count = CONSTANTS.landmarks * (1 if is_deep else 3)
    spreads = (limits[1] - limits[0]).double().minimum(4 * coarse(own).std(0, correction=0)) / 3
    landmarks = own.new_empty(count, own.shape[1]).normal_(generator=generator) * spreads
    embedding = FiniteMeanEmbedding.fit(resolved, landmarks, count)
    encoder = Encoder(
        scaling=scaling,
        limits=limits,
        embedding=embedding,
        head_count=log.head_count,
        crowd=None,
        neighbourhood=None,
    )
    states, counts = experience.states(log).flatten(0, 1), experience.counts.flatten(0, 1)
    learned = min(CONSTANTS.block, int(experience.acted.sum()) // CONSTANTS.rows_per_feature)
    if mean_field:
        # In a small log, neighbours would only help the network to memorise rows. They also blur
        # the slopes that amounts need.
        pairs = neighbours and learned >= CONSTANTS.block // 2 and not log.has_amounts
        flags = senses.types.flags[: CONSTANTS.components] if senses and senses.types else []
        # Links say who is near, and no derived column is a place.
        places = whole.n_features * (pairs and not (senses and senses.links and senses.links.count))
        encoder = _with_mean_field(encoder, states, experience, places, generator, flags)
    if earlier := monitor.settle("encoder", lambda: packed(encoder, log.n_features)):
        encoder = unpacked(earlier, resolved).requires_grad_(False).to(log.device)
    inputs = by_blocks(lambda *block: encoder(*block)[0], states, counts, width=counts.shape[1])
    seen, amounts = Inputs(*inputs), None
    if log.has_amounts:
        scale = AmountScale.fit(whole).to(log.device)
        amounts = Amounts(scale, AmountKernel.fit(scale(sample_amounts(log)).clamp(-1, 1)))
        experience = replace(experience, amounts=scale_amounts(log, experience, scale, monitor))
        if experience.confounds_periods:
            experience = replace(experience, acts_alone=acts_alone(experience, seen))
    return Study(log, fields, experience, encoder, seen, generator, is_deep, learned, amounts)


def coarse(own: Tensor) -> Tensor:
    """Scaled states on a coarse grid. Whatever a policy keeps of them comes from these."""
    spread = (own.flatten(0, -2).std(0, correction=0).clamp_min(NOISE).log2().round() - 2).exp2()
    return (own / spread).round() * spread


def some(rows: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """At most `most` of `rows`, drawn without replacement."""
    return rows[torch.randperm(len(rows), generator=generator, device=rows.device)[: max(1, most)]]


def _with_mean_field(
    encoder: Encoder,
    states: Tensor,
    experience: Experience,
    places: int,
    generator: torch.Generator,
    flags: list[int],
) -> Encoder:
    """With the crowd, and with near neighbours by any of the first so many `places` columns.

    Those show their types' `flags` too.
    """
    counts = experience.counts.flatten(0, 1)
    crowds = (counts.sum(1) > 1).nonzero()[:, 0]
    if not len(crowds):
        return encoder
    teams = some(crowds, max(64, 32 * SAMPLE // counts.shape[1]), generator)
    own, there = encoder.own(states[teams].nan_to_num()), counts[teams] > 0
    encoder = encoder.but(crowd=Crowd.fit(encoder.embed(own, counts[teams]), CONSTANTS.components))
    # Where agents often share a state, the mean embedding says all there is to say of them.
    if not places or there.sum() < 0.9 * counts[teams].sum():
        return encoder
    near = _neighbourhood(encoder, states, experience, teams, places)
    near.shown = torch.cat([near.shown, near.shown.new_tensor(flags)])
    near.spread = near.spread.new_ones(len(near.shown))
    offsets = near(own, there)[there]
    # Where most agents share their place with many, the order of the rows would say who is near.
    if (offsets[..., torch.isin(near.shown, near.places)] == 0).all((1, 2)).float().mean() > 0.5:
        return encoder
    near.spread = offsets.square().mean((0, 1)).sqrt().clamp_min(10 * NOISE)
    near.extent = (
        4 * extents(own[..., near.places], counts[teams]).quantile(0.9, 0)[0]
    ).ceil().clamp_min(1) / 4
    return encoder.but(neighbourhood=near)


def _neighbourhood(
    encoder: Encoder, states: Tensor, experience: Experience, teams: Tensor, columns: int
) -> Neighbourhood:
    """Places differ widely within a population and change little in a step."""
    width, teams = states.shape[1], teams.clamp_max(experience.cells.shape[:2].numel() - 1)
    cells, targets, acted = (
        x.flatten(0, 1)[teams] for x in (experience.cells, experience.targets, experience.acted)
    )
    before = encoder.own(states[teams[:, None], cells // experience.n_actions])
    after = encoder.own(states[teams[:, None] + experience.cells.shape[1], targets % width])
    pace, apart = (
        change[kept].square().mean(0).sqrt().nan_to_num(0)
        for change, kept in (
            (after - before, acted & (targets < width)),
            (before.roll(1, 1) - before, acted & acted.roll(1, 1)),
        )
    )
    # Fixed columns count only if none moves, as they are more often traits than places.
    slowness = (apart / pace).where(pace > NOISE, NOISE * apart)[:columns]
    places = (slowness >= CONSTANTS.slow * slowness.max()).nonzero()[:, 0]
    places = places[slowness[places].argsort(descending=True)[: CONSTANTS.components]]
    shown = slowness.argsort(descending=True, stable=True)[: CONSTANTS.width // 2]
    weights = (slowness / apart[:columns].clamp_min(NOISE))[places]
    return Neighbourhood(
        count=CONSTANTS.neighbours,
        places=places,
        weights=weights / weights.max().clamp_min(1e-30),
        shown=shown,
        spread=torch.ones_like(shown, dtype=torch.float32),
        extent=torch.ones_like(weights),
    )
