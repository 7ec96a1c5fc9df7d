"""Other people's simulators, each with a good rule and a mediocre one."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pettingzoo
import torch
from scipy.optimize import linear_sum_assignment

from safari_torch.envs.actors import Noisy
from safari_torch.envs.from_pettingzoo import PettingZoo


class Outside(PettingZoo):
    """`rule(states, good)` gives one population's actions. The good rule is the reference."""

    def __init__(self, env, rule):
        super().__init__(env)
        self.rule = rule

    def follow(self, good):
        return lambda view, _: torch.as_tensor(self.rule(view.observations[0].numpy(), good))[None]

    def reference(self):
        return self.follow(True)

    def logging_policy(self, quality):
        return Noisy(self.follow(quality == "noisy"), 0.5 if quality == "noisy" else 0.3)


class Adapter(pettingzoo.ParallelEnv):
    """For simulators that are not quite a `ParallelEnv` of like agents."""

    def __init__(self, agents, states, actions):
        self.possible_agents, self.spaces = list(agents), (states, actions)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def answer(self, seen, paid, ended, cut):
        """The five results of a step, where `ended` names the agents whose end is true."""
        acting, self.agents = self.agents, [a for a in self.agents if a not in ended and not cut]
        flags = {a: a in ended for a in acting}, dict.fromkeys(acting, cut)
        return seen, paid, *flags, {}


def steer(states, offsets):
    """mpe2's action that brings each velocity nearest to what its offset asks for."""
    pushes = 0.5 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
    after = 0.75 * states[:, None, :2] + pushes
    misses = offsets[:, None] - 0.1 * states[:, None, :2] - 0.3 * after
    return np.square(misses).sum(-1).argmin(-1)


def _matched(offsets):
    """`[agents, targets, 2]` gives each agent's offset to a target of its own."""
    return offsets[linear_sum_assignment(np.square(offsets).sum(-1))]


def spread():
    from mpe2 import simple_spread_v4

    def rule(states, good):
        return steer(states, _matched(states[:, 4:16].reshape(6, 6, 2)))

    return Outside(simple_spread_v4.parallel_env(N=6), rule)


def formation():
    from mpe2 import simple_formation_v2

    def rule(states, good):
        centre = states[:, 4:6]
        if not good:  # Straight to the centre, and not to the ring around it
            return steer(states, centre)
        angles = np.arctan2(-centre[:, 1], -centre[:, 0]) % (2 * np.pi)
        angles = angles.min() + np.arange(4) * np.pi / 2
        ring = 0.5 * np.stack([np.cos(angles), np.sin(angles)], 1)
        return steer(states, _matched(centre[:, None] + ring))

    return Outside(simple_formation_v2.parallel_env(N=4), rule)


def _towards(grids, moves, otherwise):
    """The move `(x, y)` that ends nearest to the nearest mark on each centred grid `[y, x]`."""
    places = np.argwhere(np.ones(grids.shape[1:]))[:, ::-1] - grids.shape[1] // 2
    marked = grids.reshape(len(grids), -1) > 0
    nearest = places[np.where(marked, np.square(places).sum(1), 1e9).argmin(1)]
    best = np.square(nearest[:, None] - moves).sum(-1).argmin(1)
    return np.where(marked.any(1), best, otherwise)


def pursuit():
    moves = np.array([[-1, 0], [1, 0], [0, 1], [0, -1], [0, 0]])

    def rule(states, good):
        evaders = states.reshape(-1, 7, 7, 3)[..., 2]
        return _towards(evaders, moves if good else moves * [1, 9], 4)  # Or only sideways

    options = {"max_cycles": 40, "surround": False, "shared_reward": False}
    return Outside(pettingzoo.make("parallel", "sisl/pursuit-v6", **options), rule)


def _fight(states, good):
    """Hit a neighbour or else close in. The mediocre rule only ever hits straight ahead."""
    enemies = states.reshape(-1, 13, 13, 5)[..., 3]
    moves = np.array([(x, y) for y in range(-2, 3) for x in range(-2, 3) if abs(x) + abs(y) <= 2])
    around = np.delete(enemies[:, 5:8, 5:8].reshape(-1, 9), 4, 1)
    around = around if good else around * np.isin(np.arange(8), (3, 4))
    return np.where(around.any(1), 13 + around.argmax(1), _towards(enemies, moves, 6))


class Battle(Adapter):
    """MAgent2's battle. We play red, and blue follows the good rule half of the time."""

    def __init__(self):
        from magent2.environments import battle_v4

        self.env = env = battle_v4.parallel_env(map_size=20, max_cycles=50)
        red = [agent for agent in env.possible_agents if agent.startswith("red")]
        super().__init__(red, env.observation_space(red[0]), env.action_space(red[0]))

    def reset(self, seed=None, options=None):
        self.random, self.agents = np.random.default_rng(seed), list(self.possible_agents)
        self.seen, _ = self.env.reset(seed=seed)
        return self.seen, {}

    def step(self, actions):
        blue = [agent for agent in self.env.agents if agent not in actions]
        aimed = _fight(np.stack([self.seen[agent] for agent in blue]), True)
        slips = self.random.random(len(blue)) < 0.5
        theirs = np.where(slips, self.random.integers(21, size=len(blue)), aimed)
        orders = actions | dict(zip(blue, theirs.tolist(), strict=True))
        self.seen, paid, ended, cut, _ = self.env.step(orders)
        return self.answer(self.seen, paid, {a for a in ended if ended[a]}, any(cut.values()))


def battle():
    return Outside(Battle(), _fight)


class Foraging(Adapter):
    """Level-based foraging: three players, and three foods that any of them can lift."""

    def __init__(self):
        from lbforaging.foraging import ForagingEnv

        self.env = env = ForagingEnv(3, 1, 1, 1, 1, (12, 12), 3, 12, 15, force_coop=False)
        super().__init__(range(3), env.observation_space[0], env.action_space[0])

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict(enumerate(self.env.reset(seed=seed)[0])), {}

    def step(self, actions):
        seen, paid, over, *_ = self.env.step([actions[agent] for agent in self.agents])
        ended = [] if self.env.field.any() else self.agents
        return self.answer(dict(enumerate(seen)), dict(enumerate(paid)), ended, over)


def foraging():
    def rule(states, good):
        foods = states[:, :9].reshape(-1, 3, 3)
        offsets = foods[..., :2] - states[:, None, 9:11]
        distances = np.where(foods[..., 2] > 0, np.abs(offsets).sum(-1), 99)
        offset = offsets[np.arange(len(states)), distances.argmin(1)]
        moves = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
        walk = 1 + np.square(offset[:, None] - moves).sum(-1).argmin(1)
        return np.where(distances.min(1) == 1, 5, walk)

    return Outside(Foraging(), rule)


def resco(town, routes, start, seconds):
    """One of RESCO's networks in sumo-rl, paid by the length of queues every ten seconds."""
    import sumo

    os.environ.update(SUMO_HOME=sumo.SUMO_HOME, LIBSUMO_AS_TRACI="1")
    import sumo_rl

    nets = Path(sumo_rl.__file__).parent / "nets/RESCO" / town
    return sumo_rl.SumoEnvironment(
        str(nets / f"{town}.net.xml"),
        str(nets / f"{routes}.rou.xml"),
        begin_time=start,
        num_seconds=seconds,
        delta_time=10,
        reward_fn="queue",
        add_system_info=False,
        add_per_agent_info=False,
        sumo_warnings=False,
        additional_sumo_cmd="--no-step-log",
    )


class Signals(Adapter):
    """SUMO's 16 junctions of RESCO's grid4x4, for ten minutes."""

    def __init__(self):
        self.env = env = resco("grid4x4", "grid4x4_1", 1200, 600)
        super().__init__(env.ts_ids, env.observation_space, env.action_space)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.env.reset(seed=seed), {}

    def step(self, actions):
        seen, paid, over, _ = self.env.step(actions)
        return self.answer(seen, paid, [], over["__all__"])

    def rule(self, states, good):
        """The phase with most vehicles on its lanes, or simply the next one."""
        if not good:
            return (states[:, :8].argmax(1) + 1) % 8
        actions = []
        for name, state in zip(self.possible_agents, states, strict=True):
            signal = self.env.traffic_signals[name]
            lanes = signal.sumo.trafficlight.getControlledLanes(name)
            loads = dict(zip(signal.lanes, state[9:21] + state[21:], strict=True))
            served = (
                {lane for lane, light in zip(lanes, phase.state, strict=True) if light == "G"}
                for phase in signal.green_phases
            )
            actions.append(np.argmax([sum(loads[lane] for lane in some) for some in served]))
        return np.array(actions)


@cache  # libsumo runs one simulation in a process, and an old one that is freed closes the new.
def signals():
    env = Signals()
    return Outside(env, env.rule)
