"""From a trained network to the features of every logged state."""

from typing import NamedTuple

import torch
from torch import Tensor

from safari_torch.embeddings.deep import Features, raw_blocks
from safari_torch.embeddings.encoder import Inputs, Projection
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.network import Network
from safari_torch.learners.safari.study import SAMPLE, Study, coarse, some
from safari_torch.policies.team import Representation
from safari_torch.runtime.memory import by_blocks
from safari_torch.runtime.seeding import stream


class Described(NamedTuple):
    representation: Representation
    features: Tensor  # [S + 1, E, W, D]
    log_prior: Tensor  # [S + 1, E, W, actions]


def describe(study: Study, network: Network, is_deep: bool) -> Described:
    """Without `is_deep`, the fixed kernel gets the room of the network's features."""
    experience, inputs, encoder, size = (
        study.experience,
        study.inputs,
        study.encoder,
        CONSTANTS.block,
    )
    there = (experience.counts.flatten(0, 1) > 0).nonzero()
    team, slot = some(there, SAMPLE, stream(0, "features", there.device)).unbind(1)
    own = coarse(inputs.own[team, slot])[:, None]
    sample = Inputs(own, inputs.crowd[team], inputs.offsets[team, slot, None])
    linear = Projection.fit(own[:, 0], size + size // 3)
    raw = raw_blocks(encoder.embedding, linear, sample, network.trunk(sample))
    learned = min(CONSTANTS.width, int(experience.acted.sum()) // CONSTANTS.rows_per_feature)
    sizes = [size if is_deep else 4 * size, size // 2, *[learned] * (is_deep and learned > 0)]
    blocks = [
        linear,
        *(Projection.fit(part[:, 0], most) for part, most in zip(raw[1:], sizes, strict=False)),
    ]
    # Every block's strongest features come first. The linear block's come soonest if it is small
    # enough to hold the whole state, and otherwise the network's do.
    paces = [4 * size if own.shape[-1] <= 2 * size else size // 2, *sizes]
    ranks = [
        torch.arange(block.axes.shape[1], device=own.device) / pace
        for block, pace in zip(blocks, paces, strict=True)
    ]
    if len(ranks) > 3 and own.shape[-1] > 2 * size:
        ranks[3] /= 4
    features = Features(blocks=blocks, order=torch.cat(ranks).argsort(stable=True))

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
    return Described(
        representation, *(x.unflatten(0, (frames, episodes)) for x in (described, log_prior))
    )
