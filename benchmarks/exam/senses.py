"""Tasks that need an agent's history, its links or its type."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from safari_torch.embeddings.senses.links import linked_sums
from safari_torch.envs import Task


def settings(task):
    """What a user tells the learner."""
    return {"memory": True} if getattr(task, "remembers", False) else {}


class Tuned(Task):
    """Its reference is the best of some `rules`, each played on episodes of its own."""

    def normal(self, generator, *shape):
        return torch.randn(shape, generator=generator)

    @cached_property
    def best_rule(self):
        episodes = max(1, 4000 // self.n_agents)
        return max(self.rules(), key=lambda rule: self.rollout(rule, episodes, 7).returns().mean())

    def reference(self):
        return self.best_rule


class Wear(Tuned):
    """Wear drifts upwards unseen, and a gauge shows it with noise. A service clears it, and costs.

    A worn machine jams more often. The reference is a threshold on the gauge's Kalman filter.
    """

    n_actions, n_features, remembers = 2, 1, True
    drift, shake, noise, fee = 0.1, 0.2, 0.8, 4.0

    def reset(self, episodes, generator):
        blank = torch.zeros(episodes, self.n_agents)
        return self._gauged(blank, blank, blank, generator)

    def _gauged(self, wear, mean, variance, generator):
        gauge = wear + self.noise * self.normal(generator, *wear.shape)
        gain = variance / (variance + self.noise**2)
        return torch.stack([gauge, wear, mean + gain * (gauge - mean), (1 - gain) * variance], -1)

    def observe(self, state):
        return state[..., :1]

    def cost(self, wear, generator):
        return 5.0 * (self.uniform(generator, *wear.shape) < 0.5 * torch.sigmoid(3 * (wear - 1.5)))

    def step(self, state, actions, step, generator):
        (wear, mean, variance), kept = state[..., 1:4].unbind(-1), actions == 0
        worn = wear + self.drift + self.shake * self.normal(generator, *wear.shape)
        after = (x * kept for x in (worn, mean + self.drift, variance + self.shake**2))
        return self._gauged(*after, generator), -self.cost(wear, generator) - self.fee * actions

    def rules(self):
        levels = torch.linspace(0.4, 2.0, 17)
        return [lambda view, _, x=x: (view.state[..., 2] > x).long() for x in levels]

    def logging_policy(self, quality):
        def act(view, generator):
            chance = 0.04 + 0.15 * (view.observations[..., 0] > 2)
            return (self.uniform(generator, *chance.shape) < chance).long()

        return act


class WearYears(Wear):
    """Some machines also cost more than others to run, for good."""

    def __init__(self, seed):
        super().__init__(200, 150)
        self.levels = torch.randn(200, generator=torch.Generator().manual_seed(seed))

    def cost(self, wear, generator):
        return super().cost(wear, generator) + self.levels


class Bearings(Wear):
    """Slower wear, a worse gauge beside an idle one, and a noisy cost in the wear's square."""

    n_features, drift, shake, noise, fee = 2, 0.06, 0.15, 1.0, 8.0

    def _gauged(self, wear, mean, variance, generator):
        state = super()._gauged(wear, mean, variance, generator)
        return torch.cat([state, self.normal(generator, *wear.shape, 1)], -1)

    def observe(self, state):
        return 40 + 7 * state[..., [4, 0]]

    def cost(self, wear, generator):
        return wear.relu().square() + 2 * self.normal(generator, *wear.shape)


class Boilers(Wear):
    """Scale builds up fast behind a poor gauge, and raises a fuel bill with heavy tails."""

    drift, shake, noise, fee = 0.15, 0.25, 1.5, 6.0

    def __init__(self, seed):
        super().__init__(120, 160)

    def cost(self, wear, generator):
        luck = self.normal(generator, 2, *wear.shape)
        return 1.2 * wear.relu() + luck[0] * (0.5 * luck[1]).exp()


class Linked(NamedTuple):
    own: torch.Tensor  # [episodes, agents, features]
    links: torch.Tensor


def random_graph(episodes, agents, generator, rounds=10):
    """In each round, some random pairs meet. Sociable agents do so more often."""
    sociable, links = 0.25 + 0.75 * torch.rand(episodes, agents, generator=generator), []
    for _ in range(rounds):
        order = torch.rand(episodes, agents, generator=generator).argsort(1)
        partners = torch.empty_like(order).scatter_(
            1, order, order.view(-1, 2).flip(1).view_as(order)
        )
        willing = torch.rand(episodes, agents, generator=generator) < sociable
        links.append(partners.where(willing & willing.gather(1, partners), -1))
    return torch.stack(links, -1)


class Contagion(Tuned):
    """Each agent sees only whether it is ill. Staying home (1) costs, and mostly keeps it well.

    The reference stays home once enough of its contacts are ill.
    """

    n_actions, n_features = 2, 1

    def reset(self, episodes, generator):
        ill = self.uniform(generator, episodes, self.n_agents, 1) < 0.2
        return Linked(ill.float(), random_graph(episodes, self.n_agents, generator))

    def observe(self, state):
        return state.own

    def links(self, state):
        return state.links

    def chances(self, state, actions):
        """Of falling ill, and what each action costs."""
        contacts = linked_sums(state.own, state.links)[..., 0]
        return (1 - 0.98 * 0.8**contacts) * (1 - 0.9 * actions), 0.5 * actions

    def step(self, state, actions, step, generator):
        (chance, cost), ill = self.chances(state, actions), state.own[..., 0]
        after = self.uniform(generator, *ill.shape) < chance.where(ill == 0, 0.7)
        return self.moved(state, after.float()[..., None], generator), -ill - cost

    def moved(self, state, own, generator):
        return state._replace(own=own)

    def rules(self):
        def rule(view, least, last):
            contacts = linked_sums(view.observations, view.links)[..., 0]
            is_early = view.step < self.horizon - last
            return ((view.observations[..., 0] == 0) & (contacts >= least) & is_early).long()

        return [lambda view, _, x=x, y=y: rule(view, x, y) for x in (1, 2, 3) for y in (1, 2, 4)]


class Isolation(Contagion):
    """Staying home protects only others. The reference keeps the ill with many well contacts in."""

    def chances(self, state, actions):
        contacts = linked_sums(state.own * (1 - actions[..., None]), state.links)[..., 0]
        return 1 - 0.97 * 0.85**contacts, 1.2 * actions

    def rules(self):
        def rule(view, least, last):
            contacts = linked_sums(1 - view.observations, view.links)[..., 0]
            is_early = view.step < self.horizon - last
            return ((view.observations[..., 0] > 0) & (contacts >= least) & is_early).long()

        return [lambda view, _, x=x, y=y: rule(view, x, y) for x in (1, 2, 3, 4) for y in (2, 4)]


def isolation_year(seed):
    return Isolation(400, 100)


class Mingling(Contagion):
    """The contacts are new at every step."""

    def moved(self, state, own, generator):
        return Linked(own, random_graph(*own.shape[:2], generator))


class Feeders(Tuned):
    """Cars on a ring of cables charge (1) or wait. Charging beside others that do trips a fuse.

    Each sees its need and its house's load. The reference charges where the need outweighs the
    neighbours' loads and needs.
    """

    n_actions, n_features = 2, 2

    def reset(self, episodes, generator):
        ring = (torch.arange(self.n_agents)[:, None] + torch.tensor([-2, -1, 1, 2])) % self.n_agents
        own = self.uniform(generator, episodes, self.n_agents, 2)
        return Linked(own, ring.expand(episodes, -1, -1))

    def observe(self, state):
        return state.own

    def links(self, state):
        return state.links

    def step(self, state, actions, step, generator):
        (need, load), luck = state.own.unbind(-1), self.uniform(generator, 2, *actions.shape)
        around = linked_sums((load + 0.3 * actions)[..., None], state.links)[..., 0]
        paid = actions * (2 * need - 2 * (around - 1.8).relu()) + luck[0] - 0.5
        after = torch.stack([(need + 0.3 * luck[0]).clamp_max(1) * (1 - actions), luck[1]], -1)
        return state._replace(own=after), paid

    def rules(self):
        def rule(view, level, slope):
            around = linked_sums(view.observations, view.links) @ torch.tensor([0.2, 1.0])
            return (view.observations[..., 0] > level + slope * (around - 2).relu()).long()

        levels, slopes = (0.1, 0.2, 0.3, 0.45), (0.5, 1.0, 1.5)
        return [lambda view, _, x=x, y=y: rule(view, x, y) for x in levels for y in slopes]


class Riders(Task):
    """Vans and bikes decline a job (0) or take it (1), and only vans can take a second one (2).

    A job's fare and distance matter to both. Rain slows only bikes, and jams only vans.
    """

    n_actions, n_features = 3, 4

    def reset(self, episodes, generator):
        state = self.uniform(generator, episodes, self.n_agents, 4)
        return pad(state, (0, 1), value=0.0) + pad(self.types(state)[..., None], (4, 0))

    def types(self, state):
        return (torch.arange(self.n_agents) % 5 == 0).long().expand(len(state), -1)

    def observe(self, state):
        return state[..., :4]

    def legal(self, state):
        return pad(state[..., 4:] > 0, (2, 0), value=True)

    def pays(self, state):
        fare, way, rain, jam, is_van = state.unbind(-1)
        one = 2 * fare - way * torch.where(is_van > 0, 0.5 + 3 * jam, 1 + 2 * rain)
        return torch.stack([0 * one, one, (1.6 * one - 0.5).where(is_van > 0, -9)], -1)

    def step(self, state, actions, step, generator):
        paid = self.pays(state).gather(-1, actions[..., None])[..., 0]
        return self.reset(len(state), generator), paid + torch.randn(
            paid.shape, generator=generator
        )

    def reference(self):
        return lambda view, _: self.pays(view.state).argmax(-1)


class Hauliers(Riders):
    """Three types. The second dislikes long ways, and the third is paid more in the rain."""

    def types(self, state):
        return (torch.arange(self.n_agents) % 3).expand(len(state), -1)

    def pays(self, state):
        fare, way, rain, jam, kind = state.unbind(-1)
        one = 1.5 * fare - jam - 2 * way * (kind == 1) + (3 * rain - 2) * (kind == 2)
        return torch.stack([0 * one, one, (2 * one - way).where(kind > 0, -9)], -1)
