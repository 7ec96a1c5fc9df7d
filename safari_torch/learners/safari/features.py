"""From a trained network to the features of every logged state."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.deep import Features, fixed_blocks
from safari_torch.embeddings.encoder import NOISE, Inputs, Projection
from safari_torch.embeddings.kernels import make_kernel
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.experience import Experience
from safari_torch.learners.safari.network import Network
from safari_torch.learners.safari.study import SAMPLE, Study, coarse, some
from safari_torch.policies.team import Representation
from safari_torch.runtime.memory import by_blocks
from safari_torch.runtime.seeding import stream


class Described(NamedTuple):
    experience: Experience
    representation: Representation
    features: Tensor  # [S + 1, E, W, D]
    log_prior: Tensor  # [S + 1, E, W, actions]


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
    familiar = (features.kinds == 2) / (found.square().mean(0) + 1e-4)
    representation = Representation(
        encoder=encoder,
        trunk=network.trunk,
        clone=network.clone,
        features=features,
        familiar=familiar,
    )
    frames, episodes, width = experience.counts.shape
    steps = torch.arange(frames, device=own.device).repeat_interleave(episodes)[:, None]
    described, log_prior = by_blocks(
        lambda step, legal, *seen: representation(Inputs(*seen), step, legal),
        steps,
        experience.legal.flatten(0, 1),
        *inputs,
        width=width,
    )
    leverages = described[team, slot].square() @ familiar
    familiar /= 2 * leverages.quantile(1 - CONSTANTS.tail).clamp_min(1)
    tables = (table.unflatten(0, (frames, episodes)) for table in (described, log_prior))
    return Described(experience, representation, *tables)


def _fit_features(study: Study, network: Network, sample: Inputs) -> Features:
    size, hidden = CONSTANTS.block, network.trunk(sample)
    linear = Projection.fit(sample.own[:, 0], size + size // 3)
    fixed, crowd = fixed_blocks(study.encoder.embedding, linear, sample)
    blocks = [
        linear,
        Projection.fit(fixed[:, 0], size if study.is_deep else 4 * size),
        Projection.fit(crowd[:, 0], size // 2),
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
    return Features(blocks=blocks, kernel=kernel, order=torch.cat(ranks).argsort(stable=True))
