"""One job: get a log, fit a policy, evaluate it, and fill the run folder."""

import json
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from safari_torch.cli.build import Config, build_learner, build_log, build_simulator
from safari_torch.data.trajectories import Trajectories
from safari_torch.envs import Simulator
from safari_torch.errors import require
from safari_torch.evaluation.simulate import Evaluation, Evaluator
from safari_torch.files import write_text
from safari_torch.learners.settings import resolve_device, resolve_horizon
from safari_torch.reporting.board import Board, progress
from safari_torch.storage import RUN_SUBFOLDER

PREVIEW_AGENTS = 500
OUTPUTS = (RUN_SUBFOLDER, "metrics.json", "config.yaml", "policy.gif", "policy.png")


def run_job(config: Config, folder: Path) -> dict[str, Any]:
    """Run the job that `config` describes, and return what it writes to `metrics.json`."""
    _check_free(folder)
    seed, wanted, device = config["seed"], config["eval"], resolve_device(config["device"])
    require(wanted["previews"] >= 0, f"eval.previews must be 0 or more, not {wanted['previews']}")
    learner, simulator = build_learner(config, device), build_simulator(config["env"], device)
    require(simulator is not None or not wanted["curve"], "eval.curve needs a simulator")
    if simulator is not None:
        simulator.track = progress
    log = build_log(config["data"], simulator, seed)
    horizon = resolve_horizon(log, learner.horizon)
    require(
        all(1 <= count <= len(log) for count in wanted["curve"]),
        f"eval.curve takes episode counts from 1 to {len(log)}, not {wanted['curve']}",
    )
    evaluator = previewer = None
    if simulator is not None:
        log = _matched(log, simulator)
        simulator = simulator.cut_to(horizon)
        evaluator = Evaluator(simulator, wanted["episodes"], seed)
        few = max(2, PREVIEW_AGENTS // log.n_agents)
        previewer = Evaluator(simulator, min(few, wanted["episodes"]), seed)
    print(f"log: {log}", flush=True)
    write_text(folder / "config.yaml", OmegaConf.to_yaml(config))

    with Board(folder, previewer, wanted["previews"]) as board:
        began = time.perf_counter()
        policy = learner.fit(log, board)
        fit_seconds = time.perf_counter() - began - board.preview_seconds
        policy.save(folder / RUN_SUBFOLDER)
        result = Evaluation(*[None] * len(fields(Evaluation)))  # type: ignore[arg-type]
        if evaluator is not None:
            for count in board.track(sorted(set(wanted["curve"]) - {len(log)}), "learning curve"):
                board.evaluation(evaluator(learner.fit(log[:count])).metrics(), count)
            result = evaluator(policy)
        metrics = {
            "fit_seconds": fit_seconds,
            "behaviour_return": float(log.returns(horizon)[log.active.any(1)].mean()),
            **result.metrics(),
            "estimate": None,
            "chosen": board.chosen,
        }
        write_text(folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")
        board.finish(config, metrics, len(log))
        if wanted["picture"]:
            board.picture(policy, simulator, log, seed)
    print(_summary(metrics, folder))
    return metrics


def _check_free(folder: Path) -> None:
    # A config beside TensorBoard events is ours, from a run that stopped before its policy.
    ours = {"config.yaml"} if any(folder.glob("events.out.tfevents.*")) else set()
    for name in OUTPUTS:
        require(
            name in ours or not (folder / name).exists(),
            f"{folder} already holds {name}; choose another hydra.run.dir",
        )


def _matched(log: Trajectories, simulator: Simulator) -> Trajectories:
    """The log with the simulator's number of actions, as it may never show the last ones."""
    require(
        log.n_features == simulator.n_features and log.n_actions <= simulator.n_actions,
        f"the log has {log.n_features} features and {log.n_actions} actions, but the task has "
        f"{simulator.n_features} and {simulator.n_actions}; without a simulator, use env=none",
    )
    if log.n_actions == simulator.n_actions:
        return log
    require(bool(log.legal.all()), f"legal must cover the task's {simulator.n_actions} actions")
    arrays = {name: array for name, array in log.arrays().items() if name != "legal"}
    return Trajectories(**arrays, n_actions=simulator.n_actions, ongoing=log.ongoing)


def _summary(metrics: dict[str, Any], folder: Path) -> str:
    chosen = ", ".join(f"{name} {value:.3g}" for name, value in metrics["chosen"].items())
    rows = {
        "fitted in": f"{metrics['fit_seconds']:.1f} s",
        "chose": chosen,
        "log's return": f"{metrics['behaviour_return']:.4g}",
    }
    if metrics["return"] is not None:
        error = f" ± {metrics['return_stderr']:.2g}" if metrics["return_stderr"] else ""
        rows["return"] = f"{metrics['return']:.4g}{error}"
    if metrics["reference"] is not None:
        rows["sub-optimality"] = f"{metrics['suboptimality']:.4g} ({metrics['reference']})"
    if metrics["score"] is not None:
        rows["score"] = f"{metrics['score']:.1f} (0 is random, 100 the reference)"
    rows["run folder"] = str(folder)
    return "\n".join(f"{name:<15} {text}" for name, text in rows.items() if text)
