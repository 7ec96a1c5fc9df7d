"""`safari-trial`: plan a randomised trial of a policy, draw its groups, and read its result."""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from safari_torch.cli import words
from safari_torch.cli.runs import check_not_worse, open_policy
from safari_torch.reporting.text import aligned
from safari_torch.reporting.trial_words import plan_lines, result_lines
from safari_torch.runtime.errors import PolicyError, require
from safari_torch.runtime.files import RULE_SUBFOLDER, write_text
from safari_torch.runtime.runs import read_json, run_folder
from safari_torch.trials.plan import Plan, plan_trial

RECORD, FORMAT_VERSION = "trial.json", 1
NEEDS = {"plan": [], "assign": ["STATES", "OUT"], "read": ["LOG"]}


@words.command
def main() -> None:
    parser = argparse.ArgumentParser(
        "safari-trial",
        usage="%(prog)s plan RUN | assign RUN STATES OUT | read RUN LOG",
        description="Test a policy against today's rule.",
        epilog=words.TABLE_HELP,
    )
    parser.add_argument("verb", choices=NEEDS)
    words.add_policy_arguments(parser)
    parser.add_argument(
        "files",
        type=Path,
        nargs="*",
        help="today's states and a table to write, or the trial's log",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    sizes = parser.add_argument_group("plan and assign")
    sizes.add_argument(
        "--gain", help="to plan for, in the log's units or as 2%%; by default the estimate"
    )
    sizes.add_argument("--unit", choices=("agents", "episodes", "periods"), help="to randomise")
    sizes.add_argument("--size", type=int, help="the number of units, in both groups together")
    sizes.add_argument("--steps", type=int, help="the length")
    drawing = parser.add_argument_group("assign")
    drawing.add_argument("--seed", type=int, default=0)
    drawing.add_argument(
        "--allow-worse", action="store_true", help="even if judged worse than its log"
    )
    drawing.add_argument("--overwrite", action="store_true", help="replace OUT and an earlier draw")
    reading = parser.add_argument_group("read")
    reading.add_argument(
        "--start", help="the first step, as the log spells it; by default that of STATES"
    )
    reading.add_argument("--groups", type=Path, help="if not those that assign drew")
    arguments, settings = words.parse(parser)
    needs = NEEDS[arguments.verb]
    require(
        len(arguments.files) == len(needs),
        f"give safari-trial {' '.join([arguments.verb, 'RUN', *needs])}",
    )
    words.check_exists(arguments.run, *arguments.files[:1])
    run, options = _Run(arguments.run), words.reader_options(settings)
    figures, lines = {"plan": _plan, "assign": _assign, "read": _read}[arguments.verb](
        run, arguments, options
    )
    print(json.dumps(figures, indent=2) if arguments.json else aligned(lines))


Told = tuple[dict[str, Any], list[tuple[str, str]]]


class _Run:
    """A run's figures, for its policy or for its short rule."""

    def __init__(self, path: Path) -> None:
        self.folder = folder = run_folder(path)
        is_rule = folder.name == RULE_SUBFOLDER and (folder.parent / "metrics.json").exists()
        self.metrics, self.noise = (
            read_json(folder.parent if is_rule else folder, name)
            for name in ("metrics.json", "noise.json")
        )
        if not (self.metrics and self.noise):
            raise PolicyError(
                f"{path} holds no noise.json; a trial needs a finished run of safari-train"
            )
        self.estimate = (self.metrics["rule"] if is_rule else self.metrics)["estimate"] or {}

    def gain(self, text: str | None) -> float:
        if text is None:
            gain = self.estimate.get("gain") or 0
            require(
                gain > 0,
                "the log shows no gain to plan for; give --gain, the least that would matter",
            )
            return float(gain)
        try:
            size = abs(words.share(text))
        except ValueError:
            size = 0
        require(size > 0, f"--gain is a number above 0, or a share such as 2%, not {text!r}")
        return float(size * (abs(self.metrics["behaviour_return"]) if text.endswith("%") else 1))

    def plan(self, arguments: argparse.Namespace) -> Plan:
        return plan_trial(
            self.noise, self.gain(arguments.gain), arguments.unit, arguments.size, arguments.steps
        )


def _plan(run: _Run, arguments: argparse.Namespace, _: dict[str, Any]) -> Told:
    plan = run.plan(arguments)
    return asdict(plan), plan_lines(asdict(plan), run.noise["coupling"], run.metrics["totals"])


def _assign(run: _Run, arguments: argparse.Namespace, options: dict[str, Any]) -> Told:
    (states, out), record, plan = arguments.files, run.folder / RECORD, run.plan(arguments)
    inputs = states, run.folder, *words.named_files(options)
    words.check_free(out, arguments.overwrite, *inputs, products=words.TABLES)
    require(
        arguments.overwrite or not record.exists(),
        f"{record} holds the groups of an earlier draw; pass --overwrite to give that trial up",
    )
    check_not_worse(arguments)

    from safari_torch.data.table.writing import write_table  # These load torch.
    from safari_torch.deployment.assigning import assign

    table, trial = assign(
        open_policy(arguments), plan, run.noise, states, arguments.seed, **options
    )
    write_table(table, out)
    stored = {"plan": asdict(plan), "start": trial.start, **asdict(trial.groups)}
    write_text(record, json.dumps({"format_version": FORMAT_VERSION, **stored}))
    counts = {x["values"]: x["counts"] for x in table["group"].value_counts().to_pylist()}
    drawn = ", ".join(f"{count:,} {group}" for group, count in sorted(counts.items()))
    lines = plan_lines(asdict(plan), run.noise["coupling"], run.metrics["totals"])
    return asdict(plan) | {"groups": counts}, [*lines, ("wrote", f"{out}: {drawn}")]


def _read(run: _Run, arguments: argparse.Namespace, options: dict[str, Any]) -> Told:
    stored = read_json(run.folder, RECORD)
    require(
        bool(stored),
        f"{run.folder} holds no {RECORD}; draw the groups first, with safari-trial assign",
    )

    from safari_torch.data.load import load_trajectories  # These load torch.
    from safari_torch.data.table.clock import instants
    from safari_torch.deployment.assigning import read_groups
    from safari_torch.trials.groups import Groups
    from safari_torch.trials.reading import Trial

    policy = open_policy(arguments)
    try:
        require(
            stored["format_version"] <= FORMAT_VERSION,
            "it has a newer format; upgrade safari-torch",
        )
        groups = Groups(tuple(stored["roles"]), dict(stored["members"]))
        trial = Trial(Plan(**stored["plan"]), groups, run.noise, stored["start"])
    except (LookupError, TypeError, ValueError) as error:
        raise PolicyError(f"{run.folder / RECORD} cannot be read: {error}") from error
    options = {"ongoing": policy.horizon is None} | options
    log = load_trajectories(arguments.files[0], like=policy.labels, **options)
    if arguments.groups is not None:
        trial = replace(trial, groups=read_groups(arguments.groups, policy.labels))
    if arguments.start is not None:
        trial = replace(trial, start=instants([arguments.start], options.get("date_format"))[0])
    result = asdict(trial.read(log, policy))
    return result, result_lines(result, stored["plan"], run.metrics["totals"])
