"""Navigation beside mpe2's and VMAS's simple_spread. A step includes observations and rewards."""

import torch

from exam import peer
from meter import call, seconds

# VMAS gains from larger batches, so it gets them until a step takes minutes or many GB.
BATCHES = {15: (1024, 4096, 16384, 65536, 262144), 100: (512, 2048, 8192)}
OUR_BATCHES = {15: (256, 2048), 100: (64, 512), 1000: (1, 16), 10_000: (1, 4)}


def ours(agents, batch, device):
    """Seconds for each step of each episode, with the reset shared among an episode's steps."""
    from safari_torch.envs import Navigation

    task = Navigation(agents, device=device)
    return seconds(lambda: task.collect("random", batch)) / batch / task.horizon


def mpe2(agents):
    from mpe2 import simple_spread_v4

    env = simple_spread_v4.parallel_env(N=agents, max_cycles=10**6)
    env.reset(seed=0)
    actions = {name: env.action_space(name).sample() for name in env.agents}
    return seconds(lambda: env.step(actions), budget=3)


def vmas(agents, batch):
    from vmas import make_env

    env = make_env("simple_spread", batch, continuous_actions=False, n_agents=agents, seed=0)
    actions = list(torch.randint(5, (agents, batch, 1)))
    return seconds(lambda: env.step(actions)) / batch


def simulators(scratch):
    peer.install()
    gpus = ["cuda"] * torch.cuda.is_available()
    yield "Agents", "Steps a second", "µs an agent", "× mpe2", "× VMAS", "VMAS by batch", *gpus
    for agents, batches in OUR_BATCHES.items():
        step, *on_gpu = (min(ours(agents, batch, d) for batch in batches) for d in ("cpu", *gpus))
        peers = "", "", ""
        if agents in BATCHES:
            found = {n: call(vmas, agents, n, python=peer.PYTHON).result for n in BATCHES[agents]}
            rates = ", ".join(f"{batch}: {1 / each:.0f}" for batch, each in found.items())
            peers = round(mpe2(agents) / step), min(found.values()) / step, rates
        yield (
            f"{agents:,}",
            round(1 / step),
            1e6 * step / agents,
            *peers,
            *(round(1 / x) for x in on_gpu),
        )
