"""One training loop, which stops when held-out data says so."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from safari_torch.learners.monitor import Monitor
from safari_torch.networks.optimiser import Soap

CHECKS, PATIENCE, COOL_DOWN = 15, 4, 2
WARM_UP = 0.04
TARGET_WINDOW, AVERAGED_SHARE = 20, 0.1

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Schedule:
    """The rate rises, then falls linearly to 0 at `updates`. No stop comes before `at_least`."""

    name: str
    updates: int
    rate: float
    weight_decay: float
    at_least: int = 0


def train(
    model: Model,
    loss: Callable[[Model, Model], Tensor],
    held_out_loss: Callable[[Model], float],
    schedule: Schedule,
    monitor: Monitor,
    on_check: Callable[[Model, int], None] | None = None,
) -> Model:
    """Return the running average of `model` that did best on held-out data.

    `loss` draws a batch. It gets the model, and a target network that trails it.
    """
    target, average = (copy.deepcopy(model).requires_grad_(False) for _ in range(2))
    parameters: list[Tensor] = list(model.parameters())
    trailing: list[Tensor] = list(target.parameters())
    averaged: list[Tensor] = list(average.parameters())
    optimiser = Soap(parameters, schedule.weight_decay)
    best, lowest, waited = average, math.inf, 0
    end, slope = schedule.updates, schedule.rate / schedule.updates
    every, total = max(1, schedule.updates // CHECKS), torch.zeros((), device=parameters[0].device)
    for update in monitor.track(range(1, schedule.updates + 1), schedule.name):
        with torch.enable_grad():
            batch_loss = loss(model, target)
            batch_loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        warming = schedule.rate * update / (WARM_UP * schedule.updates)
        optimiser.step(min(warming, slope * (end + 1 - update)))
        with torch.no_grad():
            total += batch_loss
            torch._foreach_lerp_(trailing, parameters, 1 / min(update, TARGET_WINDOW))
            torch._foreach_lerp_(averaged, parameters, 1 / max(1, AVERAGED_SHARE * update))
            if (schedule.updates - update) % every:
                continue
            held_out = held_out_loss(average)
        curves = {"loss": float(total) / min(every, update), "held_out_loss": held_out}
        monitor.record({f"{schedule.name}/{tag}": value for tag, value in curves.items()}, update)
        total.zero_()
        if on_check is not None:
            on_check(average, update)
        waited += 1
        if held_out <= lowest or update <= schedule.at_least:
            best, lowest, waited = copy.deepcopy(average), held_out, 0
        if update >= end:
            break
        if waited >= PATIENCE and end - update > COOL_DOWN * every:
            # Noise from a high rate can look like a stall, so cool down before giving up.
            slope, end = slope * (end - update) / (COOL_DOWN * every), update + COOL_DOWN * every
    return best
