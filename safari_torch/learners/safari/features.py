"""From a trained network to the features of every logged state."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.amounts import as_mixture
from safari_torch.embeddings.deep import CurvedFeatures, Features
from safari_torch.embeddings.encoder import NOISE, Inputs, Projection
from safari_torch.embeddings.kernels import make_kernel
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.by_type import ByType
from safari_torch.learners.safari.experience import Experience
from safari_torch.learners.safari.network import Network
from safari_torch.learners.safari.pulls import Pulls
from safari_torch.learners.safari.spillover import Spillover
from safari_torch.learners.safari.study import SAMPLE, Study, coarse, some
from safari_torch.learners.safari.traits import Traits
from safari_torch.policies.climbing import Climber
from safari_torch.policies.modes import LEAST_REACH, Modes
from safari_torch.policies.team import Representation
from safari_torch.runtime.memory import by_blocks
from safari_torch.runtime.seeding import stream


class Described(NamedTuple):
    experience: Experience
    representation: Representation
    features: Tensor  # [S + 1, E, W, D]
    cloned: Tensor  # [S + 1, E, W, ·]: log π_b, or for amounts the outputs behind its `Modes`
    traits: Traits | None = None
    pulls: Pulls | None = None
    by_type: ByType | None = None
    climber: Climber | None = None
    spillover: Spillover | None = None

    @property
    def usual(self) -> Tensor:
        """The logging policy's mean code, which broadcasts to `[S, E, W, terms]`."""
        if self.climber is None:
            return self.cloned[:-1].exp()
        return as_mixture(0 * self.climber.kernel.centre)


def describe(study: Study, network: Network) -> Described:
    experience, inputs, encoder = study.experience, study.inputs, study.encoder
    there = (experience.counts.flatten(0, 1) > 0).nonzero()
    team, slot = some(there, SAMPLE, stream(0, "features", there.device)).unbind(1)
    own = coarse(inputs.own[team, slot])[:, None]
    sample = Inputs(own, inputs.crowd[team], inputs.offsets[team, slot, None])
    features = _fit_features(study, network, sample)
    if not network.trunk.pairs:
        encoder = encoder.but(neighbourhood=None)
    found = features(encoder.embedding, sample, network.trunk(sample))[:, 0]
    # Only the fixed kernel says what is familiar, as a network can map anything onto anything.
    scales = (features.kinds == 2) / (found.square().mean(0) + 1e-4)
    familiar = scales.clone()
    representation = Representation(
        encoder=encoder,
        trunk=network.trunk,
        clone=network.clone,
        features=features,
        familiar=familiar,
    )
    frames, episodes, width = experience.counts.shape
    steps = torch.arange(frames, device=own.device).repeat_interleave(episodes)[:, None]

    def outputs(step: Tensor, legal: Tensor, *seen: Tensor) -> tuple[Tensor, Tensor]:
        if study.amounts is None:
            return representation(Inputs(*seen), step, legal)
        return representation.outputs(Inputs(*seen), step)

    described, cloned = by_blocks(
        outputs, steps, experience.legal.flatten(0, 1), *inputs, width=width
    )
    leverages = described[team, slot].square() @ familiar
    familiar /= 2 * leverages.quantile(1 - CONSTANTS.tail).clamp_min(1)
    described, cloned = (table.unflatten(0, (frames, episodes)) for table in (described, cloned))
    lasting = Traits.of(study), Pulls.of(study, described), ByType.of(study)
    if study.amounts is None:
        return Described(experience, representation, described, cloned, *lasting)
    (scale, kernel), (turns, narrowing) = study.amounts, CONSTANTS.climbs[0]
    climber = Climber(scale=scale, kernel=kernel, reach=0.0, turns=turns, narrowing=narrowing)
    climber = climber.but(leverages=CONSTANTS.edge**2 * scales / experience.acted.sum())
    experience, climber = _against_clone(experience, cloned[:-1], climber)
    spillover = Spillover.of(study, described[..., features.kinds == 1])
    return Described(experience, representation, described, cloned, *lasting, climber, spillover)


def _against_clone(
    experience: Experience, cloned: Tensor, climber: Climber
) -> tuple[Experience, Climber]:
    """Code the amounts as their difference from the clone's mean, and measure their support.

    What the features miss of a state's value then cannot pose as the effect of amounts that follow
    the state.
    """
    assert experience.amounts is not None

    def compared(outputs: Tensor, amounts: Tensor) -> tuple[Tensor, Tensor]:
        modes = Modes.of(outputs, climber.scale)
        remoteness = modes.judge(amounts.T[:, None])[1][0]
        return climber.terms(amounts, modes.usual(climber.kernel)), remoteness

    terms, remoteness = by_blocks(compared, cloned.flatten(0, 2), experience.amounts.flatten(0, 2))
    shape = experience.amounts.shape[:3]
    logged = remoteness.view(shape).gather(2, experience.cells)[experience.acted]
    rank = math.ceil(CONSTANTS.covered**climber.kernel.count * len(logged))
    reach = max(float(logged.kthvalue(rank).values), LEAST_REACH)
    return experience.coded(terms.unflatten(0, shape)), climber.but(reach=reach)


def _fit_features(study: Study, network: Network, sample: Inputs) -> Features:
    size, hidden = CONSTANTS.block, network.trunk(sample)
    linear = Projection.fit(sample.own[:, 0], size + size // 3)
    kind, more = (Features, 0) if study.amounts is None else (CurvedFeatures, size // 2)
    fixed, crowd = kind.fixed_blocks(study.encoder.embedding, linear, sample)
    blocks = [
        linear,
        Projection.fit(fixed[:, 0], more + (size if study.is_deep else 4 * size)),
        Projection.fit(crowd[:, 0], more + size // 2),
    ]
    if study.is_deep and study.learned:
        # What the network's readouts use matters, however little of its variance that is.
        readouts = network.rewards, network.values.readout, network.clone.readout
        hidden, heads = hidden[:, 0], torch.cat([readout.weight for readout in readouts]).T
        heads = heads / (hidden @ heads).std(0).clamp_min(10 * NOISE)
        axes = heads @ Projection.fit(hidden @ heads, study.learned).axes
        blocks.append(Projection(centre=hidden.mean(0), axes=axes))
    # Every block's strongest features come first. The linear block's come soonest if it is small
    # enough to hold the whole state, and otherwise the network's do.
    paces = (8, 2, 1, 2) if sample.own.shape[-1] <= 2 * size else (1, 2, 1, 8)
    ranks = [
        torch.arange(block.axes.shape[1], device=hidden.device) / pace
        for block, pace in zip(blocks, paces, strict=False)
    ]
    kernel = make_kernel("linear", CONSTANTS.reach).to(hidden)
    return kind(blocks=blocks, kernel=kernel, order=torch.cat(ranks).argsort(stable=True))
