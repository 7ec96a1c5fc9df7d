"""Slow, literal float64 versions of the mathematics, which share no code with the package."""

import numpy as np


def rbf(lengthscale):
    def kernel(x, y):
        return np.exp(-((x - y) ** 2).sum(-1) / (2 * lengthscale**2))

    return kernel


def laplace(lengthscale):
    return lambda x, y: np.exp(-np.sqrt(((x - y) ** 2).sum(-1)) / lengthscale)


def matern(lengthscale):
    def kernel(x, y):
        r = np.sqrt(5 * ((x - y) ** 2).sum(-1)) / lengthscale
        return (1 + r + r**2 / 3) * np.exp(-r)

    return kernel


def linear(lengthscale):
    def inner(x, y):
        return 1 + (x * y).sum(-1) / lengthscale**2

    return lambda x, y: inner(x, y) / np.sqrt(inner(x, x) * inner(y, y))


def ntk(lengthscale):
    def kernel(x, y):
        cosine = np.clip(linear(lengthscale)(x, y), -1, 1)
        angle = np.arccos(cosine)
        first, zeroth = (np.sin(angle) + (np.pi - angle) * cosine) / np.pi, 1 - angle / np.pi
        return (first + cosine * zeroth) / 2

    return kernel


KERNELS = {"rbf": rbf, "laplace": laplace, "matern": matern, "linear": linear, "ntk": ntk}


def mean_kernel(kernel, left, right):
    return kernel(left[:, None], right[None]).mean()


class Algorithm1:
    """Algorithm 1, line by line. `populations[e][h]` lists the agents, representative first."""

    def __init__(self, populations, actions, rewards, n_actions, kernel, beta, ridge):
        self.kernel, self.beta, self.ridge, self.n_actions = kernel, beta, ridge, n_actions
        self.actions, self.horizon = actions, actions.shape[1]
        self.fitted, self.unclipped = {}, []
        values = np.zeros(len(actions))
        for h in reversed(range(self.horizon)):
            states = [episode[h] for episode in populations]
            gram = np.stack([self.against(state, states) for state in states])
            gram = gram * (actions[:, h, None] == actions[:, h])
            inverse = np.linalg.inv(gram + ridge * np.eye(len(gram)))
            self.fitted[h] = states, inverse, inverse @ (rewards[:, h] + values)
            values = np.array([self.q(state, h)[0].max() for state in states])

    def against(self, state, states):
        if len({len(other) for other in states}) > 1:
            return np.concatenate([self.against(state, [other]) for other in states])
        states = np.stack(states)
        crowds = self.kernel(state[None, 1:, None], states[:, None, 1:]).mean((1, 2))
        return self.kernel(state[0], states[:, 0]) * crowds

    def q(self, state, h):
        """Q̂ and Γ of each action, for the state's first agent."""
        states, inverse, alpha = self.fitted[h]
        phi = self.against(state, states) * (
            self.actions[:, h] == np.arange(self.n_actions)[:, None]
        )
        variance = self.against(state, [state])[0] - ((phi @ inverse) * phi).sum(1)
        gamma = self.beta * self.ridge**-0.5 * np.sqrt(variance)
        self.unclipped.append((phi @ alpha - gamma) / (self.horizon - h))
        return np.clip(phi @ alpha - gamma, 0, self.horizon - h), gamma

    def for_every_agent(self, population, h):
        answers = [self.q(np.roll(population, -agent, 0), h) for agent in range(len(population))]
        return tuple(map(np.stack, zip(*answers, strict=True)))
