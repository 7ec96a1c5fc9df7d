"""Tasks in which agents get in each other's way."""

import torch

from safari_torch.envs import Task
from safari_torch.runtime.seeding import draw


class Crowded(Task):
    """Logged from habits: the chance of each action is drawn afresh for each episode."""

    def observe(self, state):
        return state

    def logging_policy(self, quality):
        if quality != "habits":
            return super().logging_policy(quality)
        habits = []

        def act(view, generator):
            if view.step == 0:
                habits[:] = [0.1 - self.uniform(generator, len(view.present), self.n_actions).log()]
            return draw(habits[0][:, None].expand(view.legal.shape), generator)

        return act


class Coins(Crowded):
    """Going left costs the share that does, and going right twice the share that does."""

    n_actions, n_features = 2, 1

    def __init__(self, n_agents=1000, horizon=4, device="cpu"):
        super().__init__(n_agents, horizon, device)

    def reset(self, episodes, generator):
        return torch.zeros(episodes, self.n_agents, 1)

    def step(self, state, actions, step, generator):
        right = actions.float().mean(-1)
        noise = 0.02 * torch.randn(right.shape, generator=generator)
        return state, noise - (1 - right) ** 2 - 2 * right**2

    def reference(self):
        return lambda view, generator: (self.uniform(generator, *view.present.shape) < 1 / 3).long()


class Deadlines(Crowded):
    """Each job may ask for a machine, at a small fee. A third can be served, picked at random."""

    n_actions, n_features = 2, 2

    def __init__(self, n_agents=30, horizon=30, device="cpu"):
        super().__init__(n_agents, horizon, device)

    def reset(self, episodes, generator):
        work, slack = self.uniform(generator, 2, episodes, self.n_agents)
        work = (1 + 4 * work).floor()
        return torch.stack([work, work + (7 * slack).floor()], -1)

    def step(self, state, actions, step, generator):
        work, time = state.unbind(-1)
        chance = self.n_agents / 3 / actions.sum(-1, keepdim=True).clamp_min(1)
        served = (self.uniform(generator, *work.shape) < chance) & (actions == 1) & (work > 0)
        work, time = work - served.float(), time - 1
        after = torch.stack([work, time], -1)
        after = after.where(time[..., None] > 0, self.reset(len(state), generator))
        return after, -0.1 * actions - 3.0 * ((time == 0) & (work > 0))

    def reference(self):
        """As many ask as can be served: those who can still finish, with the least work first."""

        def act(view, generator):
            work, time = view.state.unbind(-1)
            open_ = (work > 0) & (work <= time)
            ranks = (work + 0.3 * time).where(open_, 99).argsort(-1).argsort(-1)
            return (open_ & (ranks < self.n_agents / 3)).long()

        return act


class Stalls(Crowded):
    """Each seller stands on a line, and picks one of three markets on it, or stays at home.

    A market's takings level off with the share that comes, and the walk costs. Sellers drift.
    """

    n_actions, n_features = 4, 2
    places, sizes = torch.tensor([0.2, 0.5, 0.8]), torch.tensor([0.1, 0.4, 0.15])

    def __init__(self, n_agents=50, horizon=8, device="cpu"):
        super().__init__(n_agents, horizon, device)

    def reset(self, episodes, generator):
        return self.uniform(generator, episodes, self.n_agents, 2)

    def costs(self, state):
        walks = 0.2 + 0.5 * (state[..., :1] - self.places).abs()
        return torch.nn.functional.pad(walks, (1, 0))

    def step(self, state, actions, step, generator):
        chosen = torch.nn.functional.one_hot(actions, 4).float()
        takings = (self.sizes * (chosen.mean(1)[:, 1:] / self.sizes).tanh()).sum(-1)
        after = 0.7 * state + 0.3 * self.reset(len(state), generator)
        return after, takings - (chosen * self.costs(state)).sum(-1).mean(-1)

    def reference(self):
        """The best split for the sellers as they stand, by Frank-Wolfe."""

        def act(view, generator):
            costs = self.costs(view.state)
            chances = torch.zeros_like(costs)
            for turn in range(200):
                slopes = 1 - (chances.mean(1, True)[..., 1:] / self.sizes).tanh().square()
                best = (torch.nn.functional.pad(slopes, (1, 0)) - costs).argmax(-1)
                chances.lerp_(torch.nn.functional.one_hot(best, 4).float(), 2 / (turn + 2))
            return draw(chances, generator)

        return act


class Heaters(Crowded):
    """Each room cools unless its heater is on. The feeder charges for a load above 40%."""

    n_actions, n_features = 2, 2

    def __init__(self, n_agents=40, horizon=24, device="cpu"):
        super().__init__(n_agents, horizon, device)

    def reset(self, episodes, generator):
        warmth, leak = self.uniform(generator, 2, episodes, self.n_agents)
        return torch.stack([17 + 4 * warmth, 0.03 + 0.04 * leak], -1)

    def step(self, state, actions, step, generator):
        warmth, leak = state.unbind(-1)
        luck = self.uniform(generator, *warmth.shape) - 0.5
        after = warmth - leak * (warmth - 8) + 1.5 * actions + 0.3 * luck
        overload = (actions.float().mean(-1) - 0.4).relu()
        reward = -0.1 * (after - 21).square().mean(-1) - 3 * overload
        return torch.stack([after, leak], -1), reward

    def reference(self):
        """The coldest 40% heat, if they are cold."""

        def act(view, generator):
            warmth = view.state[..., 0]
            ranks = warmth.argsort(-1).argsort(-1)
            return ((warmth < 21) & (ranks < 0.4 * self.n_agents)).long()

        return act
