"""Lemmas 1 and 2, on the linear task, whose Bellman operator is known."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.envs.linear import CELLS, MOODS, SITES, Linear
from safari_torch.policies.policy import Policy


class Decomposition(NamedTuple):
    """The three terms sum to the sub-optimality: exactly with one draw, else in expectation."""

    suboptimality: float
    spurious: float  # E1 = Σ_h E_π[Q̂ - 𝔹V̂]
    intrinsic: float  # E2 = Σ_h E_π*[𝔹V̂ - Q̂]
    optimisation: float  # E3 = Σ_h E_π*[<Q̂, π* - π>]
    sandwich: float  # The share of (ω, a) with 0 <= 𝔹V̂ - Q̂ <= 2Γ


@torch.no_grad()
def decompose(
    policy: Policy, task: Linear, generator: torch.Generator, paths: int = 8, draws: int = 12
) -> Decomposition:
    """For agent 0, along `paths` histories of a crowd that plays optimally.

    Its own site is summed over exactly. `𝔹V̂` averages over `draws` of the next crowd.
    """
    crowd, sites = task.reset(paths, generator), torch.arange(SITES, device=task.device)
    # The chance of each site under the policy, and under the optimal one.
    occupancy = task.pay.new_full((2, paths, SITES), 1 / SITES)
    returns, spurious, intrinsic, optimisation, holds = task.pay.new_zeros(2), 0.0, 0.0, 0.0, 0.0

    def at_each_site(crowds: Tensor) -> Tensor:
        states = crowds[:, None].repeat(1, SITES, 1)
        states[..., 0] = states[..., 0] + MOODS * (sites - states[..., 0] % CELLS // MOODS)
        return states

    def ask(crowds: Tensor, step: int) -> list[Tensor]:
        return [
            part[..., 0, :] for part in policy.advise(task.observe(at_each_site(crowds)), step)[:3]
        ]

    for step in range(task.horizon):
        chances, q, doubt = ask(crowd, step)
        best = one_hot(
            task.optimal_q(at_each_site(crowd), step)[..., 0, :].argmax(-1), task.n_actions
        )
        moods = task.crowd(crowd)[:, 0]
        rewards = torch.einsum("say,py->psa", task.pay, moods)
        moves = torch.einsum("sayt,py->psat", task.moves, moods)
        copies = crowd.repeat(draws, 1)
        after = task.step(copies, task.optimal_q(copies, step).argmax(-1), step, generator)[0]
        backup = rewards
        if step + 1 < task.horizon:
            next_chances, next_q, _ = ask(after, step + 1)
            values = (next_chances * next_q).sum(-1).view(draws, paths, SITES).mean(0)
            backup = rewards + torch.einsum("psat,pt->psa", moves, values)
        visits, gap = occupancy[..., None] * torch.stack([chances, best]) / paths, backup - q
        returns += (visits * rewards).sum((1, 2, 3))
        spurious -= float((visits[0] * gap).sum())
        intrinsic += float((visits[1] * gap).sum())
        optimisation += float((occupancy[1, ..., None] * q * (best - chances)).sum()) / paths
        holds += float(((gap >= 0) & (gap <= 2 * doubt)).double().mean()) / task.horizon
        occupancy, crowd = paths * torch.einsum("kpsa,psat->kpt", visits, moves), after[:paths]
    return Decomposition(float(returns[1] - returns[0]), spurious, intrinsic, optimisation, holds)
