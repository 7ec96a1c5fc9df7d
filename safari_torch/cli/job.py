"""One job: get a log, fit a policy, evaluate it, and fill the run folder."""

import json
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from safari_torch.cli.build import Config, build_learner, build_log, build_simulator, matched
from safari_torch.errors import require
from safari_torch.evaluation.estimate import cross_fit
from safari_torch.evaluation.simulate import Evaluation, Evaluator
from safari_torch.files import write_text
from safari_torch.learners.settings import resolve_device, resolve_horizon
from safari_torch.reporting.board import Board, progress
from safari_torch.reporting.comparison import compare
from safari_torch.reporting.overview import aligned, reading
from safari_torch.reporting.summary import log_metrics, summary
from safari_torch.storage import RUN_SUBFOLDER

PREVIEW_AGENTS = 500
OUTPUTS = (
    RUN_SUBFOLDER,
    "metrics.json",
    "comparison.json",
    "config.yaml",
    "policy.gif",
    "policy.png",
)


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
    print(aligned(reading(log)), flush=True)
    horizon = resolve_horizon(log, learner.horizon)
    require(
        all(1 <= count <= len(log) for count in wanted["curve"]),
        f"eval.curve takes episode counts from 1 to {len(log)}, not {wanted['curve']}",
    )
    evaluator = previewer = None
    if simulator is not None:
        log = matched(log, simulator)
        simulator = simulator.cut_to(horizon)
        evaluator = Evaluator(simulator, wanted["episodes"], seed)
        few = max(2, PREVIEW_AGENTS // log.n_agents)
        previewer = Evaluator(simulator, min(few, wanted["episodes"]), seed)
    write_text(folder / "config.yaml", OmegaConf.to_yaml(config))

    with Board(folder, previewer, wanted["previews"]) as board:
        began = time.perf_counter()
        policy = learner.fit(log, board)
        fit_seconds = time.perf_counter() - began - board.preview_seconds
        policy.save(folder / RUN_SUBFOLDER)
        found = cross_fit(learner, log, policy, board) if wanted["estimate"] else None
        result = Evaluation(*[None] * len(fields(Evaluation)))  # type: ignore[arg-type]
        if evaluator is not None:
            for count in board.track(sorted(set(wanted["curve"]) - {len(log)}), "learning curve"):
                board.evaluation(evaluator(learner.fit(log[:count])).metrics(), count)
            result = evaluator(policy)
        metrics = {
            "fit_seconds": fit_seconds,
            **log_metrics(log, horizon, found),
            **result.metrics(),
            "chosen": board.chosen,
        }
        write_text(folder / "comparison.json", json.dumps(compare(policy, log)))
        write_text(folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")
        board.finish(config, metrics, len(log))
        if wanted["picture"]:
            board.picture(policy, simulator, log, seed)
    print(summary(metrics, ("run folder", str(folder))))
    return metrics


def _check_free(folder: Path) -> None:
    # A config beside TensorBoard events is ours, from a run that stopped before its policy.
    ours = {"config.yaml"} if any(folder.glob("events.out.tfevents.*")) else set()
    for name in OUTPUTS:
        require(
            name in ours or not (folder / name).exists(),
            f"{folder} already holds {name}; choose another hydra.run.dir",
        )
