"""What the small commands share: their arguments, and errors as one line. It imports no torch."""

import argparse
import functools
import io
import math
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import yaml

from safari_torch.data.table.options import TableOptions
from safari_torch.runtime.errors import SafariError, SettingError, require

TABLE_KEYS = tuple(field.name for field in fields(TableOptions))
TABLES = (".csv", ".tsv", ".parquet")
TABLE_HELP = "how to read a table, as for safari-train: data.columns.step=month data.missing=gap"
SETTING = re.compile(r"\+*[a-z_]+(\.[^=/\\]+)*=")


def command(run: Callable[[], None]) -> Callable[[], None]:
    """Make a user's mistake one line on standard error, with a non-zero exit."""

    @functools.wraps(run)
    def main() -> None:
        # Users' tasks and kernels are imported from where the command was typed.
        sys.path.append(str(Path.cwd()))
        tolerant_output()
        try:
            run()
        except BrokenPipeError:  # The reader, such as head, has seen enough.
            sys.exit(1)
        except (SafariError, OSError) as error:
            sys.exit(f"error: {' '.join(str(error).split())}")

    return main


def tolerant_output() -> None:
    """Escape what a console's encoding lacks, such as Γ in cp1252, as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The command's own arguments, and its `key=value` words by key."""
    settings, others = {}, []
    valued = {name for x in parser._actions if x.nargs != 0 for name in x.option_strings}
    for before, word in pairwise(sys.argv):
        if SETTING.match(word) and before not in valued and not Path(word).exists():
            key, _, text = word.lstrip("+").partition("=")
            settings[key] = text if key.startswith("env.") else read_value(text)
            if key == "data.bounds":  # Its lists nest.
                settings[key] = _read_bounds(text)
        else:
            others.append(word)
    return parser.parse_intermixed_args(others), settings


def _read_bounds(text: str) -> Any:
    try:
        return yaml.safe_load(text.replace(":", ": "))
    except yaml.YAMLError as error:
        raise SettingError(
            f"data.bounds must be like [0,10] or {{price:[0,10]}}, not {text}"
        ) from error


def read_value(text: str) -> Any:
    """Text as it stands, `[a,b]` as a list of texts, and `{a:b}` as a mapping."""

    def bare(item: str) -> str:
        item = item.strip()
        return item[1:-1] if len(item) > 1 and item[0] == item[-1] and item[0] in "'\"" else item

    if text[:1] + text[-1:] not in ("[]", "{}"):
        return None if text == "null" else bare(text)
    items = re.findall(r"""(?:'[^']*'|"[^"]*"|[^,])+""", text[1:-1])
    if text[0] == "[":
        return [bare(item) for item in items]
    return {bare(item.partition(":")[0]): bare(item.partition(":")[2]) for item in items}


def reader_options(settings: dict[str, Any]) -> dict[str, Any]:
    """`data.*` words as arguments of `load_trajectories`."""
    options: dict[str, Any] = {}
    for word, value in settings.items():
        key, _, role = word.removeprefix("data.").partition(".")
        if key == "columns":
            options.setdefault("columns", {})[role or "file"] = value
        elif key in ("ongoing", "one_step"):
            require(str(value).lower() in ("true", "false"), f"{word} is true or false")
            options[key] = value.lower() == "true"
        elif key in TABLE_KEYS and not role:
            options[key] = value
        else:
            raise SettingError(f"there is no key {word}")
    return options


def check_exists(*paths: Path) -> None:
    for path in paths:
        require(path.exists(), f"there is nothing at {path}")


def check_free(path: Path, overwrite: bool, *inputs: Path, products: tuple[str, ...] = ()) -> None:
    """Refuse to write over an input, or unasked over anything else.

    All that an input folder holds is input too, but for files that end like `products`.
    """
    if not path.exists():
        return
    inside = (file for given in inputs for file in given.rglob("*"))
    kept = chain(inputs, (file for file in inside if file.suffix.lower() not in products))
    is_input = any(file.exists() and file.samefile(path) for file in kept)
    require(not is_input, f"{path} is an input; write somewhere else")
    require(not path.is_dir(), f"{path} is a folder, and is never replaced")
    require(overwrite, f"{path} exists; pass --overwrite to replace it")


def named_files(options: dict[str, Any]) -> list[Path]:
    """The files that `reader_options` name."""
    files = options.get("columns", {}).get("file"), options.get("links")
    return [Path(file) for file in files if isinstance(file, str)]


def read_pairs(key: str, text: str) -> dict[str, float]:
    """`call=25` or `{call:25,visit:10%}`, as numbers by label."""
    found = {}
    for item in read_value(f"[{text.strip().removeprefix('{').removesuffix('}')}]"):
        match = re.fullmatch(r"(.+)[=:]\s*([^=:%]+)(%?)", item)
        try:
            name, number, percent = match.groups() if match else ()
            size = share(number + percent)
        except ValueError as error:
            raise SettingError(f"{key} takes ACTION=NUMBER, such as call=25, not {item}") from error
        name = read_value(name)
        require(name not in found, f"{key} names {name!r} twice")
        found[name] = math.inf if percent and size >= 1 else size
    return found


def share(text: str) -> float:
    """`0.1` or `10%`."""
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def add_budget_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget", action="append", metavar="ACTION=N", help="another cap: a count, or a share"
    )
    parser.add_argument("--spend", type=float, help="another purse for one step")


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run folder, or a saved policy")
    parser.add_argument("--kernel", metavar="MODULE:CLASS", help="your own kernel, if one was used")
