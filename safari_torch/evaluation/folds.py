"""Splitting a log in two, so that each half can judge what the other taught."""

import torch

from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.seeding import stream

FEWEST_EPISODES, FEWEST_AGENTS = 8, 16
TIME_BLOCKS, SHORTEST_BLOCK = 10, 4


def halves(log: Trajectories, seed: int) -> tuple[Trajectories, Trajectories] | None:
    """By episode; with few episodes by blocks of time or by agent; `None` if it is too small."""
    generator, episodes = stream(seed, "halves"), log.active.any(1).nonzero()[:, 0]
    if len(episodes) >= FEWEST_EPISODES:
        # In order of length, so that both halves reach the last steps.
        episodes = episodes[torch.randperm(len(episodes), generator=generator, device="cpu")]
        episodes = episodes[log.active[episodes].sum(1).argsort(stable=True)]
        return log[episodes[0::2].sort().values], log[episodes[1::2].sort().values]
    by_agent = log.rewards.ndim == 3 and log.head_count >= FEWEST_AGENTS
    blocks = min(TIME_BLOCKS, log.longest_episode // SHORTEST_BLOCK)
    # An episodic log needs every step in each half, so its episodes take the blocks in turn.
    if blocks >= 4 and (log.ongoing or (len(episodes) > 1 and not by_agent)):
        steps = torch.arange(log.n_steps, device=log.device) * blocks // log.longest_episode
        first = ((log.active.any(1).cumsum(0)[:, None] + steps) % 2 == 0)[..., None]
    elif by_agent:
        first = (torch.randperm(log.n_agents, generator=generator, device="cpu") % 2 == 0).to(
            log.device
        )
    else:
        return None
    if not (log.acted & first).any() or not (log.acted & ~first).any():
        return None
    return log.only(first), log.only(~first)
