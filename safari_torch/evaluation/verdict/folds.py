"""Splitting a log in two, so that each half can judge what the other taught."""

import torch
from torch import Tensor

from safari_torch.data.trajectories import Trajectories
from safari_torch.evaluation.verdict.panel import FEWEST_UNITS
from safari_torch.runtime.seeding import stream

STRETCHES = 10


def first_half(log: Trajectories, seed: int) -> Tensor:
    """A mask that broadcasts to `[E, T, n]`: of episodes, else of agents, else of stretches."""
    generator, lengths = stream(seed, "halves"), log.active.sum(1)

    def alternate(sizes: Tensor) -> Tensor:
        """In order of size, so that both halves reach the last steps."""
        luck = torch.rand(len(sizes), generator=generator, device="cpu").to(log.device)
        return (sizes + luck.double()).argsort().argsort() % 2 == 0

    if int((lengths > 0).sum()) >= FEWEST_UNITS:
        return alternate(lengths)[:, None, None]
    if log.rewards.ndim == 3 and log.head_count >= FEWEST_UNITS:
        return alternate(log.acted.sum((0, 1)))[None, None]
    # An episodic log needs every step in each half, so its episodes take the stretches in turn.
    steps = torch.arange(log.n_steps, device=log.device) * STRETCHES // log.longest_episode
    return (((lengths > 0).cumsum(0)[:, None] + steps) % 2 == 0)[..., None]
