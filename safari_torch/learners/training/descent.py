"""One training loop, which stops when held-out data says so."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from safari_torch.learners.training.optimiser import Soap
from safari_torch.learners.training.snapshots import restore, snapshot
from safari_torch.runtime.devices import without_subnormals
from safari_torch.runtime.monitor import Monitor

CHECKS, PATIENCE, COOL_DOWN = 15, 4, 2
WARM_UP = 0.04
AVERAGED_SHARE = 0.1


@dataclass(frozen=True)
class Schedule:
    """The rate rises, then falls linearly to 0 at `updates`. No stop comes before `at_least`."""

    name: str
    updates: int
    rate: float
    weight_decay: float
    at_least: int = 0


def train[Model: nn.Module](
    model: Model,
    loss: Callable[[Model, Model], Tensor],
    held_out_loss: Callable[[Model], float],
    schedule: Schedule,
    monitor: Monitor,
    generator: torch.Generator,
    on_check: Callable[[Model, int], None] | None = None,
) -> Model:
    """Return the running average of `model` that did best on held-out data.

    `loss` draws a batch. It gets the model and the average, which serves as a target network. It
    may depend on nothing else but `generator`, so that the loop can be resumed.
    """
    loop = _Loop(model, loss, schedule, monitor)
    with monitor.stage(schedule.name) as stage, without_subnormals():
        if stage.saved:
            loop.counters = restore(stage.saved, loop.parts, generator)
        for update in monitor.track(range(loop.update + 1, schedule.updates + 1), schedule.name):
            if update > loop.end:
                break
            loop.step()
            if (schedule.updates - update) % loop.every == 0:
                loop.check(held_out_loss)
                if on_check is not None:
                    on_check(loop.average, update)
            stage.offer(lambda: snapshot(loop.parts, generator, *loop.counters), update == loop.end)
    return loop.best


class _Loop[Model: nn.Module]:
    def __init__(
        self,
        model: Model,
        loss: Callable[[Model, Model], Tensor],
        schedule: Schedule,
        monitor: Monitor,
    ) -> None:
        self.model, self.loss, self.schedule, self.monitor = model, loss, schedule, monitor
        self.average, self.best = (copy.deepcopy(model).requires_grad_(False) for _ in range(2))
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self.averaged: list[Tensor] = [
            mean
            for mean, p in zip(self.average.parameters(), model.parameters(), strict=True)
            if p.requires_grad
        ]
        self.optimiser = Soap(self.parameters, schedule.weight_decay)
        self.parts = {
            name: getattr(self, name) for name in ("model", "average", "best", "optimiser")
        }
        self.every = max(1, schedule.updates // CHECKS)
        self.total = self.parameters[0].new_zeros(())
        self.counters = [0, 0, schedule.updates, schedule.rate / schedule.updates, math.inf, 0]

    @property
    def counters(self) -> list[float]:
        return [self.update, self.waited, self.end, self.slope, self.lowest, float(self.total)]

    @counters.setter
    def counters(self, values: list[float]) -> None:
        self.update, self.waited, self.end = map(int, values[:3])
        self.slope, self.lowest = values[3:5]
        self.total.fill_(values[5])

    @torch.no_grad()
    def step(self) -> None:
        self.update += 1
        with torch.enable_grad():
            batch_loss = self.loss(self.model, self.average)
            batch_loss.backward()
        self.total += batch_loss.detach()
        self.monitor.pool.average([p.grad for p in self.parameters if p.grad is not None])
        nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        warming = self.schedule.rate * self.update / (WARM_UP * self.schedule.updates)
        self.optimiser.step(min(warming, self.slope * (self.end + 1 - self.update)))
        moves = torch._foreach_sub(self.parameters, self.averaged)
        torch._foreach_mul_(moves, 1 / max(1, AVERAGED_SHARE * self.update))
        torch._foreach_add_(self.averaged, moves)

    @torch.no_grad()
    def check(self, held_out_loss: Callable[[Model], float]) -> None:
        held_out, update = self.monitor.pool.first(held_out_loss(self.average)), self.update
        curves = {"loss": float(self.total) / min(self.every, update), "held_out_loss": held_out}
        self.monitor.record({f"{self.schedule.name}/{tag}": v for tag, v in curves.items()}, update)
        self.total.zero_()
        self.waited += 1
        if held_out <= self.lowest or update <= self.schedule.at_least:
            self.best.load_state_dict(self.average.state_dict())
            self.lowest, self.waited = held_out, 0
        cooling = COOL_DOWN * self.every
        if self.waited >= PATIENCE and self.end - update > cooling:
            # Noise from a high rate can look like a stall, so cool down before giving up.
            self.slope, self.end = self.slope * (self.end - update) / cooling, update + cooling
