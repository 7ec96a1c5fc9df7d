"""Other people's simulators whose agents have different spaces."""

from collections import deque

import numpy as np
import torch

from safari_torch.envs.actors import Noisy
from safari_torch.envs.from_pettingzoo import PettingZoo

from exam.outside import Adapter, Outside, resco, steer

STARTS = {"cologne8": 25200, "ingolstadt21": 57600}


class Junctions(Adapter):
    """The signals of one of RESCO's towns, for 15 minutes."""

    def __init__(self, town):
        self.env = env = resco(town, town, STARTS[town], 900)
        import sumolib

        self.possible_agents = list(env.ts_ids)
        self.observation_space, self.action_space = env.observation_spaces, env.action_spaces
        self.infos = _roads(sumolib.net.readNet(env._net), self.possible_agents)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.env.reset(seed=seed), self.infos

    def step(self, actions):
        seen, paid, over, _ = self.env.step(actions)
        if over["__all__"]:  # libsumo runs one simulation in a process.
            self.env.close()
        return self.answer(seen, paid, [], over["__all__"])

    def pressures(self, name):
        """Of each phase: the queues on its green lanes, less those on the lanes after them."""
        signal = self.env.traffic_signals[name]
        ways = signal.sumo.trafficlight.getControlledLinks(name)
        count = signal.sumo.lane.getLastStepHaltingNumber
        found = []
        for phase in signal.green_phases:
            green = [way[0] for way, x in zip(ways, phase.state, strict=False) if way and x in "Gg"]
            before, after = (sum(map(count, {way[end] for way in green})) for end in (0, 1))
            found.append(before - after)
        return found


def _roads(net, names):
    """Two signals are linked if a road joins them without passing a third."""
    owners = {
        lane.getEdge().getToNode(): name
        for name in names
        for lane, *_ in net.getTLS(name).getConnections()
    }
    infos = {}
    for name in names:
        ahead = deque((node, 0.0) for node, owner in owners.items() if owner == name)
        reached, found = set(), set()
        while ahead:
            node, way = ahead.popleft()
            if node in reached or way > 1000:
                continue
            reached.add(node)
            if owners.get(node, name) != name:
                found.add(owners[node])
                continue
            ahead += [(x.getToNode(), way + x.getLength()) for x in node.getOutgoing()]
            ahead += [(x.getFromNode(), way + x.getLength()) for x in node.getIncoming()]
        infos[name] = {"links": sorted(found)}
    return infos


class Town(PettingZoo):
    """Each junction is a type, with its own lanes and phases. The reference is max-pressure."""

    def __init__(self, town):
        env = Junctions(town)
        super().__init__(env, types={name: name for name in env.possible_agents})

    def reference(self):
        names = self.env.possible_agents
        return lambda view, _: torch.tensor([[np.argmax(self.env.pressures(x)) for x in names]])

    def logging_policy(self, quality):
        """A cycle of 20 seconds a phase, with 30% of the actions random."""
        return Noisy(lambda view, _: view.step // 2 % view.legal.sum(-1), 0.3)


def treasure():
    """Four collectors fetch treasure for two banks, whose states have two columns fewer."""
    from mpe2 import collect_treasure_v1

    env = collect_treasure_v1.parallel_env(num_collectors=4, num_treasures=4, max_cycles=40)

    def rule(states, good):
        world, offsets = env.unwrapped.world, []
        collectors, banks = world.agents[:4], world.agents[4:]
        for at, agent in enumerate(world.agents):
            if at >= 4:
                goals = [x for x in collectors if x.holding == at - 4] or collectors
            elif agent.holding is None:
                goals = [x for x in world.landmarks if x.alive] or [agent]
            else:
                goals = [banks[agent.holding]]
            ways = [goal.state.p_pos - agent.state.p_pos for goal in goals]
            offsets.append(min(ways, key=np.linalg.norm))
        return steer(states[:, 2:], np.array(offsets))

    return Outside(env, rule)


def tag():
    """Three hunters and two runners, who see fewer columns and are faster. Both are ours."""
    from mpe2 import simple_tag_v4

    env = simple_tag_v4.parallel_env(num_good=2, num_obstacles=1)

    def rule(states, good):
        places = states[:, 2:4]
        apart = places[None, 3:] - places[:3, None]
        nearest = np.square(apart).sum(-1).argmin(1)
        return steer(states, np.concatenate([apart[range(3), nearest], -places[3:]]))

    return Outside(env, rule)
