"""`safari-eval`: judge a saved policy on a simulator, or on another log."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from safari_torch.cli import words
from safari_torch.cli.runs import open_policy
from safari_torch.cli.schema import ENVS, SCHEMAS, EvalConfig, LoggedConfig
from safari_torch.runtime.errors import SettingError, require
from safari_torch.runtime.runs import read_json, run_folder

EXAMPLES = (
    "Examples: safari-eval RUN new_log.csv; safari-eval RUN env.n_agents=100; "
    "safari-eval RUN env=epidemic data=random eval.episodes=20 seed=1"
)


@words.command
def main() -> None:
    parser = argparse.ArgumentParser(
        "safari-eval", description="Evaluate a saved policy.", epilog=EXAMPLES
    )
    words.add_policy_arguments(parser)
    words.add_budget_arguments(parser)
    parser.add_argument("log", nargs="?", help="another log; the same as data.path=LOG")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments, settings = words.parse(parser)
    words.check_exists(arguments.run)
    if arguments.log:
        settings["data.path"] = arguments.log
    request = _request(arguments.run, settings)

    from safari_torch.reporting.summary import summary  # This loads torch, which takes seconds.

    metrics = _evaluate(arguments, request)
    print(json.dumps(metrics, indent=2) if arguments.json else summary(metrics))


class _Request(NamedTuple):
    seed: int
    episodes: int
    known_before: list[str]
    device: str
    env: dict[str, Any]
    path: str | None
    data: dict[str, Any]  # How to read `path`, or else the log to generate, if any


def _request(run: Path, settings: dict[str, Any]) -> _Request:
    file = run_folder(run) / "config.yaml"
    trained = yaml.safe_load(file.read_bytes()) if file.exists() else {}
    seed = _whole("seed", settings.pop("seed", trained.get("seed", 0)))
    episodes = _whole("eval.episodes", settings.pop("eval.episodes", EvalConfig.episodes))
    known = settings.pop("eval.known_before", trained.get("eval", {}).get("known_before", []))
    require(isinstance(known, list), "eval.known_before takes a list, such as [price,stock]")
    device = settings.pop("device", "auto")
    kind, path, data = settings.pop("data", "file"), settings.pop("data.path", None), {}
    env = _take("env", settings, trained.get("env", {"name": "none"}) if path is None else None)
    if (
        path is None
        and env["name"] == "none"
        and trained.get("env", {}).get("name") == "pettingzoo"
    ):
        print(
            "To play the run's own task, give env=pettingzoo env.factory=... again.",
            file=sys.stderr,
        )
    if path is not None:
        data = words.reader_options(settings)
        words.check_exists(Path(path))
    elif kind != "file":
        require(kind != "coma", "safari-eval takes data=random, medium, expert or mixed")
        ongoing = {} if "data.ongoing" in settings else {"ongoing": None}
        # Another seed than the run's, whose log the policy was fitted on.
        data = _checked("data", LoggedConfig, {"name": kind, "seed": seed + 1}, settings) | ongoing
    require(path is not None or not settings, f"there is no key {next(iter(settings), '')}")
    return _Request(seed, episodes, known, device, env, path, data)


def _evaluate(arguments: argparse.Namespace, request: _Request) -> dict[str, Any]:
    from safari_torch.cli.build import build_log, build_simulator, check_fits
    from safari_torch.data.load import load_trajectories
    from safari_torch.evaluation.estimate import FittedLogError, estimate
    from safari_torch.evaluation.simulate import evaluate
    from safari_torch.reporting.summary import log_metrics

    seed, episodes, known_before, device, env, path, data = request
    policy = open_policy(arguments, device)
    simulator, log = build_simulator(env, policy.device), None
    stored = read_json(arguments.run, "metrics.json")
    if arguments.budget or arguments.spend is not None:  # Its estimate was for another budget.
        stored = {}
    options = data | {"ongoing": policy.horizon is None} if data.get("ongoing") is None else data
    if path is not None:
        log = load_trajectories(Path(path), like=policy.labels, **options)
    elif data:
        log = build_log({"data": options}, simulator)
    require(bool(log or simulator or stored), "give a log, or a simulator such as env=navigation")
    metrics = {key: stored.get(key) for key in ("behaviour_return", "estimate", "totals")}
    metrics["judged_on"] = "the run's own log, by cross-fitting" if metrics["estimate"] else None
    if log is not None:
        try:
            found = estimate(policy, log, seed, known_before)
            metrics = {
                **log_metrics(log, policy.horizon, found),
                "judged_on": path or f"data={data['name']}",
            }
        except FittedLogError:
            if not metrics["estimate"]:
                raise
    if simulator is not None:
        check_fits("policy", policy.n_features, policy.labels, simulator)
        metrics |= evaluate(policy, simulator, episodes, seed).metrics()
        simulator.close()
    return metrics


def _take(group: str, settings: dict[str, Any], trained: dict[str, Any] | None) -> dict[str, Any]:
    """The run's simulator or a named one, with the words that change it."""
    base = trained or {"name": "none"}
    name = settings.pop(group, None)
    # A stored config names code to import, which only the user's own words may do.
    if name is not None or base["name"] == "pettingzoo":
        base = base if name == base["name"] else {"name": name or "none"}
    require(base["name"] in ENVS, f"env must be one of {', '.join(ENVS)}")
    base = {key: value for key, value in base.items() if key != "factory"}
    return _checked(group, SCHEMAS[base["name"]], base, settings)


def _checked(group: str, schema: Any, base: dict[str, Any], settings: dict[str, Any]) -> Any:
    keys = [key for key in settings if key.startswith(f"{group}.")]
    changes = [f"{key.removeprefix(f'{group}.')}={settings.pop(key)}" for key in keys]
    try:
        merged = OmegaConf.merge(
            OmegaConf.structured(schema), base, OmegaConf.from_dotlist(changes)
        )
        return OmegaConf.to_container(merged, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise SettingError(f"{group}: {str(error).splitlines()[0]}") from error


def _whole(key: str, value: Any) -> int:
    require(str(value).isdecimal(), f"{key} must be a whole number, not {value!r}")
    return int(value)
