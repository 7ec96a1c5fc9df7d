"""Device placement, checked without a GPU."""

import traceback
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from safari_torch import PaperSafari, Safari, cross_fit, evaluate, short_rule
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.baselines.online.learners import Online
from safari_torch.envs import Epidemic, Fleet, Linear, Navigation, Outreach, Regulator
from safari_torch.evaluation.theory.instruments import measure
from safari_torch.learners.training import descent
from safari_torch.runtime import memory

WAITING = {
    *("item", "__float__", "__int__", "__bool__", "tolist", "cpu", "new_tensor", "linalg_solve"),
    *("nonzero", "unique", "bincount", "repeat_interleave"),
}
FACTORIES = "arange as_tensor empty eye full linspace ones rand randint randn randperm tensor zeros"


class Unplaced(TorchFunctionMode):
    """Notes where the package makes a tensor without saying on which device."""

    def __init__(self):
        super().__init__()
        self.factories, self.places = {getattr(torch, name) for name in FACTORIES.split()}, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        placed = "device" in (kwargs or {}) or (args and torch.is_tensor(args[0]))
        if function in self.factories and not placed:
            caller = traceback.extract_stack(limit=2)[0]
            if "safari_torch" in caller.filename:
                self.places.add(f"{caller.filename}:{caller.lineno}")
        return function(*args, **(kwargs or {}))


def play_everything(device):
    quick = Safari(effort=1e-4, device=device)
    for task in (
        Navigation(6, 4, device=device),
        Epidemic(9, 4, device),
        Fleet(20, 4, device=device),
        Regulator(4, 3, device),
    ):
        log = task.collect("medium", 60)
        policy = quick.fit(log)
        assert cross_fit(quick, log, policy).reason
        assert policy.act(log.observations[0, 0], 0, allocate=True).device.type == device
        assert evaluate(policy, task, 2).score is not None
    task, limited = Outreach(10, 2, device=device), replace(quick, budget={1: 2})
    policy = limited.fit(log := task.collect("medium", 20))
    assert cross_fit(limited, log, policy).budgets
    assert policy.queue(log.observations[0, 0], 0).rank.device.type == device
    assert evaluate(policy, task, 2).upper_bound
    assert short_rule(policy, log).act(log.observations[0, 0], 0).device.type == device
    links = torch.arange(10, device=device).roll(1).expand(20, -1)[..., None]
    log = log.but(links=links, types=links[..., 0] % 2)
    policy = replace(quick, memory=True).fit(log)
    chosen = policy.start().act(log.observations[0, 0], 0, links=links[0], types=log.types[0])
    assert chosen.device.type == device
    task = Linear(horizon=2, device=device)
    log = task.collect("medium", 20)
    assert measure(PaperSafari(device=device).fit(log), log, task, 0)["effective_dimension"] > 0
    for policy in (ConservativeQ(effort=1e-4, device=device).fit(log), Online("coma", 1).fit(task)):
        assert policy.device.type == device


def test_every_new_tensor_names_its_device():
    with Unplaced() as watch:
        play_everything("cpu")
    assert not watch.places, "\n".join(sorted(watch.places))


class Waits(TorchFunctionMode):
    """Counts the calls at which a GPU would wait for the host, by the function that makes them."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        index = args[1] if function.__name__ == "__getitem__" else None
        if function.__name__ in WAITING or getattr(index, "dtype", None) is torch.bool:
            self.counts[traceback.extract_stack(limit=2)[0].name] += 1
        return function(*args, **(kwargs or {}))


def test_a_training_update_never_waits_for_the_host(monkeypatch):
    step, waits, taken = descent._Loop.step, Waits(), []

    def watched(*arguments):
        with waits:
            taken.append(step(*arguments))

    monkeypatch.setattr(descent._Loop, "step", watched)
    Safari(effort=1e-4).fit(Navigation(6, 4).collect("medium", 60))
    assert len(taken) > 50
    assert set(waits.counts) == {"observe"}  # For the eigenbases, now and then
    assert waits.counts["observe"] < len(taken)


@pytest.mark.parametrize(("gigabytes", "size"), [(0.25, 10), (4, 80), (80, 640)])
def test_a_gpus_blocks_follow_its_memory(gigabytes, size, monkeypatch):
    monkeypatch.setattr(memory, "_total", lambda device: int(gigabytes * 2**30))
    assert memory.block_size(10, torch.device("cuda")) == size
    assert memory.block_size(10, torch.device("cpu")) == 10


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_everything_runs_on_a_gpu():
    play_everything("cuda")
