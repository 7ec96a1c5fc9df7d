"""Runs that are stopped, and runs over two processes."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from safari_torch.cli import resumable
from safari_torch.runtime import checkpoints

from commands import command

SMALL = "env=linear env.horizon=3 data.episodes=30 eval.episodes=3"
SMALL += " eval.picture=false eval.estimate=false"
JOBS = {
    "safari": "algo.effort=0.01 eval.previews=2",
    "cql": "algo=cql algo.effort=0.01",
    "paper": "algo=paper",
    "coma": "algo=coma algo.rounds=4",
}
TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py")]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(job, folder, period=30):
    return [
        *f"{SMALL} {JOBS[job]}".split(),
        f"hydra.run.dir={folder}",
        f"checkpoint_seconds={period}",
    ]


def outcome(folder):
    """The policy's bytes, and every point of every curve."""
    events = EventAccumulator(folder, purge_orphaned_data=False).Reload()
    tags = set(events.Tags()["scalars"]) - {"eval/fit_seconds"}
    curves = {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in tags}
    assert not Path(folder, "checkpoints").exists()
    return json.loads(Path(folder, "policy/policy.json").read_text())["sha256"], curves


def fill_the_disk_after(writes, patch):
    left = iter(range(writes))

    def write(*arguments):
        if next(left, None) is None:
            patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("No space left")))
        checkpoints.write_checkpoint(*arguments)

    patch.setattr(resumable, "write_checkpoint", write)


@pytest.mark.parametrize(
    ("job", "writes"), [("safari", 71), ("cql", 50), ("paper", 2), ("coma", 2)]
)
def test_after_a_full_disk_every_learner_resumes_bit_for_bit(job, writes, capsys):
    command("train", *words(job, "whole"))
    with pytest.MonkeyPatch.context() as patch:
        fill_the_disk_after(writes, patch)
        with pytest.raises(SystemExit, match="No space left"):
            command("train", *words(job, "run", period=0))
    kept = {file: file.read_bytes() for file in Path("run/checkpoints").rglob("*.*")}
    with pytest.raises(SystemExit, match="already holds checkpoints"):
        command("train", *words(job, "run"), "seed=1")
    assert kept == {file: file.read_bytes() for file in Path("run/checkpoints").rglob("*.*")}
    if job == "cql":
        file, content = kept.popitem()
        file.write_bytes(content[:-9] + bytes(9 * [1]))
    command("train", *words(job, "run"))
    assert outcome("run") == outcome("whole")
    printed = capsys.readouterr()
    assert ("is damaged" in printed.err, "resuming" in printed.out) == (
        job == "cql",
        job in ("safari", "coma"),
    )


def wait_for(found, process):
    while not found():
        assert process.poll() is None, "the job ended too soon"
        time.sleep(0.01)


def test_sigkill_at_random_moments_changes_nothing():
    command("train", *words("safari", "whole"))
    file, moments = Path("run/checkpoints/learner-2/training-1.safetensors"), random.Random(0)
    for _ in range(2):
        before = file.exists() and file.stat().st_mtime_ns
        with subprocess.Popen([*TRAIN, *words("safari", "run", period=0)]) as process:
            wait_for(lambda: file.exists() and file.stat().st_mtime_ns != before, process)  # noqa: B023
            time.sleep(0.3 * moments.random())
            process.kill()
        assert not Path("run/metrics.json").exists()
    command("train", *words("safari", "run"))
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_warning_saves_first_and_then_reaches_the_earlier_handler(number):
    happened = []
    earlier = signal.signal(number, lambda *_: happened.append("handled"))
    try:
        with checkpoints.SavedStage(None, happened.append, period=1e9).guarded() as stage:
            stage.offer(lambda: "not due")
            signal.raise_signal(number)
            stage.offer(lambda: "saved")
    finally:
        signal.signal(number, earlier)
    assert happened == ["saved", "handled"]


def test_a_checkpoint_of_format_1_still_opens():
    state, notes = checkpoints.read_checkpoint(
        Path(__file__).parent / "format_1/checkpoint.safetensors"
    )
    assert (state["counters"].tolist(), notes) == ([1, 2], {"seconds": 3})


def ranks(*arguments):
    """Two processes as torchrun would start them, meeting through a file."""
    script = str(Path(__file__).with_name("two_processes.py"))
    meeting = Path(f"meeting-{time.monotonic_ns()}").absolute()
    return [
        subprocess.Popen(
            [sys.executable, script, str(meeting), *arguments],
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback")
def test_two_processes_survive_losing_one_and_agree_with_each_other():
    first, second = ranks(*words("safari", "run", period=0), "data.episodes=200")
    wait_for(Path("run/checkpoints/learner-2/training-1.safetensors").exists, first)
    second.kill()
    second.communicate()
    first.communicate(timeout=60)
    assert first.returncode != 0

    pair = ranks(*words("safari", "run"), "data.episodes=200")
    printed = [process.communicate(timeout=200)[0] for process in pair]
    assert [process.returncode for process in pair] == [0, 0]
    assert ("resuming" in printed[0], printed[1]) == (True, "")
    assert len(list(Path("run").glob("events*"))) == 1
    assert json.loads(Path("run/metrics.json").read_text())["score"] > 95
    torch.testing.assert_close(torch.load("weights-0.pt"), torch.load("weights-1.pt"))
