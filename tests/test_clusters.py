"""What clusters, launchers and consoles really do."""

import ast
import gc
import io
import json
import re
import sys
import tomllib
import warnings
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment

from safari_torch import Safari, SafariError
from safari_torch.cli.resources import take_share
from safari_torch.cli.resumable import ResumableBoard
from safari_torch.envs import Navigation
from safari_torch.learners.training.snapshots import restore, snapshot
from safari_torch.reporting.board import Board
from safari_torch.runtime import memory
from safari_torch.runtime.devices import resolve_device
from safari_torch.runtime.pool import ALONE

from commands import command
from toys import seeded

ROOT = Path(__file__).parents[1]
TUNE = "-m env=linear env.horizon=2 algo=paper eval.episodes=3 eval.picture=false data.episodes=5"
TUNE += " hydra/sweeper=tune hydra.sweep.dir=sweep"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_resumed_fit_keeps_what_it_had_decided(tmp_path):
    """Another seed stands for another device, as it would decide all else otherwise."""
    log, policies = Navigation(6, 4).collect("medium", 30), []
    for seed in (0, 1):
        with ResumableBoard(tmp_path, None, 0, 30, ALONE) as board:
            policies.append(Safari(effort=1e-4, seed=seed).fit(log, board).representation)
    for part in ("encoder", "trunk"):
        first, second = (getattr(policy, part).state_dict() for policy in policies)
        torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_another_devices_generator_is_seeded_afresh():
    saved, generator = snapshot({}, seeded(), 7), seeded()
    saved["generator"] = torch.zeros(16, dtype=torch.uint8)  # As CUDA stores one
    assert restore(saved, {}, generator) == [7]
    assert generator.initial_seed() != 0


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("4:memory:/docker/outside", "memory/memory.limit_in_bytes"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's limits")
def test_a_limit_on_any_group_above_the_job_counts(line, file, tmp_path, monkeypatch):
    for name, text in {"own": f"5:cpu:/a\n{line}", "slurm/memory.max": "max", file: "1000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.spare_bytes() == 0


def test_devices_that_cannot_work_say_why(monkeypatch):
    with pytest.raises(SafariError, match="lack the float64"):
        resolve_device("mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(SafariError, match="finds only 2"):
        resolve_device("cuda:2")
    config = {"threads": 1, "device": "auto"}
    assert take_share(config, 3, False) == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(SafariError, match="use --nproc-per-node 2"):
        take_share(config, 0, False)


def test_local_jobs_see_the_commands_gpus(monkeypatch):
    spy = (
        "import os, pathlib\npathlib.Path('seen').write_text(os.environ['CUDA_VISIBLE_DEVICES'])\n"
    )
    Path("spy.py").write_text(f"{spy}def act(states, step): return (states[..., 0] > 0).long()")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    words = TUNE.replace("hydra/sweeper=tune", "hydra/launcher=submitit_local device=cpu")
    command("train", *words.split(), "data.policy=spy:act")
    assert Path("seen").read_text() == "2,3"


def test_a_study_outlives_a_failed_trial_and_never_names_a_false_winner():
    words = [*TUNE.split(), "hydra.sweeper.n_trials=6"]
    command("train", *words, "objective=return", "algo.beta=choice(-1,1)")
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert (best["best_params"], len(list(Path("sweep").glob("*/error.txt")))) == (
        {"algo.beta": 1},
        1,
    )
    with pytest.raises(SystemExit, match="no trial gave its objective"):
        command("train", *words, "algo.beta=choice(0,1)", "hydra.sweep.dir=small", "env.n_agents=2")
    assert not Path("small/optimization_results.yaml").exists()


def test_sweepers_that_share_a_storage_draw_their_own_values():
    words = [*TUNE.split(), "objective=return", "algo.beta=interval(0,3)"]
    words += ["hydra.sweeper.n_trials=1", "hydra.sweeper.storage=sqlite:///study.db"]
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        for name in "ab":
            command("train", *words, f"hydra.sweeper.study_name={name}")
        gc.collect()  # Optuna leaves its database open.
    assert len(list(Path("sweep").glob("*/metrics.json"))) == 2


def test_the_hparams_tab_has_every_runs_columns():
    for name in "ab":
        with Board(Path(name), None, 0) as board:
            board.finish({name: 1}, {"estimate": None, f"{name}_score": 1.0}, 1)
    runs = plugin_event_multiplexer.EventMultiplexer({name: name for name in "ab"}).Reload()
    source = base_plugin.TBContext(data_provider=data_provider.MultiplexerDataProvider(runs, "."))
    request = api_pb2.GetExperimentRequest(include_metrics=True)
    found = get_experiment.Handler(RequestContext(), backend_context.Context(source), "", request)
    found = found.run()
    assert {"a", "b"} <= {column.name for column in found.hparam_infos}
    assert {column.name.tag for column in found.metric_infos} == {"eval/a_score", "eval/b_score"}


def test_a_cp1252_console_gets_escapes(monkeypatch):
    Path("log.csv").write_text("step,agent,Γ,action,reward\n0,a,1,送,2\n", encoding="utf-8")
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    command("data", "log.csv")
    assert b"\\u0393" in console.buffer.getvalue()
    console.reconfigure(errors="strict")
    command("train", "env=none", "data.path=log.csv", "algo=bc", "hydra.run.dir=run")
    assert json.loads(Path("run/metrics.json").read_text())["behaviour_return"] == 2


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {k: v for k, v in project["optional-dependencies"].items() if k not in ("dev", "exam")}
    lines = [*project["dependencies"], *(line for extra in extras.values() for line in extra)]
    declared, imported = {re.match(r"[\w-]+", line)[0].lower() for line in lines}, set()
    for file in (ROOT / "safari_torch").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", node.names[0].name)
                imported.add(module.partition(".")[0])
    owners = packages_distributions()
    for name in imported - sys.stdlib_module_names - {"safari_torch"}:
        assert declared & {owner.lower() for owner in owners[name]}, name
