"""Small tasks whose right answers can be worked out on paper."""

import torch

from safari_torch import Trajectories


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def random_log(episodes=12, steps=3, agents=4, features=2, actions=3, seed=0, scale=1.0):
    generator = seeded(seed)
    shape = (episodes, steps + 1, agents, features)
    return Trajectories(
        torch.randn(shape, generator=generator, dtype=torch.float64),
        torch.randint(actions, (episodes, steps, agents), generator=generator),
        scale * torch.rand(episodes, steps, generator=generator, dtype=torch.float64),
        n_actions=actions,
    )


def sign_log(episodes=100, steps=4, agents=6, seed=0, own_rewards=False):
    """Action 1 pays the first column's sign, and action 0 nothing. States are drawn afresh."""
    generator = seeded(seed)
    states = torch.randn(episodes, steps + 1, agents, 2, generator=generator, dtype=torch.float64)
    actions = torch.randint(2, (episodes, steps, agents), generator=generator)
    rewards = actions * states[:, :-1, :, 0].sign()
    return Trajectories(states, actions, rewards if own_rewards else rewards.mean(-1))


def investment_log(episodes=80, steps=60, agents=5, seed=0):
    """Action 1 costs 2 and, from then on, pays 0.05 a step: worth it with over 40 steps left."""
    actions = (torch.rand(episodes, steps, agents, generator=seeded(seed)) < 0.03).long()
    invested = torch.nn.functional.pad(actions.cumsum(1) > 0, (0, 0, 1, 0)).float()
    return Trajectories(invested[..., None], actions, 0.05 * invested[:, :-1] - 2.0 * actions)


def littering_log(episodes=300, steps=5, agents=8, seed=0):
    """Action 1 pays the agent 1, and costs the next step's agents 2 between them."""
    generator = seeded(seed)
    habits = torch.rand(episodes, steps, 1, generator=generator)
    actions = (torch.rand(episodes, steps, agents, generator=generator) < habits).long()
    litter = torch.nn.functional.pad(actions.float().mean(-1), (1, 0))[..., None]
    litter = litter.expand(-1, -1, agents)
    return Trajectories(litter[..., None], actions, actions - 2 * litter[:, :-1])


def quitting_log(pay, episodes=150, steps=6, agents=5, seed=0):
    """Every step pays `pay`, and an agent that takes action 1 leaves for good."""
    generator = seeded(seed)
    actions = (torch.rand(episodes, steps, agents, generator=generator) < 0.15).long()
    present = torch.nn.functional.pad(actions.cumsum(1) == 0, (0, 0, 1, 0), value=True)
    states = torch.randn(episodes, steps + 1, agents, 1, generator=generator)
    terminated = ~present[:, 1:].any(-1)
    return Trajectories(states, actions, torch.full(actions.shape, pay), present, terminated)


def wear_log(steps=150, agents=60, seed=0):
    """One ongoing record. Wear grows by 1 a step and costs 0.01 each; action 1 costs 4 to clear it.

    The cost per step of clearing at wear w is about 4/w + 0.005·w, which is least at w = 28.
    """
    generator = seeded(seed)
    wear, actions = [40 * torch.rand(agents, generator=generator)], []
    for _ in range(steps):
        chance = 0.01 + 0.15 * torch.sigmoid((wear[-1] - 50) / 5)
        actions.append((torch.rand(agents, generator=generator) < chance).long())
        wear.append(wear[-1] * (1 - actions[-1]) + 0.5 + torch.rand(agents, generator=generator))
    states, chosen = torch.stack(wear)[None], torch.stack(actions)[None]
    rewards = torch.where(chosen == 1, -4.0, -0.01 * states[:, :-1])
    return Trajectories(states[..., None], chosen, rewards, ongoing=True)


def weather_log(episodes=200, steps=20, agents=10, seed=0):
    """Action 1 costs 1 and pays 2 a step later. Hidden, lasting weather swamps the reward."""
    generator = seeded(seed)
    actions = torch.randint(2, (episodes, steps, agents), generator=generator)
    ready = torch.nn.functional.pad(actions, (0, 0, 1, 0)).float()
    weather = [torch.randn(episodes, generator=generator)]
    for _ in range(steps - 1):
        weather.append(0.97 * weather[-1] + 0.24 * torch.randn(episodes, generator=generator))
    rewards = (2 * ready[:, :-1] - actions).mean(-1) + 2 * torch.stack(weather, 1)
    return Trajectories(ready[..., None], actions, rewards)


def crossroads_log(varied, episodes=500, agents=1000, seed=0):
    """Going left (0) costs the share that goes left, and going right twice the share that does."""
    generator = seeded(seed)
    habits = torch.rand(episodes, 1, 1, generator=generator) if varied else 0.5
    actions = (torch.rand(episodes, 1, agents, generator=generator) > habits).long()
    right = actions.double().mean(-1)
    return Trajectories(torch.zeros(episodes, 1, agents, 1), actions, -crossroads_cost(1 - right))


def crossroads_cost(left):
    return left**2 + 2 * (1 - left) ** 2
