"""Sweeps, their reports, and the experiments' small presets."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from filelock import FileLock

from safari_torch.cli.train import config_folder
from safari_torch.runtime.identity import identity

from commands import command

QUICK = "env=linear env.horizon=2 algo=paper eval.episodes=3 eval.picture=false eval.estimate=false"
EXPERIMENTS = {"figure1": 4, "figure2": 8, "figure3": 3, "episodes": 2, "spectra": 4}
EXPERIMENTS |= {"horizon": 2, "agents": 4, "pessimism": 6}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sweep(words):
    command("train", "-m", *words.split(), "hydra.sweep.dir=sweep")
    return {file: file.stat().st_mtime_ns for file in Path("sweep").glob("*/metrics.json")}


def report():
    command("report", "sweep")
    return list(csv.DictReader(Path("sweep/report.csv").read_text().splitlines()))


def test_every_experiment_is_tried():
    assert {file.stem for file in config_folder().glob("experiment/*.yaml")} == {*EXPERIMENTS}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_small_presets_run_and_are_drawn(name):
    assert len(sweep(f"experiment={name} small=true")) == EXPERIMENTS[name]
    assert all(np.isfinite(float(row["mean"])) for row in report())
    assert Path("sweep/report_figure.png").read_bytes().startswith(b"\x89PNG")
    if name == "figure2":  # COMA, COMA-O and IAC are each trained once.
        assert len(list(Path("runs/cache").glob("*/policy.json"))) == 3


def test_widening_runs_only_what_is_missing_and_a_failure_loses_nothing(capsys):
    first = sweep(f"{QUICK} data.episodes=10 seed=0,1")
    with pytest.raises(SystemExit, match="at least 1 episode"):
        sweep(f"{QUICK} data.episodes=0,10,20 seed=0,1")
    every = {file: file.stat().st_mtime_ns for file in Path("sweep").glob("*/metrics.json")}
    assert len(every) == 4
    assert first.items() <= every.items()
    assert [row["data.episodes"] for row in report()] == ["10", "20"]
    assert capsys.readouterr().out.count("data.episodes=0 seed=0: a log needs") == 1


def test_the_reports_statistics_worked_out_on_paper():
    scores = {"bc": [0, 1, 3, 100], "=cql": [2, 3, 5, 102]}
    for name, values in scores.items():
        for seed, score in enumerate(values):
            job = Path(f"sweep/{name}{seed}")
            job.mkdir(parents=True)
            settings = {"algo": {"name": name, "alpha": len(name)}, "seed": seed}
            (job / "config.yaml").write_text(yaml.safe_dump(settings))
            (job / "metrics.json").write_text(json.dumps({"score": score}))
    first, second = report()
    assert (first["algo.name"], "algo.alpha" in first) == ("'=cql", False)
    figures = [float(second[key]) for key in ("mean", "iqm", "difference_low", "difference_high")]
    assert figures == [26, 2, -2, -2]
    assert 0 < float(second["low"]) < 3 < 50 < float(second["high"]) < 100


def test_a_jobs_identity_follows_its_data_and_the_users_code(monkeypatch):
    monkeypatch.syspath_prepend(".")
    config, seen = {"env": {"factory": "my_task:make"}, "data": {"path": "log.csv"}}, set()
    for code, rows in ("aa", "ab", "bb", "aa"):
        Path("my_task.py").write_text(code)
        Path("log.csv").write_text(rows)
        monkeypatch.syspath_prepend(Path.cwd())
        seen.add(identity(config))
    assert len(seen) == 3


def test_a_second_process_is_refused():
    with FileLock("run/.lock"), pytest.raises(SystemExit, match="another process"):
        command("train", *QUICK.split(), "data.episodes=5", "hydra.run.dir=run")
    assert not Path("run/config.yaml").exists()


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_parallel_jobs_share_one_cached_log(launcher):
    found = sweep(f"{QUICK} data.episodes=10 algo.beta=0,1 hydra/launcher={launcher}")
    assert len({json.loads(file.read_text())["behaviour_return"] for file in found}) == 1
    assert (len(found), len(list(Path("runs/cache").glob("*.npz")))) == (2, 1)


def test_optuna_maximises_the_objective():
    words = f"{QUICK} data.episodes=20 algo.beta=interval(0,3)"
    words += " hydra/sweeper=tune hydra.sweeper.n_trials=3"
    with pytest.raises(SystemExit, match="no estimate to tune"):
        sweep(words)
    returns = [
        json.loads(file.read_text())["return"] for file in sweep(f"{words} objective=return")
    ]
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"]
    assert (len(returns), best) == (3, max(returns))
