"""Targets and advantages. Tensors are `[episodes, steps, ...]`."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad


def lambda_returns(rewards: Tensor, values: Tensor, discount: float, trace: float) -> Tensor:
    """`G_h = r_h + γ·((1 - λ)·V_{h+1} + λ·G_{h+1})`, with nothing after the last step."""
    returns, ahead = [], torch.zeros_like(values[:, 0])
    for reward, value in zip(rewards.unbind(1)[::-1], values.unbind(1)[::-1], strict=True):
        returns.append(reward + discount * ahead)
        ahead = torch.lerp(value, returns[-1], trace)
    return torch.stack(returns[::-1], 1)


def differenced(rewards: Tensor, carry: float, discount: float) -> Tensor:
    """`w_h·(r_h - c·r_{h-1})` with `w_h = 1 + γ·c·w_{h+1}`, for centred `[episodes, steps]`.

    Its discounted sum differs from the rewards' only by what came before, so no action's
    advantage changes, and it is far less noisy where rewards last.
    """
    powers = (discount * carry) ** torch.arange(
        rewards.shape[1], dtype=rewards.dtype, device=rewards.device
    )
    return powers.cumsum(0).flip(0) * (rewards - carry * pad(rewards, (1, -1)))


def counterfactual_values(terms: Tensor, choices: Tensor, vote: bool) -> Tensor:
    """The team's Q had one agent alone chosen otherwise: `[..., agents, actions]`.

    Args:
        terms: `[..., agents, actions]`. The team's Q is their sum at the actions carried out.
        choices: `[..., agents]`.
        vote: All agents carry out the plurality's choice, and ties go to the lowest action.
    """
    picked = one_hot(choices, terms.shape[-1]).to(terms)
    if not vote:
        own = (terms * picked).sum(-1, keepdim=True)
        return own.sum(-2, keepdim=True) - own + terms
    others = picked.sum(-2, keepdim=True) - picked
    winners = (others[..., None, :] + torch.eye(terms.shape[-1], device=terms.device)).argmax(-1)
    return terms.sum(-2, keepdim=True).expand_as(terms).gather(-1, winners)


def counterfactual_advantages(values: Tensor, chances: Tensor) -> Tensor:
    """COMA's `Q(s, (a_-i, a)) - Σ_a' π_i(a')·Q(s, (a_-i, a'))`, for every action a."""
    return values - (chances * values).sum(-1, keepdim=True)
