"""Device placement, checked without a GPU."""

import traceback

import pytest
import torch
from torch.overrides import TorchFunctionMode

from safari_torch import PaperSafari, Safari, cross_fit, evaluate
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.baselines.online.learners import Online
from safari_torch.envs import Epidemic, Fleet, Linear, Navigation
from safari_torch.learners.split import model, search
from safari_torch.learners.team import representation, survey
from safari_torch.theory.instruments import measure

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
    ):
        log = task.collect("medium", 60)
        policy = quick.fit(log)
        assert cross_fit(quick, log, policy).reason
        assert policy.act(log.observations[0, 0], 0, allocate=True).device.type == device
        assert evaluate(policy, task, 2).score is not None
    task = Linear(horizon=2, device=device)
    log = task.collect("medium", 20)
    assert measure(PaperSafari(device=device).fit(log), log, task, 0)["effective_dimension"] > 0
    for policy in (ConservativeQ(effort=1e-4, device=device).fit(log), Online("coma", 1).fit(task)):
        assert policy.device.type == device


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    for module in (model, search, representation, survey):
        monkeypatch.setattr(module, "FEWEST_UPDATES", 3)
    monkeypatch.setattr(search, "BETTER_FIT", 100)
    monkeypatch.setattr(search, "WORTH_SPLITTING", -1e9)


def test_every_new_tensor_names_its_device():
    with Unplaced() as watch:
        play_everything("cpu")
    assert not watch.places, "\n".join(sorted(watch.places))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_everything_runs_on_a_gpu():
    play_everything("cuda")
