"""Tasks in which each agent looks after itself, over a fixed number of steps."""

import math

import torch

from safari_torch.envs import Task


class Orchard(Task):
    """A slow pay-off. Each grower harvests (0), tends (1) or replants (2) one plot for 80 steps.

    Tending costs now and raises the yield for good. Replanting costs more, and loses the harvest
    while the tree is young, but old trees stop bearing. Each grower's own profit is logged.
    """

    n_actions, n_features = 3, 3

    def __init__(self, n_agents=20, horizon=80, device="cpu"):
        super().__init__(n_agents, horizon, device)

    def reset(self, episodes, generator):
        age = (60 * self.uniform(generator, episodes, self.n_agents)).floor()
        soil, noise = self.uniform(generator, 2, episodes, self.n_agents)
        return torch.stack([age, 0.3 * soil, noise], -1)

    def observe(self, state):
        return state

    def step(self, state, actions, step, generator):
        age, soil, _ = state.unbind(-1)
        luck, noise = self.uniform(generator, 2, *actions.shape)
        bearing = torch.sigmoid((age - 10) / 2) * torch.sigmoid((50 - age) / 4)
        profit = (actions == 0) * bearing * (0.3 + soil) * (0.5 + luck)
        profit = profit - 0.3 * (actions == 1) - 2.0 * (actions == 2)
        soil = torch.where(actions == 1, soil + 0.1 * (1 - soil), 0.997 * soil)
        return torch.stack([(age + 1) * (actions != 2), soil, noise], -1), profit

    def reference(self):
        """A rule with four thresholds, set by reasoning; not the optimum."""

        def act(view, generator):
            age, soil, _ = view.state.unbind(-1)
            left = self.horizon - view.step
            tend = (soil < torch.where(age < 9, 0.85, 0.55)) & (left > 22)
            return torch.where((age > 44) & (left > 22), 2, tend.long())

        return act

    def logging_policy(self, quality):
        if quality != "medium":
            return super().logging_policy(quality)

        def act(view, generator):
            """Growers rarely tend, and replant late."""
            draw, age = self.uniform(generator, *view.present.shape), view.state[..., 0]
            return torch.where(draw < 0.005 + 0.1 * (age > 60), 2, (draw > 0.88).long())

        return act


class Charging(Task):
    """A task that changes with the step. Each vehicle waits (0), charges (1) or sells power (2).

    The tariff follows the hour, which no state shows. The grid charges for the squared net load,
    and the depot pays for each battery's level at the end. Only the team's bill is logged.
    """

    n_actions, n_features = 3, 2

    def __init__(self, n_agents=40, horizon=24, device="cpu"):
        super().__init__(n_agents, horizon, device)

    def tariff(self, step):
        return 0.11 + 0.07 * math.sin(step * math.pi / 4 + 1) + 0.02 * (-1) ** step

    def reset(self, episodes, generator):
        level, efficiency = self.uniform(generator, 2, episodes, self.n_agents)
        return torch.stack([level, 0.6 + 0.4 * efficiency], -1)

    def observe(self, state):
        return state

    def step(self, state, actions, step, generator):
        level, efficiency = state.unbind(-1)
        moved = (level + 0.2 * (actions == 1) - 0.2 * (actions == 2)).clamp(0, 1) - level
        load = (5 * torch.where(moved > 0, moved / efficiency, moved)).mean(-1)
        reward = -self.tariff(step) * load - 0.01 * load.square()
        if step == self.horizon - 1:
            reward = reward + 0.7 * (level + moved).mean(-1)
        return torch.stack([level + moved, efficiency], -1), reward

    def reference(self):
        """Each vehicle's own dynamic programme, which ignores the squared load."""
        levels = torch.linspace(0, 1, 101, device=self.device)[:, None, None]
        efficiencies = torch.linspace(0.6, 1, 21, device=self.device)[None, :, None]
        after = (levels + levels.new_tensor([0, 0.2, -0.2])).clamp(0, 1)
        loads = 5 * torch.where(after > levels, (after - levels) / efficiencies, after - levels)
        values, plan = 0.7 * levels[..., 0].expand(-1, 21), []
        for step in reversed(range(self.horizon)):
            later = values[(100 * after[:, 0]).round().long()].transpose(1, 2)
            values, best = (later - self.tariff(step) * loads).max(-1)
            plan.insert(0, best)

        def act(view, generator):
            level, efficiency = view.state.unbind(-1)
            places = (100 * level).round().long(), (50 * (efficiency - 0.6)).round().long()
            return plan[view.step][places]

        return act


class Orders(Task):
    """Each shop orders 0 to 5 cases, which arrive two steps later. Unsold stock costs to hold."""

    n_actions, n_features = 6, 4

    def __init__(self, n_agents=20, horizon=30, device="cpu"):
        super().__init__(n_agents, horizon, device)

    def reset(self, episodes, generator):
        stock, rate = self.uniform(generator, 2, episodes, self.n_agents)
        return torch.stack([(6 * stock).floor(), 0 * rate, 0 * rate, 1 + 2.5 * rate], -1)

    def observe(self, state):
        return state

    def step(self, state, actions, step, generator):
        stock, soon, later, rate = state.unbind(-1)
        sold = torch.poisson(rate, generator).minimum(stock)
        after = torch.stack([stock - sold + soon, later, actions.float(), rate], -1)
        return after, 3 * sold - 1.5 * actions - 0.15 * (stock - sold)

    def reference(self):
        """Orders up to four steps' demand, and stops near the end."""

        def act(view, generator):
            left, rate = self.horizon - view.step, view.state[..., 3]
            wanted = rate * min(4, 0.85 * left) + 0.5 - view.state[..., :3].sum(-1)
            return wanted.round().clamp(0, 5).long() * (left > 3)

        return act


class Doses(Task):
    """Each patient gets one of 7 ordered doses. It wears off, and the heavy need more of it."""

    n_actions, n_features = 7, 2

    def __init__(self, n_agents=25, horizon=12, device="cpu"):
        super().__init__(n_agents, horizon, device)

    def reset(self, episodes, generator):
        level, weight = self.uniform(generator, 2, episodes, self.n_agents)
        return torch.stack([level, 50 + 50 * weight], -1)

    def observe(self, state):
        return state

    def step(self, state, actions, step, generator):
        level, weight = state.unbind(-1)
        luck, noise = self.uniform(generator, 2, *actions.shape)
        after = (0.3 + 0.6 * luck) * level + 20 * actions / weight
        return torch.stack([after, weight], -1), 2 * noise - (level - 2).square()

    def reference(self):
        def act(view, generator):
            level, weight = view.state.unbind(-1)
            return ((1.97 - 0.6 * level) * weight / 20).round().clamp(0, 6).long()

        return act


class Gauge(Task):
    """Wear is seen only through a noisy gauge and the time since service, which costs 6."""

    n_actions, n_features = 2, 2

    def __init__(self, n_agents=20, horizon=40, device="cpu"):
        super().__init__(n_agents, horizon, device)

    def reset(self, episodes, generator):
        age = (8 * self.uniform(generator, episodes, self.n_agents)).floor()
        return self._gauged(0.1 * age, age, generator)

    def _gauged(self, wear, age, generator):
        return torch.stack(
            [wear + 0.6 * torch.randn(age.shape, generator=generator), age, wear], -1
        )

    def observe(self, state):
        return state[..., :2]

    def step(self, state, actions, step, generator):
        _, age, wear = state.unbind(-1)
        growth, kept = 0.3 * self.uniform(generator, *age.shape).square(), actions == 0
        after = self._gauged((wear + growth) * kept, (age + 1) * kept, generator)
        return after, -wear.square() - 6.0 * actions

    def reference(self):
        """It sees the wear itself."""
        return lambda view, _: ((view.state[..., 2] > 0.95) & (view.step < self.horizon - 5)).long()

    def logging_policy(self, quality):
        def act(view, generator):
            chance = 0.03 + 0.25 * (view.observations[..., 0] > 2)
            return (self.uniform(generator, *chance.shape) < chance).long()

        return act
