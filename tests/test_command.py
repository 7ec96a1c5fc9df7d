"""`safari-train`, as users run it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hydra import compose, initialize_config_dir
from hydra.errors import MissingConfigException
from mpe2 import simple_spread_v4
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from safari_torch import PaperSafari, Safari, load_policy
from safari_torch.baselines.cloning import Cloning
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.baselines.online.learners import Online
from safari_torch.cli import train
from safari_torch.cli.build import build_learner, build_simulator
from safari_torch.cli.schema import register
from safari_torch.envs import Epidemic, Fleet, Linear, Navigation
from safari_torch.envs.from_pettingzoo import PettingZoo

from commands import command
from toys import random_log
from zoo import Cauchy

ROOT = Path(__file__).parents[1]
SMALL = "env=linear algo=paper data.episodes=20 eval.episodes=5 eval.picture=false"
SMALL += " eval.estimate=false"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in this process, from a scratch folder, and returns the run's metrics."""
    monkeypatch.chdir(tmp_path)

    def train_in(words, folder="run"):
        command("train", *words.split(), f"hydra.run.dir={folder}")
        return json.loads(Path(folder, "metrics.json").read_text())

    return train_in


def composed(*overrides):
    register()
    with initialize_config_dir(str(train.config_folder())):
        return train.checked(compose("config", list(overrides)))


@pytest.mark.parametrize(
    "file",
    sorted(
        set((ROOT / "conf").glob("*/*.yaml"))
        - set(ROOT.glob("conf/experiment/*"))
        - set(ROOT.glob("conf/arm/*"))
    ),
    ids=lambda file: file.stem,
)
def test_every_config_composes(file):
    group, needs = (
        file.parent.name,
        {"pettingzoo": "env.factory=a:b", "none": "data.path=.", "file": "data.path=."},
    )
    config = composed(f"{group}={file.stem}", needs.get(file.stem, "seed=0"))
    assert config[group]["name"] == file.stem


def test_the_command_and_python_have_the_same_defaults():
    for name, learner in {
        "safari": Safari,
        "paper": PaperSafari,
        "bc": Cloning,
        "cql": ConservativeQ,
    }.items():
        assert build_learner(composed(f"algo={name}"), "auto") == learner()
    assert build_learner(composed("algo=coma_o"), "auto") == Online()
    for task in (Navigation, Epidemic, Linear, Fleet):
        built = build_simulator(composed(f"env={task.__name__.lower()}")["env"], "cpu")
        assert (built.n_agents, built.horizon) == (task().n_agents, task().horizon)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algo.bta=1", "algo.bta"),
        ("+algo.bta=1", "no key algo.bta"),
        ("+sed=1", "no key sed"),
        ("algo=papr", "algo/papr"),
        ("data.episodes=many", "'many'"),
        ("data.episodes=0", "at least 1 episode"),
        ("algo.beta=-1", "beta must be 0 or more"),
        ("algo.ridge=0", "ridge must be above 0"),
        ("algo.reward_range=[1,0]", "reward_range"),
        ("algo.horizon=99", "horizon must be from 1 to 8"),
        ("kernel=deep", "kernel must be one of"),
        ("kernel.lengthscale=0", "lengthscale must be above 0"),
        ("kernel._target_=no.Such", "no.Such"),
        ("+kernel.nu=1.5", "no key kernel.nu"),
        ("env.n_agents=0", "n_agents must be at least 1"),
        ("device=tpu", "device must be"),
        ("eval.curve=[21]", "eval.curve"),
        ("env=none", "data.path must be given"),
        ("env=none data.path=missing.npz", "no log at missing.npz"),
        ("env=none data=random", "needs a simulator"),
        ("env=pettingzoo env.factory=zoo:Miners data=expert", "needs a reference controller"),
        ("env=pettingzoo env.factory=zoo:Miners env.kwargs.depth=3", "does not take"),
        ("env=none algo=iac data=random", "needs a simulator"),
        ("algo.schedule=flat", "schedule must be one of"),
        ("seed=[", "seed=["),
    ],
)
def test_mistakes_get_one_line(run, capsys, words, message):
    with pytest.raises(SystemExit) as stop:
        run(f"{SMALL} {words}")
    assert stop.value.code.startswith("error: ")
    assert message in stop.value.code
    assert "\n" not in stop.value.code
    assert not capsys.readouterr().err


def test_the_default_job_fills_its_folder_and_tensorboard(run, capsys):
    metrics = run("data.episodes=30 env.horizon=6 algo.effort=0.01 eval.episodes=4 eval.curve=[10]")
    assert metrics["reference"] == "controller"
    assert "sub-optimality" in capsys.readouterr().out
    assert "effort: 0.01" in Path("run/config.yaml").read_text()
    events = EventAccumulator("run").Reload()
    for name in ("suboptimality", "return", "score"):
        assert [point.step for point in events.Scalars(f"eval/{name}")] == [10, 30]
        assert events.Scalars(f"eval/{name}")[-1].value == pytest.approx(metrics[name])
    for name in ("uncertainty", "bellman_residual", "clipped_share", "effective_dimension"):
        assert [point.step for point in events.Scalars(f"by_step/{name}")] == list(range(6))
    assert len(events.Scalars("training/suboptimality")) >= 1
    assert len(events.Scalars("training/held_out_loss")) > 3
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")
    assert events.Images("policy")[0].encoded_image_string == Path("run/policy.gif").read_bytes()
    with Image.open("run/policy.gif") as film:
        assert film.n_frames == 6


def test_previews_are_shown_and_never_used(run):
    words = "env=linear data.episodes=30 algo.effort=0.01 eval.estimate=false eval.previews="
    assert run(f"{words}0", "a")["return"] == run(f"{words}3", "b")["return"]


def test_the_seed_decides_the_result_and_learners_share_the_log(run):
    first, again, other = (run(f"{SMALL} seed={s}", f"run{i}") for i, s in enumerate((1, 1, 2)))
    assert first["return"] == again["return"] != other["return"]
    cloned = run(f"{SMALL} algo=bc algo.effort=0.01 seed=1")
    assert cloned["behaviour_return"] == first["behaviour_return"]


def test_a_finished_run_is_left_alone(run):
    with pytest.raises(SystemExit, match="kernel must be"):
        run(f"{SMALL} kernel=deep")
    first = run(SMALL)
    before = {file: file.read_bytes() for file in Path("run").rglob("*.*")}
    assert run(SMALL) == first
    with pytest.raises(SystemExit, match="already holds policy"):
        run(f"{SMALL} seed=1")
    assert {file: file.read_bytes() for file in Path("run").rglob("*.*")} == before


def test_a_users_task_kernel_and_logging_policy(run):
    task = "env=pettingzoo env.factory=zoo:Miners env.kwargs.miners=3 data.episodes=40 algo=paper"
    task += " eval.estimate=false"
    assert run(f"{task} kernel._target_=zoo.Cauchy eval.episodes=3", "a")["score"] is None
    assert load_policy("a", kernel=Cauchy).n_actions == 3
    assert run(f"{task} data.policy=zoo:always_first eval.episodes=3", "b")["behaviour_return"] == 0
    assert run(f"{task} data.policy=b eval.episodes=3", "c")["behaviour_return"] == 0


def test_a_kernels_arguments_are_added_keys():
    config = composed("kernel._target_=gpytorch.kernels.MaternKernel", "+kernel.nu=1.5")
    assert build_learner(config, "cpu").kernel.nu == 1.5


def test_a_users_own_file_is_not_overwritten(run):
    Path("config.yaml").write_text("mine")
    with pytest.raises(SystemExit, match=r"already holds config\.yaml"):
        run(SMALL, ".")
    assert Path("config.yaml").read_text() == "mine"


def test_a_log_without_a_simulator(run):
    log = random_log()
    log.save("log.npz")
    metrics = run("env=none data=file data.path=log.npz algo=paper")
    assert metrics["return"] is metrics["score"] is None
    assert metrics["behaviour_return"] == pytest.approx(log.rewards.sum(1).mean().item())
    with pytest.raises(SystemExit, match="use env=none"):
        run("data=file data.path=log.npz", "other")


def test_ongoing_returns_are_per_step(run):
    words = "env=linear data.ongoing=true data.episodes=50 algo.effort=0.01"
    metrics = run(f"{words} eval.previews=0 eval.estimate=false")
    assert 0.1 < metrics["behaviour_return"] < metrics["return"] < 0.25


def test_an_installed_wheel_learns_from_mpe2_and_a_fresh_process_plays(tmp_path):
    def python(*words):
        done = subprocess.run(
            [sys.executable, *words],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-m", "build", "--no-isolation", "--outdir", "dist", str(ROOT))
    wheel = next(tmp_path.glob("dist/*.whl"))
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", str(wheel))
    log = PettingZoo(simple_spread_v4.parallel_env()).collect("random", 20)
    np.savez(
        tmp_path / "log.npz",
        observations=log.observations,
        actions=log.actions,
        rewards=log.rewards,
    )
    words = "-m env=none data.path=log.npz algo=paper eval.estimate=false hydra.sweep.dir=sweep"
    python("site/bin/safari-train", *words.split())
    home, loaded_hydra, played = python(
        "-c",
        "import sys, safari_torch as s; from mpe2 import simple_spread_v4 as m\n"
        "result = s.evaluate(s.load_policy(sys.argv[1]), m.parallel_env(), 2)\n"
        "print(s.__file__, 'hydra' in sys.modules, result['return'], sep='\\n')",
        str(next(tmp_path.glob("sweep/*/policy"))),
    ).splitlines()[-3:]
    assert Path(home).is_relative_to(tmp_path)
    assert loaded_hydra == "False"
    assert -200 < float(played) < 0


def test_help_and_mistakes_are_answered_without_torch(tmp_path):
    lines = [
        "train --help",
        "train algo.betta=1",
        "train data=file data.path=gone",
        "evaluate . env=linear env.n_agnts=3",
        "evaluate . gone.csv",
        "data gone",
        "act . gone out.csv",
        "export gone",
        "report gone",
    ]
    code = f"""
import sys, importlib
for name, *words in map(str.split, {lines}):
    sys.argv = [name, *words]
    try:
        importlib.import_module("safari_torch.cli." + name).main()
    except SystemExit as stop:
        print(stop)
print("torch" in sys.modules)
"""
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "kernel: deep, laplace" in shown
    assert "n_agents: 15" in shown
    assert shown.count("error: ") == len(lines) - 1
    assert shown.endswith("False\n")


def test_a_missing_plug_in_names_its_extra():
    error = MissingConfigException("Could not find it", "hydra/launcher/joblib")
    assert 'pip install "safari-torch[joblib]"' in train.one_line(error)
