"""Device placement, checked without a GPU."""

import traceback
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

from safari_torch import PaperSafari, Safari, cross_fit, evaluate, memory
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.baselines.online.learners import Online
from safari_torch.envs import Epidemic, Fleet, Linear, Navigation
from safari_torch.learners.monitor import Monitor
from safari_torch.learners.split import model, search
from safari_torch.learners.team import representation, survey
from safari_torch.learners.team.batches import TeamBatches
from safari_torch.learners.team.study import study_log
from safari_torch.networks import training
from safari_torch.theory.instruments import measure

from test_team_stages import laid_out, patchy_log
from toys import seeded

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


def test_more_updates_wait_for_the_host_no_more_often(monkeypatch):
    monkeypatch.setattr(training, "CHECKS", 1)
    log, counts = Navigation(6, 4).collect("medium", 60), []
    for updates in (15, 45):
        monkeypatch.setattr(representation, "FEWEST_UPDATES", updates)
        with Waits() as waits:
            study = study_log(log, Monitor(), horizon=None, effort=1e-4, seed=0, device="cpu")
            waits.counts.clear()
            fit = representation.RepresentationFit(
                study.experience, study.findings, study.generator
            )
            fit.run(1e-4, Monitor(), lambda *_: None)
        counts.append(waits.counts)
    assert counts[0] == counts[1]
    assert counts[0]["check"] == 1


def test_more_backups_wait_for_the_host_no_more_often():
    log, counts = Epidemic(9, 8).collect("medium", 40), []
    log.ongoing = True
    solution = Safari(effort=1e-4, discount=0.5).solve(log)
    for discount in (0.5, 0.9):
        with Waits() as waits:
            solution.planner.solve(discount, solution.policy.head)
        counts.append(waits.counts)
    assert counts[0] == counts[1] == {"solve": 1}


def test_a_gpus_padded_batches_give_the_same_sums():
    experience = laid_out(patchy_log(0, discrete=False))
    found = []
    for width in (None, 9):
        batches = TeamBatches(experience, 64, seeded())
        assert batches.width is None
        batches.width = width
        batch = batches.draw()
        own = experience.states.own[batch.moves.source]
        found.append((batch.sums(own), batch.mean(own[:, 0])))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("gigabytes", "size"), [(0.25, 10), (4, 80), (80, 640)])
def test_a_gpus_blocks_follow_its_memory(gigabytes, size, monkeypatch):
    monkeypatch.setattr(memory, "_total", lambda device: int(gigabytes * 2**30))
    assert memory.block_size(10, torch.device("cuda")) == size
    assert memory.block_size(10, torch.device("cpu")) == 10


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_everything_runs_on_a_gpu():
    play_everything("cuda")
