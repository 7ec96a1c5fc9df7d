"""`safari-train`: compose a config with Hydra, and turn a user's mistakes into one line."""

import json
import math
import os
import re
import sys
import traceback
from contextlib import closing, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from safari_torch.cli.folder import check_outside_runs, claimed, earlier_config, finished
from safari_torch.cli.schema import register
from safari_torch.cli.words import read_value, tolerant_output
from safari_torch.runtime.errors import LogError, SafariError, missing_extra, require
from safari_torch.runtime.files import FAILURE, write_text
from safari_torch.runtime.identity import INCIDENTAL, identity, named_code

# Keys that take any name below them, which Hydra would otherwise want a plus sign for.
OPEN_KEYS = ("env.kwargs.",)
# Keys whose values are names, which may hold brackets or letters that Hydra wants quoted.
NAME_KEYS = ("data.columns.", "data.sheet", "eval.known_before")
TEXT_KEYS = (
    *NAME_KEYS,
    "data.path",
    "data.links",
    "data.date_format",
    "hydra.run.dir",
    "hydra.sweep.dir",
)
BY_ACTION_KEYS = ("algo.budget", "algo.prices")
GPUS, GIVEN_GPUS = "CUDA_VISIBLE_DEVICES", "SAFARI_GIVEN_GPUS"
HELP = {"-h", "--help"}
PLUG_INS = {
    "hydra/launcher/joblib": ("hydra-joblib-launcher", "joblib"),
    "hydra/launcher/submitit_local": ("hydra-submitit-launcher", "slurm"),
    "hydra/launcher/submitit_slurm": ("hydra-submitit-launcher", "slurm"),
    "hydra/sweeper/optuna": ("hydra-optuna-sweeper", "optuna"),
}
OBJECTIVES = ("estimate", "return", "score")
MISTAKES = (SafariError, HydraException, OmegaConfBaseException, OSError)


def config_folder() -> Path:
    """`conf/` lies inside an installed package, and beside the package in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def main() -> None:
    register()
    # Hydra then raises its errors, instead of printing them with tracebacks.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    os.environ[GIVEN_GPUS] = json.dumps(os.environ.get(GPUS))
    tolerant_output()
    sys.argv[1:] = map(respelled, sys.argv[1:])
    if HELP & set(sys.argv):
        print(_help())
        sys.argv[1:] = [word for word in sys.argv[1:] if word not in HELP] + ["--cfg", "job"]
    # Users' tasks, kernels and logging policies are imported from where the command was typed.
    sys.path.append(str(Path.cwd()))
    try:
        hydra.main(str(config_folder()), "config")(_run)()
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        sys.exit(1)
    except MISTAKES as error:
        sys.exit(f"error: {one_line(error)}")
    except ValueError as error:
        # Optuna has no class of its own for a study without a finished trial.
        if not any(x.name == "best_trial" for x in traceback.extract_tb(error.__traceback__)):
            raise
        sys.exit(
            f"error: no trial gave its objective; each one's {FAILURE} or metrics.json says why"
        )


def _help() -> str:
    """What comes before the config. Hydra's own listing of the groups takes over a second."""
    groups = sorted(
        path for path in config_folder().iterdir() if path.is_dir() and path.name != "hydra"
    )
    choices = (
        f"  {group.name}: {', '.join(sorted(f.stem for f in group.glob('*.yaml')))}"
        for group in groups
    )
    return "\n".join(
        [
            "safari-train: learn a policy for a population of agents from a log.",
            "Example: safari-train env=none data=file data.path=log.npz",
            "Sweep with -m, and see --hydra-help for Hydra's other flags.",
            "\nChoose with group=choice:",
            *choices,
            "\nSet any of these with key.subkey=value:",
        ]
    )


def respelled(word: str) -> str:
    """An override as Hydra wants it, from how people type names and paths."""
    if word.startswith(OPEN_KEYS):
        return f"++{word}"
    key, _, text = word.partition("=")
    if key.lstrip("+") in BY_ACTION_KEYS and text != "null" and "},{" not in text:
        # Hydra's keys cannot hold every label, so the pairs go as text.
        return f"{key}={QuotedString(text.replace('${', r'\${'), Quote.single).with_quotes()}"
    if key == "data.columns" and not text.startswith("{"):
        key = "data.columns.file"
    if (
        not key.startswith(TEXT_KEYS)
        or text == "null"
        or (key != "data.columns.legal" and text[:1] == "{")
    ):
        return word
    sweeping = {"-m", "--multirun"} & set(sys.argv)
    is_name = key.startswith(NAME_KEYS) and key != "data.columns.file"
    if is_name:  # OmegaConf would expand `${...}`. It halves the backslashes before one.
        text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
        word = f"{key}={text}"
    if not key.startswith("data.columns."):
        with suppress(HydraException):  # A sweep over paths, or one that needs no help
            (parsed,) = OverridesParser.create().parse_overrides([word])
            if (sweeping or not parsed.is_sweep_override()) and "${" not in text * is_name:
                return word

    def quoted(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{name}:{quoted(item)}" for name, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(quoted, value))}]"
        return QuotedString(value, Quote.single).with_quotes()

    if sweeping and re.search(r"\],\[|^[^[{'\"].*,", text):
        return word
    return f"{key}={quoted(read_value(text))}"


def one_line(error: BaseException) -> str:
    """The error and its cause, without Hydra's and OmegaConf's accounts of their internals."""
    missing = error.missing_cfg_file if isinstance(error, MissingConfigException) else None
    if missing in PLUG_INS:
        error = missing_extra(*PLUG_INS[missing])
    text: str = str(error)
    if isinstance(error, OverrideParseException):
        text = f"cannot read {error.override!s}: {text}"
    if not isinstance(error, SafariError):
        if isinstance(error.__cause__, OmegaConfBaseException):
            text = f"{text.splitlines()[0].rstrip('.')}: {error.__cause__}"
        text = re.split(r"\n\s*(?:full_key:|Config search path:|See https)|, set env var", text)[0]
    return " ".join(text.split())


def checked(config: DictConfig) -> dict[str, Any]:
    """The resolved config as plain data, once nothing is missing or unknown."""
    missing = sorted(OmegaConf.missing_keys(config))
    require(not missing, f"{' and '.join(missing)} must be given")
    for prefix, node in (("", config), *((f"{key!s}.", config[key]) for key in config)):
        if isinstance(node, DictConfig) and prefix != "figure.":
            schema: Any = OmegaConf.get_type(node)
            require(schema is not dict, f"{prefix[:-1]} is not a config group")
            unknown = sorted(set(map(str, node)) - {field.name for field in fields(schema)})
            takes_arguments = prefix == "kernel." and node._target_ is not None
            require(
                not unknown or takes_arguments, f"there is no key {prefix}{''.join(unknown[:1])}"
            )
    plain: Any = OmegaConf.to_container(config, resolve=True)
    if plain["data"]["name"] == "file" and not Path(plain["data"]["path"]).exists():
        raise LogError(f"there is no log at {plain['data']['path']}")
    return plain


def _run(config: DictConfig) -> float:
    """Run one job, and return its objective."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    try:
        check_outside_runs(folder)
        plain = _restarted(checked(config), folder, bool(hydra.overrides.task))
        metrics = _run_once(plain, folder, hydra)
    except Exception as error:
        # In a sweep, Hydra runs the other jobs and then names the one that failed.
        if hydra.mode == RunMode.MULTIRUN:
            write_text(folder / FAILURE, f"{' '.join(hydra.overrides.task)}: {one_line(error)}\n")
            if "optuna" in hydra.sweeper._target_:
                print(f"a trial failed: {one_line(error)}", file=sys.stderr)
        elif isinstance(error, MISTAKES):
            sys.exit(f"error: {one_line(error)}")
        raise
    found = metrics.get(plain["objective"])
    found = found["value"] if isinstance(found, dict) else found
    return math.nan if found is None else found  # Optuna takes that as a failed trial.


def _restarted(config: dict[str, Any], folder: Path, overridden: bool) -> dict[str, Any]:
    """`config`, or the stored one of an earlier learner's unfinished run in `folder`."""
    stored = earlier_config(folder)
    if stored is None or all(stored.get(k) == v for k, v in config.items() if k not in INCIDENTAL):
        return config
    # A stored config may name code to import, which only the user's own words may do.
    require(
        not overridden and not named_code(stored) and set(stored) == set(config),
        f"{folder} holds an unfinished run with another config; repeat its command, "
        "or choose another hydra.run.dir",
    )
    return stored


def _show_gpus() -> None:
    """Undo submitit's local launcher, which hides the GPUs from a job that asked for none."""
    os.environ.pop(GPUS, None)
    if (given := json.loads(os.environ.get(GIVEN_GPUS, "null"))) is not None:
        os.environ[GPUS] = given


def _run_once(config: dict[str, Any], folder: Path, hydra: Any) -> dict[str, Any]:
    # A launcher's worker does not inherit the path to users' modules.
    sys.path.append(hydra.runtime.cwd)
    name, sweeping = identity(config), hydra.mode == RunMode.MULTIRUN
    objective, tuning = config["objective"], sweeping and "optuna" in hydra.sweeper._target_
    require(objective in OBJECTIVES, f"objective must be one of {', '.join(OBJECTIVES)}")
    possible = config["env"]["name"] != "none"
    if objective == "estimate":
        possible = config["eval"]["estimate"] and "rounds" not in config["algo"]
    if tuning and not possible:  # As a trial's error, it would let the study go on.
        sys.exit(f"error: this job has no {objective} to tune; set objective")
    if metrics := finished(folder, name):
        print(f"{folder} is finished already")
        return metrics
    crowded = sweeping and hydra.launcher._target_.endswith("LocalLauncher")
    if crowded and not hydra.launcher.gpus_per_node:
        _show_gpus()
    from safari_torch.cli.job import Job  # These load torch, which takes seconds.
    from safari_torch.cli.resources import take_share
    from safari_torch.reporting.summary import summary
    from safari_torch.runtime.pool import joined

    device = take_share(config, hydra.job.num if sweeping else 0, crowded)
    with joined(device) as pool, closing(Job(config, device, pool, sweeping)) as job:
        if pool.rank:
            job.assist()
            return {}
        with claimed(folder, name):
            metrics = job.run(folder)
    (folder / FAILURE).unlink(missing_ok=True)
    print(summary(metrics, ("run folder", str(folder))))
    return metrics
