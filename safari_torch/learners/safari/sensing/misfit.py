"""What a small network sees in the states, and fixed features miss."""

import torch
from torch import Tensor, nn

from safari_torch.embeddings.layers import Dense
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.training.descent import Schedule, train
from safari_torch.runtime.monitor import Monitor

BATCH, UPDATES, PASSES = 256, 600, 4


def guesses(inputs: Tensor, targets: Tensor, generator: torch.Generator) -> Tensor:
    """`[N, T]`: a network's fit of `targets` to `inputs` `[N, K]`, too brief to memorise them."""
    sizes, width = (inputs.shape[1], targets.shape[1]), CONSTANTS.width
    first, second, last = (
        Dense.new(*shape, generator)
        for shape in ((sizes[0], width), (width, width), (width, sizes[1]))
    )

    def loss(network: nn.Module, _: nn.Module) -> Tensor:
        rows = torch.randint(len(inputs), (BATCH,), generator=generator, device=inputs.device)
        return (network(inputs[rows]) - targets[rows]).square().sum(1).mean()

    updates = min(UPDATES, 1 + PASSES * len(inputs) // BATCH)
    schedule = Schedule("states", updates, CONSTANTS.rate, 0.0, updates)
    network = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)
    return train(network, loss, lambda _: 0.0, schedule, Monitor(), generator)(inputs)
