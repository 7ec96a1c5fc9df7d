"""Tasks whose agents leave one by one, so that episodes end by themselves."""

from dataclasses import dataclass

import torch

from exam.tables import Table


@dataclass
class Ending(Table):
    """The log follows the reference, with a share `slips` of random actions."""

    n_agents: int = 4

    def rollout(self, actor, episodes, seed):
        log = super().rollout(actor, episodes, seed)
        return log.but(terminated=log.active & ~log.present[:, 1:].any(-1))

    def sampled_returns(self, played, occupancy=1.0):
        return played.returns() * played.head_count / self.n_agents

    def habit(self, states, step):
        best = torch.nn.functional.one_hot(self.best(states), self.n_actions)
        return (1 - self.slips) * best + self.slips / self.n_actions


class Couriers(Ending):
    """Each rides in one of four directions, and is paid 1 on reaching its address."""

    n_actions, n_features, horizon, slips = 4, 4, 30, 0.75
    moves = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])

    def start(self, shape):
        return 8 * self.uniform(*shape, 4)

    def move(self, states, actions, step):
        place, address = states.split(2, -1)
        place = (place + self.moves[actions] + 0.2 * self.normal(*place.shape)).clamp(0, 8)
        arrives = (place - address).norm(dim=-1) < 1
        return torch.cat([place, address], -1), arrives.float(), ~arrives

    def best(self, states):
        return ((states[..., 2:] - states[..., :2]) @ self.moves.T).argmax(-1)


class Balancers(Ending):
    """Each is paid 1 a step until it tips over, and leans left, right or not at all."""

    n_actions, n_features, horizon, slips = 3, 2, 50, 0.8

    def start(self, shape):
        return 0.1 * self.normal(*shape, 2)

    def move(self, states, actions, step):
        tilt, speed = states.unbind(-1)
        speed = 0.8 * speed + 0.06 * tilt + 0.06 * (actions - 1) + 0.02 * self.normal(*tilt.shape)
        return torch.stack([tilt + speed, speed], -1), 1 + 0 * tilt, (tilt + speed).abs() < 1

    def best(self, states):
        return 2 * (states[..., 0] + 2 * states[..., 1] < 0).long()
