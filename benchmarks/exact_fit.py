"""Time Algorithm 1 beside the same fit in plain GPyTorch, and measure the finite features' error.

The plain fit evaluates one dense pair kernel a step, averages it and shares it among the actions.
It is timed on a few steps and scaled up, as each step costs the same, with that kernel in float64
and in float32. The difference in Q is against the former, in rewards mapped onto [0, 1].
"""

import resource
import time

import gpytorch
import torch

from safari_torch import PaperSafari
from safari_torch.embeddings import FiniteMeanEmbedding, MeanEmbedding, make_kernel
from safari_torch.embeddings.kernels import KERNELS
from safari_torch.envs import Navigation

from meter import call, seconds

EPISODES, LENGTHSCALE, BETA, RIDGE, REWARDS = 500, 3.0, 0.01, 0.5, (-80.0, 0.0)
PLAIN_STEPS = {15: 50, 30: 4, 100: 1}
PLAIN_PAIRS = 1 << 26


@torch.no_grad()
def plain_fit(log, steps, dtype):
    """The values of the representatives, `steps` steps before the end."""
    kernel = gpytorch.kernels.RBFKernel().to(dtype)
    kernel.lengthscale = LENGTHSCALE
    values = torch.zeros(len(log), dtype=torch.float64)
    for left in range(1, steps + 1):
        step = log.n_steps - left
        states = log.observations[:, step].to(dtype)
        own, crowds, size = states[:, 0], states[:, 1:], log.n_agents - 1
        points = crowds.flatten(0, 1)
        blocks = [
            kernel(some.flatten(0, 1), points)
            .to_dense()
            .view(-1, size, len(log), size)
            .mean((1, 3))
            for some in crowds.split(PLAIN_PAIRS // (size * len(points)))
        ]
        gram = (kernel(own).to_dense() * torch.cat(blocks)).double()
        targets = (log.team_rewards[:, step] - REWARDS[0]) / (REWARDS[1] - REWARDS[0]) + values
        q = []
        for action in range(log.n_actions):
            rows = log.actions[:, step, 0] == action
            cross = gram[:, rows]
            solved = torch.linalg.solve(cross[rows] + RIDGE * torch.eye(int(rows.sum())), cross.T).T
            gamma = BETA * ((gram.diagonal() - (solved * cross).sum(1)) / RIDGE).sqrt()
            q.append((solved @ targets[rows] - gamma).clamp(0, left))
        values = torch.stack(q).amax(0)
    return (REWARDS[1] - REWARDS[0]) * values + REWARDS[0] * steps


def compare(agents):
    log, steps = Navigation(agents).collect("medium", EPISODES), PLAIN_STEPS[agents]
    learner = PaperSafari(
        "rbf", LENGTHSCALE, BETA, RIDGE, standardize=False, reward_range=REWARDS, device="cpu"
    )
    learner.fit(log[:20])  # Warms up, as this does for the plain fit.
    began = time.perf_counter()
    policy = learner.fit(log)
    ours = time.perf_counter() - began
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    ratios = []
    for dtype in (torch.float32, torch.float64):
        began = time.perf_counter()
        values = plain_fit(log, steps, dtype)
        plain = (time.perf_counter() - began) * log.n_steps / steps
        ratios.append(plain / ours)
    step = log.n_steps - steps
    found = policy.q_values(log.observations[:20, step], step)[:, 0].amax(-1)
    error = (found - values[:20]).abs().max() / (REWARDS[1] - REWARDS[0])
    return ours, *ratios, memory, float(error)


def feature_errors(scratch):
    """Root mean square error of the Gram matrix of 200 crowds, over its root mean square."""
    yield "Kernel", "32 features", "128", "512"
    crowds = Navigation().collect("medium", 400).observations[:, 10].double()
    crowds = (crowds - crowds.mean((0, 1))) / crowds.std((0, 1))
    sample, crowds = crowds[:200].flatten(0, 1), crowds[200:]
    for name in KERNELS:
        kernel = make_kernel(name, float(torch.pdist(sample).median()))
        exact, errors = MeanEmbedding(kernel)(crowds), []
        for count in (32, 128, 512):
            embedded = FiniteMeanEmbedding.fit(kernel, sample, count)(crowds)
            errors.append(f"{(embedded @ embedded.T - exact).norm() / exact.norm():.1e}")
        yield name, *errors


def machine_rate():
    """Kernel values a second, if each cost only its matrix product and its exponential."""
    square, exponents = torch.randn(2048, 2048), -torch.rand(1152, 1152)
    out, width = torch.empty_like(exponents), Navigation.n_features + 2
    flops = 2 * len(square) ** 3 / seconds(lambda: square @ square)
    exponentials = exponents.numel() / seconds(lambda: torch.exp2(exponents, out=out))
    return 1 / (2 * width / flops + 1 / exponentials), flops, exponentials


def against_gpytorch(scratch):
    rate, flops, exponentials = machine_rate()
    limit = f"Share of {flops / 1e9:.0f} GFLOP/s and {exponentials / 1e9:.1f} G exp/s"
    yield "Agents", "s", "× plain float32", "× plain float64", "Peak, GB", "Difference in Q", limit
    for agents in PLAIN_STEPS:
        found = call(compare, agents).result
        pairs = Navigation().horizon * (EPISODES * (agents - 1)) ** 2 / 2
        yield agents, *found, pairs / rate / found[0]
