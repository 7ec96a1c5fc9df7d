"""Small ongoing tables whose best rule is known. Each is logged once, and played for longer."""

import math
import random
from abc import abstractmethod

import torch

from safari_torch import Trajectories
from safari_torch.envs import Simulator
from safari_torch.envs.actors import View
from safari_torch.runtime.seeding import draw, stream


class Table(Simulator):
    """Each agent has a hidden, lasting `level`. The seed draws the task's own numbers."""

    def __init__(self, seed, n_agents, horizon):
        self.n_agents, self.horizon = n_agents, horizon
        self.dials = torch.rand(8, generator=stream(seed, "dials")).tolist()

    @abstractmethod
    def start(self, shape):
        """The first states `[episodes, agents, features]`."""

    @abstractmethod
    def move(self, states, actions, step):
        """The next states, the rewards, and who stays."""

    @abstractmethod
    def best(self, states):
        """The best actions."""

    @abstractmethod
    def habit(self, states, step):
        """The logging policy's chances `[episodes, agents, actions]`, or of action 1."""

    def joins(self, shape):
        return torch.zeros(shape, dtype=torch.long)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.world)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.world)

    def reference(self):
        return lambda view, generator: self.best(view.observations)

    def logging_policy(self, quality):
        def act(view, generator):
            chances = self.habit(view.observations, view.step)
            if chances.ndim == 2:
                chances = torch.stack([1 - chances, chances], -1)
            return draw(chances, generator)

        return act

    def sampled_returns(self, played, occupancy=1.0):
        return played.returns() * played.head_count / self.n_agents / self.horizon

    def rollout(self, actor, episodes, seed):
        self.world, choices = stream(seed, "world"), stream(seed, "actor")
        shape = episodes, self.n_agents
        self.level, joins = self.normal(*shape), self.joins(shape)
        first = self.start(shape)
        states, present, actions, rewards = [first], [joins == 0], [], []
        legal = torch.ones(*shape, self.n_actions, dtype=torch.bool)
        for step in range(self.horizon):
            last = None, None, *actions[-1:], *rewards[-1:]
            view = View(states[-1], step, present[-1], legal, None, self.space, *last)
            chosen = actor(view, choices)
            after, paid, stays = self.move(states[-1], chosen.clamp_min(0), step)
            actions.append(chosen if self.space else chosen.where(present[-1], -1))
            rewards.append(paid)
            states.append(after.where(present[-1][..., None], first))
            present.append((present[-1] & stays) | (joins == step + 1))
        arrays = (torch.stack(array, 1) for array in (states, actions, rewards, present))
        return Trajectories(*arrays, n_actions=self.n_actions)


class Shops(Table):
    """A promotion pays in proportion to demand, less a cost, and changes nothing later.

    `given` says how the log gave it out. Shops differ by three times the daily noise, and the
    calendar moves all of them by up to four times.
    """

    n_actions, n_features = 2, 3

    def __init__(self, seed, given, tails=False, n_agents=60, horizon=70):
        super().__init__(seed, n_agents, horizon)
        self.given, self.tails, self.logged = given, tails, horizon

    def effect(self, states):
        slope = (0.5 + self.dials[0]) * (1 if self.dials[1] < 0.5 else -1)
        return slope * states[..., 0] - 0.8 * self.dials[2] + 0.2

    def busy(self, step):
        """From 0 to 1. It lifts the reward and, in the log, the chance of a promotion."""
        return {
            "rollout": min(1.0, step / self.logged),
            "weekends": float(step % 7 >= 5),
            "season": (1 + math.sin(2 * math.pi * step / 26)) / 2,
            "holidays": float(random.Random(f"{self.dials[3]} {step}").random() < 0.25),
        }.get(self.given, 0.0)

    def start(self, shape):
        # Demand, a size that hints at the hidden level, and a column that means nothing.
        size = self.level + self.normal(*shape)
        return torch.stack([self.normal(*shape), 200 + 40 * size, self.uniform(*shape)], -1)

    def move(self, states, actions, step):
        shape, (demand, size, _) = actions.shape, states.unbind(-1)
        noise = self.normal(*shape)
        if self.tails:  # Student's t, with 3 degrees of freedom
            noise = noise / self.normal(3, *shape).square().mean(0).sqrt()
        paid = 10 + 3 * self.level + 4 * self.busy(step) + demand + noise
        after = [0.8 * demand + 0.6 * self.normal(*shape), size, self.uniform(*shape)]
        return torch.stack(after, -1), paid + actions * self.effect(states), True

    def best(self, states):
        return (self.effect(states) > 0).long()

    def habit(self, states, step):
        if self.given == "arms":
            return (torch.arange(self.n_agents) % 2).float().expand_as(self.level)
        if self.given == "habit":
            return torch.sigmoid(1.5 * self.level)
        if self.given == "days":  # One coin a day for all shops
            return (self.uniform(len(states), 1) < 0.5).float().expand_as(self.level)
        chance = 0.5 if self.given == "coins" else 0.12 + 0.76 * self.busy(step)
        return torch.full_like(self.level, chance)


def spoil(log, seed):
    """The log with one mistyped state and one mistyped reward."""
    states, rewards = log.observations.clone(), log.rewards.clone()
    first, second = torch.randint(log.n_agents, (2,), generator=stream(seed, "spoil")).tolist()
    states[0, 17, first, 0], rewards[0, 31, second] = 999_999, 10_000
    return log.but(observations=states, rewards=rewards)


class Offers(Table):
    """Twenty offers, most of them rare. Four pay more than the usual one, and the rest less."""

    n_actions, n_features = 20, 2

    def __init__(self, seed, n_agents=200, horizon=100):
        super().__init__(seed, n_agents, horizon)
        ranks = torch.randperm(19, generator=stream(seed, "offers"))
        self.worth = torch.cat([torch.zeros(1), torch.linspace(-3, 0.9, 19)[ranks]])
        self.chances = torch.cat([torch.ones(1), torch.logspace(-1.3, -3.7, 19)])

    def start(self, shape):
        return self.normal(*shape, 2)

    def move(self, states, actions, step):
        paid = self.worth[actions] + states[..., 0] + self.level + 2 * self.normal(*actions.shape)
        return 0.6 * states + 0.8 * self.normal(*states.shape), paid, True

    def best(self, states):
        """The best of the offers that the log shows 100 times or more."""
        shown = self.chances / self.chances.sum() * 20_000 >= 100
        return self.worth.where(shown, -9).argmax().expand(states.shape[:-1])

    def habit(self, states, step):
        return self.chances.expand(*states.shape[:-1], -1)


class Machines(Table):
    """A fix costs 20 and resets the age. A failure, likelier with age, costs 500 and does too."""

    n_actions, n_features = 2, 4

    def __init__(self, seed, n_agents=80, horizon=150):
        super().__init__(seed, n_agents, horizon)
        self.life = 32 + 12 * self.dials[0]
        ages = torch.arange(200.0)
        alive = torch.cat([torch.ones(1), (1 - self.risk(ages)).cumprod(0)[:-1]])
        before = torch.cat([torch.zeros(1), alive.cumsum(0)[:-1]])
        self.limit = int(((20 * alive + 500 * (1 - alive)) / (before + alive)).argmin())

    def risk(self, age):
        return (0.02 * (age / self.life) ** 4).clamp_max(0.5)

    def sensed(self, age):
        sensors = self.normal(*age.shape, 3) + age[..., None] * torch.tensor([0.05, 0.0, 0.0])
        return torch.cat([age[..., None], sensors], -1)

    def start(self, shape):
        return self.sensed((30 * self.uniform(*shape)).floor())

    def move(self, states, actions, step):
        age = states[..., 0]
        fails = (self.uniform(*age.shape) < self.risk(age)) & (actions == 0)
        after = (age + 1) * ~(fails | (actions == 1))
        return self.sensed(after), -20.0 * actions - 500.0 * fails, True

    def best(self, states):
        return (states[..., 0] >= self.limit).long()

    def habit(self, states, step):
        return torch.full_like(self.level, 0.025)


class Filters(Table):
    """Clogging raises the bill. A rinse removes half of it, and a new filter all."""

    n_actions, n_features = 3, 2

    def __init__(self, seed, n_agents=50, horizon=100):
        super().__init__(seed, n_agents, horizon)
        self.prices = torch.tensor([0, 2 + 2 * self.dials[0], 8 + 4 * self.dials[1]])
        clogs, values = torch.linspace(0, 8, 321), torch.zeros(321)
        for _ in range(600):
            after = (40 * (clogs[:, None] * torch.tensor([1, 0.5, 0]) + 0.1)).round()
            best = values[after.long().clamp_max(320)] - self.prices - self.bill(clogs)[:, None]
            values, self.rule = (values + best.amax(1) - best.max()) / 2, best.argmax(1)

    def bill(self, clog):
        return 0.5 * clog**2

    def start(self, shape):
        return torch.stack([2 * self.uniform(*shape), self.normal(*shape)], -1)

    def move(self, states, actions, step):
        clog, shape = states[..., 0], actions.shape
        after = clog * torch.tensor([1, 0.5, 0])[actions] + 0.05 + 0.1 * self.uniform(*shape)
        paid = self.level - self.bill(clog) - self.prices[actions] + 0.5 * self.normal(*shape)
        return torch.stack([after.clamp_max(8), self.normal(*shape)], -1), paid, True

    def best(self, states):
        return self.rule[(40 * states[..., 0]).round().long()]

    def habit(self, states, step):
        late = torch.sigmoid(2 * (states[..., 0] - 3))
        return torch.stack([1 - late / 2, 0.04 + 0 * late, 0.02 + late / 4], -1)


class Subscribers(Table):
    """Customers join and leave. Action 1 brings `lift` in, and multiplies the chance of leaving.

    The factor is `harm[0]` for a customer on a contract, and `harm[1]` for the others.
    """

    n_actions, n_features = 2, 3

    def __init__(self, seed, lift, harm, n_agents=500, horizon=48):
        super().__init__(seed, n_agents, horizon)
        self.lift, self.harm = lift, torch.tensor(harm)

    def joins(self, shape):
        return ((1.5 * self.uniform(*shape) - 0.5) * self.horizon).clamp_min(0).long()

    def start(self, shape):
        free = (self.uniform(*shape) < 0.6).float()
        return torch.stack([free, 0 * free, self.normal(*shape)], -1)

    def move(self, states, actions, step):
        (free, months, usage), shape = states.unbind(-1), actions.shape
        leaves = 0.04 * self.harm[free.long()].where(actions == 1, 1)
        paid = 10 + usage + self.lift * actions + self.normal(*shape)
        after = torch.stack([free, months + 1, 0.8 * usage + 0.6 * self.normal(*shape)], -1)
        return after, paid, self.uniform(*shape) > leaves

    def best(self, states):
        return ((10 + self.lift) / self.harm > 10).long()[states[..., 0].long()]

    def habit(self, states, step):
        return torch.full_like(self.level, 0.3)


class Reminders(Table):
    """A reminder costs a little and brings a sale, but less so the more were sent of late."""

    n_actions, n_features = 2, 2

    def __init__(self, seed, n_agents=80, horizon=80):
        super().__init__(seed, n_agents, horizon)
        self.cost, both = 0.2 + 0.4 * self.dials[0], torch.tensor([0, 1])
        tired, values = torch.linspace(0, 5, 201)[:, None], torch.zeros(201)
        for _ in range(400):
            best = self.pay(tired, both) + values[(40 * (0.8 * tired + both)).round().long()]
            values, self.rule = (values + best.amax(1) - best.max()) / 2, best.argmax(1)

    def pay(self, tired, actions):
        return actions * (4 * (-tired).exp() - self.cost) - 0.1 * tired

    def start(self, shape):
        return torch.stack([3 * self.uniform(*shape), self.normal(*shape)], -1)

    def move(self, states, actions, step):
        tired, shape = states[..., 0], actions.shape
        after = torch.stack([0.8 * tired + actions, self.normal(*shape)], -1)
        return after, self.level + self.pay(tired, actions) + self.normal(*shape), True

    def best(self, states):
        return self.rule[(40 * states[..., 0]).round().long()]

    def habit(self, states, step):
        return torch.full_like(self.level, 0.55)
