"""Tasks whose actions are amounts."""

import torch
from torch.nn.functional import softplus

from safari_torch.envs import Task
from safari_torch.envs.actors import Space, jittered

from exam.tables import Table


def space(*bounds, whole=False):
    return Space(*torch.tensor(bounds, dtype=torch.float32).T, whole)


class Amounts(Table):
    """A table whose `habit` gives the logged amounts themselves."""

    def logging_policy(self, quality):
        def act(view, generator):
            luck = torch.rand(*view.present.shape, 4, generator=generator)
            return self.space.fitted(self.habit(view.observations, view.step, luck))

        return act


class Prices(Amounts):
    """Shops price by demand, give or take `SPREAD`. Each loses sales to the others' low prices.

    The reference is the best for all shops together, among prices that the log could show.
    """

    n_actions, n_features, space = 1, 3, space((4, 22))
    COST, SPREAD = 4.0, 2.5

    def __init__(self, seed, n_agents=40, horizon=156):
        super().__init__(seed, n_agents, horizon)
        self.slope, self.rivalry = 1.8 + 0.4 * self.dials[0], 0.3 + 0.3 * self.dials[1]

    def start(self, shape):
        # Demand, whether its customers are thrifty, and a column that means nothing
        thrifty = (self.uniform(*shape) < 0.5).float()
        return torch.stack([self.normal(*shape), thrifty, self.uniform(*shape)], -1)

    def terms(self, states):
        """Sales are `base - slope · price + rivalry · the mean price`."""
        return 28 + 5 * states[..., 0], self.slope * (1 + 0.35 * states[..., 1])

    def move(self, states, actions, step):
        price, (base, slope), shape = actions[..., 0], self.terms(states), actions.shape[:2]
        sales = base - slope * price + self.rivalry * price.mean(1, True) + self.normal(*shape)
        demand = 0.8 * states[..., 0] + 0.6 * self.normal(*shape)
        after = torch.stack([demand, states[..., 1], self.uniform(*shape)], -1)
        return after, (price - self.COST) * sales + 10 * self.level, True

    def usual(self, states):
        return 11.5 + 0.8 * states[..., 0]

    def habit(self, states, step, luck):
        return (self.usual(states) + self.SPREAD * (2 * luck[..., 0] - 1))[..., None]

    def best(self, states):
        (base, slope), usual = self.terms(states), self.usual(states)
        price = usual
        for _ in range(20):
            lift = self.rivalry * (2 * price.mean(1, True) - self.COST)
            price = (base + slope * self.COST + lift) / (2 * slope)
            price = price.clamp(usual - self.SPREAD, usual + self.SPREAD)
        return price[..., None]


class Fertiliser(Amounts):
    """Two schools spread little or much, and no one in between. The soil says which is right."""

    n_actions, n_features, space = 1, 2, space((0, 220))

    def __init__(self, seed, n_agents=80, horizon=60):
        super().__init__(seed, n_agents, horizon)
        self.price = 0.016 + 0.006 * self.dials[0]

    def start(self, shape):
        return self.normal(*shape, 2)

    def profit(self, states, dose):
        return (4 + 2.5 * states[..., :1].tanh()) * (1 - (-dose / 70).exp()) - self.price * dose

    def move(self, states, actions, step):
        noise = 0.5 * self.normal(*actions.shape[:2])
        paid = self.profit(states, actions)[..., 0] + states[..., 1] + self.level + noise
        return 0.6 * states + 0.8 * self.normal(*states.shape), paid, True

    def habit(self, states, step, luck):
        return torch.where(luck[..., :1] < 0.6, 20, 100) + 40 * luck[..., 1:2]

    def best(self, states):
        doses = torch.cat([torch.linspace(20, 60, 41), torch.linspace(100, 140, 41)])
        return doses[self.profit(states, doses).argmax(-1, True)]


class Adverts(Amounts):
    """Spending on two channels builds a name that fades. Stronger shops have always spent more."""

    n_actions, n_features, space = 2, 2, space((0, 10), (0, 10))

    def __init__(self, seed, n_agents=60, horizon=100):
        super().__init__(seed, n_agents, horizon)
        self.fading = 0.55 + 0.2 * self.dials[0]

    def start(self, shape):
        return torch.stack([10 + self.normal(*shape), self.uniform(*shape)], -1)

    def reach(self, states):
        young = states[..., 1:]
        return torch.cat([0.6 + 1.2 * young, 1.4 - 0.9 * young], -1)

    def move(self, states, actions, step):
        shape, name = actions.shape[:2], states[..., 0]
        built = (self.reach(states) * (actions + 0.5).sqrt()).sum(-1)
        after = self.fading * name + built + 0.3 * self.normal(*shape)
        paid = name - actions.sum(-1) + 3 * self.level + self.normal(*shape)
        return torch.stack([after, self.uniform(*shape)], -1), paid, True

    def habit(self, states, step, luck):
        return 7 * luck[..., :2] + self.level[..., None].sigmoid()

    def best(self, states):
        return ((self.reach(states) / (1 - self.fading) / 2).square() - 0.5).clamp(0.5, 7.5)


class Spread(Task):
    """Three agents cover three landmarks. Rebuilt from the description of OMAR's task."""

    n_actions, n_features, space = 2, 14, space((-1, 1), (-1, 1))

    def __init__(self):
        super().__init__(3, 25)
        self.others = torch.tensor([[1, 2], [0, 2], [0, 1]])

    def reset(self, episodes, generator):
        positions, landmarks = 2 * self.uniform(generator, 2, episodes, 3, 2) - 1
        return positions, 0 * positions, landmarks

    def offsets(self, positions):
        return positions[:, self.others] - positions[:, :, None]

    def observe(self, state):
        positions, velocities, landmarks = state
        seen = landmarks[:, None] - positions[:, :, None], self.offsets(positions)
        return torch.cat([velocities, positions, *(part.flatten(2) for part in seen)], -1)

    def step(self, state, actions, step, generator):
        positions, velocities, landmarks = state
        offsets = self.offsets(positions)
        apart = offsets.norm(dim=-1, keepdim=True)
        push = (0.1 * softplus((0.3 - apart) / 0.001) * offsets / apart.clamp_min(1e-12)).sum(2)
        velocities = 0.75 * velocities + 0.1 * (5 * actions.clamp(-1, 1) - push)
        positions = positions + 0.1 * velocities
        covered = (1 / torch.cdist(landmarks, positions).amin(-1)).clamp_max(10).sum(-1, True)
        touches = (self.offsets(positions).norm(dim=-1) < 0.3).sum(-1)
        return (positions, velocities, landmarks), covered - 5.0 * touches

    def optimal_return(self):
        """What the published score counts as 100: an expert's return, not the optimum."""
        return 516.8


class Pumps(Task):
    """Each farm pumps for its own field. The well's bill grows with the square of all pumping."""

    n_actions, n_features, space = 1, 2, space((0, 2))

    def __init__(self):
        super().__init__(25, 15)

    def reset(self, episodes, generator):
        moisture, thirst = self.uniform(generator, 2, episodes, self.n_agents)
        return torch.stack([2 * moisture, 0.2 + 0.8 * thirst], -1)

    def observe(self, state):
        return state

    def step(self, state, actions, step, generator):
        (moisture, thirst), water = state.unbind(-1), actions[..., 0]
        rain = 0.3 * self.uniform(generator, *water.shape)
        moisture = 0.6 * moisture + water + rain
        crop = thirst * (3 * moisture - 0.5 * moisture**2)
        paid = crop.mean(1) - 1.5 * water.mean(1).square()
        return torch.stack([moisture, thirst], -1), paid

    def reference(self):
        """Waters to where a drop is worth its toll, which is found by bisection."""

        def act(view, generator):
            moisture, thirst = view.state.unbind(-1)
            lasts = (1 - 0.6 ** (self.horizon - view.step)) / 0.4
            toll = torch.full_like(moisture[:, :1], 4.0)
            for turn in range(16):
                water = (3 - toll / lasts / thirst - 0.6 * moisture - 0.15).clamp(0, 2)
                toll = toll + 2 * 0.5**turn * (3 * water.mean(1, True) - toll).sign()
            return water[..., None]

        return act

    def logging_policy(self, quality):
        def rule(view, generator):
            mood = self.uniform(generator, len(view.state), 1, 1)
            return 0.6 + 0.8 * mood - 0.2 * view.state[..., :1]

        return jittered(rule, 0.4)


class Bakeries(Task):
    """Each shop bakes whole trays and sets a whole price. Half of what is left goes stale."""

    n_actions, n_features, space = 2, 2, space((0, 12), (3, 9), whole=True)

    def __init__(self):
        super().__init__(20, 12)

    def reset(self, episodes, generator):
        stock, busy = self.uniform(generator, 2, episodes, self.n_agents)
        return torch.stack([(4 * stock).floor(), 0.5 + busy], -1)

    def observe(self, state):
        return state

    def wanted(self, busy, price):
        return busy * (12 - price * (1.6 - 0.6 * busy)).clamp_min(0.5) * 0.7

    def step(self, state, actions, step, generator):
        (stock, busy), (baked, price) = state.unbind(-1), actions.unbind(-1)
        sold = torch.poisson(self.wanted(busy, price), generator).minimum(stock + baked)
        left = ((stock + baked - sold) / 2).floor()
        busy = 0.5 + self.uniform(generator, *busy.shape)
        return torch.stack([left, busy], -1), price * sold - 2 * baked

    def reference(self):
        """The best for one day, with a left tray worth half of its cost."""
        trays, prices, counts = torch.arange(24.0), torch.arange(3.0, 10), torch.arange(40.0)

        def act(view, generator):
            stock, busy = view.state[..., None].unbind(-2)
            chances = torch.distributions.Poisson(self.wanted(busy, prices)[..., None])
            sold = chances.log_prob(counts).exp() @ counts[:, None].minimum(trays)
            worth = prices[:, None] * sold + 0.8 * (trays - sold) - 2 * trays
            baked = trays - stock[..., None]
            best = worth.where((baked >= 0) & (baked <= 12), -99).flatten(-2).argmax(-1)
            return torch.stack([trays[best % 24] - stock[..., 0], prices[best // 24]], -1)

        return act
