"""One job: get a log, fit a policy, evaluate it, and fill the run folder."""

import json
import time
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from safari_torch.baselines.online.learners import Online
from safari_torch.cli.build import (
    Config,
    build_learner,
    build_log,
    build_simulator,
    matched,
    resized,
)
from safari_torch.cli.cache import logged, trained
from safari_torch.cli.conclusions import conclude
from safari_torch.cli.resumable import Assistant, ResumableBoard
from safari_torch.data.trajectories import Trajectories
from safari_torch.envs.task import Task
from safari_torch.evaluation.estimate import judge
from safari_torch.evaluation.simulate import Evaluation, Evaluator
from safari_torch.evaluation.theory.instruments import measure
from safari_torch.learners.paper import PaperSafari, check_episodes
from safari_torch.learners.protocol import Learner
from safari_torch.learners.safari.affording import most_bytes_per_move
from safari_torch.learners.safari.capacity import check_budget
from safari_torch.learners.safari.learner import Safari
from safari_torch.learners.settings import is_open_ended, resolve_horizon
from safari_torch.policies.policy import Policy
from safari_torch.policies.saving import store_verdict
from safari_torch.reporting.board import Board, progress
from safari_torch.reporting.overview import reading
from safari_torch.reporting.text import aligned
from safari_torch.runtime.errors import SettingError, require
from safari_torch.runtime.files import RUN_SUBFOLDER, write_text
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.pool import Pool
from safari_torch.runtime.runs import PENDING

PREVIEW_AGENTS = 600


class Job:
    """Checks the config and gets the log, before anything is written."""

    def __init__(self, config: Config, device: torch.device, pool: Pool, sweeping: bool) -> None:
        self.config, self.seed, self.wanted = config, config["seed"], config["eval"]
        wanted, self.device, self.pool, self.sweeping = self.wanted, device, pool, sweeping
        require(
            pool.size == 1 or config["algo"]["name"] in ("safari", "bc", "cql", "td3bc"),
            f"algo={config['algo']['name']} runs in one process; start it without torchrun",
        )
        require(
            wanted["previews"] >= 0, f"eval.previews must be 0 or more, not {wanted['previews']}"
        )
        self.learner = build_learner(config, self.device)
        self.simulator = build_simulator(config["env"], self.device)
        require(self.simulator is not None or not wanted["curve"], "eval.curve needs a simulator")
        self._check_sizes()
        self.log: Trajectories | None = None
        if isinstance(self.learner, Online):
            require(not wanted["curve"], "eval.curve needs a log, and an online learner has none")
        else:
            self._get_log(self.learner.horizon)
        self.evaluator = self.previewer = None
        if self.simulator is not None:
            agents = self.log.n_agents if self.log else config["env"].get("n_agents", 1)
            few = min(max(2, PREVIEW_AGENTS // agents), wanted["episodes"])
            self.evaluator, self.previewer = (
                Evaluator(self.simulator, count, self.seed, wanted["vote"])
                for count in (wanted["episodes"], few)
            )

    def run(self, folder: Path) -> dict[str, Any]:
        """Fill `folder`, and return what goes into `metrics.json`, which is written last."""
        log, wanted = self.log, self.wanted
        write_text(
            folder / "config.yaml", yaml.safe_dump(self.config, allow_unicode=True, sort_keys=False)
        )
        period = self.config["checkpoint_seconds"]
        with ResumableBoard(folder, self.previewer, wanted["previews"], period, self.pool) as board:
            began = time.perf_counter()
            policy = self._fit(board)
            fit_seconds = (
                time.perf_counter() - began - board.preview_seconds + board.earlier_seconds
            )
            policy.verdict = PENDING if log is not None and wanted["estimate"] else None
            policy.save(folder / RUN_SUBFOLDER, overwrite=True)
            metrics: dict[str, Any] = {
                "fit_seconds": fit_seconds,
                "behaviour_return": None,
                "estimate": None,
            }
            metrics |= self._evaluate(policy, board) | {
                "chosen": board.chosen,
                "notes": board.notes,
                "curve": board.curve,
            }
            if log is not None:
                judgement = None
                if wanted["estimate"]:
                    judgement = judge(self.learner, log, policy, board, wanted["known_before"])
                    found = judgement.estimate
                    verdict = {"verdict": found.verdict, "reason": found.reason}
                    store_verdict(folder / RUN_SUBFOLDER, verdict)
                metrics |= conclude(folder, policy, log, judgement)
                if wanted["theory"]:
                    metrics["theory"] = measure(policy, log, self.simulator, self.seed)
            board.finish(self.config, metrics, len(log or ()))
            if wanted["picture"]:
                board.picture(policy, self.simulator, log, self.seed)
        write_text(folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")
        return metrics

    def close(self) -> None:
        if self.simulator is not None:
            self.simulator.close()

    def assist(self) -> None:
        """Take part in the fit that another process runs and records."""
        self._fit(Assistant(self.pool))

    def _check_sizes(self) -> None:
        """Refuse a job that cannot fit before its log is generated, which may take long."""
        task, data = self.simulator, self.config["data"]
        if not isinstance(task, Task):
            return
        if data["name"] != "file" and not isinstance(self.learner, Online):
            if isinstance(self.learner, PaperSafari):
                horizon, values = (
                    max(1, self.learner.horizon or task.horizon),
                    task.n_agents * task.n_features,
                )
                agreement = 1.0 if task.space else 1 / task.n_actions
                check_episodes(data["episodes"], horizon, agreement, values, self.device)
            task.check_size(
                data["episodes"],
                "data.episodes",
                most_bytes_per_move(task.n_features, task.n_actions),
            )
        task.check_size(self.wanted["episodes"], "eval.episodes")

    def _get_log(self, horizon: int | None) -> None:
        if self.simulator is not None:
            self.simulator.track = progress
        collect, curve = partial(build_log, self.config, self.simulator), self.wanted["curve"]
        shared = self.sweeping and self.config["data"]["name"] != "file"
        log = logged(collect, self.config, self.device.type) if shared else collect()
        if self.pool.rank == 0:
            print(aligned(reading(log)), flush=True)
        steps = resolve_horizon(log, horizon)
        horizon = None if is_open_ended(log, horizon) else steps
        require(
            all(1 <= count <= len(log) for count in curve),
            f"eval.curve takes episode counts from 1 to {len(log)}, not {curve}",
        )
        if self.simulator is not None:
            log, self.simulator = matched(log, self.simulator), self.simulator.cut_to(horizon)
        if isinstance(self.learner, Safari):
            check_budget(self.learner.limits(log), log)
        self.log = log

    def _fit(self, board: Monitor) -> Policy:
        if not isinstance(self.learner, Online):
            assert self.log is not None
            offline: Learner[Trajectories] = self.learner
            return offline.fit(self.log, board)
        algo = self.config["algo"]
        task = resized(self.config["env"], algo["trained_agents"], self.device)
        if task is None:
            raise SettingError(f"algo={algo['name']} learns by playing, so it needs a simulator")
        return trained(self.learner, task, self.config, board, algo["pretrained"])

    def _evaluate(self, policy: Policy, board: Board) -> dict[str, Any]:
        if self.evaluator is None:
            return Evaluation(*[None] * len(fields(Evaluation))).metrics()  # type: ignore[arg-type]
        counts = sorted(set(self.wanted["curve"]) - {len(self.log or ())})
        for count in board.track(counts, "learning curve"):
            assert self.log is not None and not isinstance(self.learner, Online)  # noqa: PT018
            board.evaluation(self.evaluator(self.learner.fit(self.log[:count])).metrics(), count)
        yardsticks = self.evaluator.yardsticks(per_step=policy.horizon is None)
        return self.evaluator(policy).metrics() | {"yardsticks": yardsticks}
