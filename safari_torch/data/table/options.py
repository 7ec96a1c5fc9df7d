"""How to read a table. It imports nothing heavy, as the commands' schemas extend it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from safari_torch.runtime.errors import SettingError, require


@dataclass
class Columns:
    """The column that plays each role. A role left at `None` goes by its own name.

    `amounts`, `state`, `ignore` and `categories` take lists. `legal` takes one column that lists
    the allowed actions, or a true-or-false column for each, as a list or as `{action: column}`.
    `type` has no name of its own. `file` is a YAML file with any of these keys.
    """

    episode: Any = None
    step: Any = None
    agent: Any = None
    action: Any = None
    amounts: Any = None
    reward: Any = None
    cost: Any = None
    team_reward: Any = None
    terminated: Any = None
    propensity: Any = None
    legal: Any = None
    state: Any = None
    ignore: Any = None
    categories: Any = None
    type: Any = None
    file: Any = None

    @classmethod
    def of(cls, given: Columns | Mapping[str, Any] | str | os.PathLike[str] | None) -> Columns:
        """From a mapping or a YAML file. Keys that are given outrank the file's."""
        if isinstance(given, str | os.PathLike):
            given = {"file": given}
        named = vars(given) if isinstance(given, Columns) else given or {}
        named = {role: name for role, name in named.items() if name is not None}
        if "file" in named:
            named = _read_names(Path(named.pop("file"))) | named
        roles = [role.name for role in fields(cls)]
        for role in named:
            require(role in roles, f"{role!r} is not a role; choose from {', '.join(roles[:-1])}")
        return cls(**named)


@dataclass
class TableOptions:
    """What a table may leave open.

    Attributes:
        period: Bins the steps: a number, or for dates a text such as `15min`, `1d` or `1mo`.
        missing: `error`, or `gap` to drop the rows that have an empty value.
        date_format: `strptime` codes, such as `%d/%m/%Y`.
        decimal: `point` or `comma`.
        encoding: Of a text file.
        sheet: Of a workbook.
        legal_as: Whether one `legal` column lists the allowed `labels`, or is a `mask`.
        one_step: Each row is a decision of its own, and needs no step or agent.
        bounds: Of the amounts, as for `Trajectories`.
        links: A path or a frame, with a row for each link in the columns `from` and `to`.
    """

    columns: Columns = field(default_factory=Columns)
    period: Any = None
    missing: str = "error"
    date_format: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    legal_as: str | None = None
    one_step: bool = False
    bounds: Any = None
    links: Any = None

    def __post_init__(self) -> None:
        self.columns = Columns.of(self.columns)
        require(
            self.missing in ("error", "gap"), f"data.missing is error or gap, not {self.missing!r}"
        )
        require(
            self.decimal in (None, "point", "comma"),
            f"data.decimal is point or comma, not {self.decimal!r}",
        )
        require(
            self.legal_as in (None, "labels", "mask"),
            f"data.legal_as is labels or mask, not {self.legal_as!r}",
        )


def _read_names(file: Path) -> dict[str, Any]:
    try:
        # The base loader keeps names such as `on` and `007` as text.
        names = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise SettingError(f"cannot read column names from {file}: {error}") from error
    require(isinstance(names, dict), f"{file} must hold lines such as `step: month`")
    return {role: name for role, name in names.items() if name not in ("", "null", "~")}
