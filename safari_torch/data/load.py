"""Reading a log in any format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from safari_torch.data.hdf5 import minari_file, read_hdf5
from safari_torch.data.labels import Labels
from safari_torch.data.naming import named_errors
from safari_torch.data.native import read_native
from safari_torch.data.paper_files import FILES, read_paper_files
from safari_torch.data.table.options import Columns, TableOptions
from safari_torch.data.trajectories import Trajectories
from safari_torch.data.vault import read_vault, vault_parts
from safari_torch.runtime.errors import LogError, require


def load_trajectories(
    source: Any, *, ongoing: bool | None = None, like: Labels | None = None, **options: Any
) -> Trajectories:
    """Read a log from a path, or from a pandas, Polars or Arrow table.

    Args:
        source: A native log, a table, an OG-MARL vault, a PyMARL or Minari HDF5 file, or a
            folder with the paper's text files.
        ongoing: Overrides what the log says. A table is ongoing if it has no episode column.
        like: A policy's `labels`. A table's columns, categories and actions are then matched to
            the policy's by name.
        options: For a table, the fields of `TableOptions`, such as `columns={"step": "month"}`.
    """
    with named_errors(source) as table:
        reader = _reader(table)
        settings = table_options(like, options)
        if settings.one_step:
            require(ongoing is not False, "data.one_step has no episodes; leave data.ongoing unset")
            ongoing = True
        if reader is None:
            from safari_torch.data.table.log import read_table  # Only now is Arrow loaded.

            return read_table(table, settings, ongoing, like)
        require(
            replace(TableOptions(**options), one_step=False, bounds=None, links=None)
            == TableOptions(),
            f"{table} is not a table, so data.columns and the other table options do not apply",
        )
        log = reader(table)
        if settings.links is not None:
            from safari_torch.data.table.edges import numbered_links

            log = log.but(links=numbered_links(settings, log.present.shape))
        log = log.one_by_one() if settings.one_step else log
        if settings.bounds is not None:
            log = log.but(bounds=settings.bounds)
        if like is not None:
            log = _named_like(log, like)
    log.ongoing = log.ongoing if ongoing is None else ongoing
    return log


def _named_like(log: Trajectories, like: Labels) -> Trajectories:
    """Bare arrays are taken to be in the policy's order; named ones must be."""
    bare = Labels.numbered(log.n_features, log.n_actions, log.labels.bounds)
    if replace(log.labels, types=None) == bare:
        if log.n_actions < len(like.actions) and log.legal.all() and not log.has_amounts:
            wider = replace(log.labels, actions=Labels.numbered(0, len(like.actions)).actions)
            return log.widened(wider, list(range(log.n_actions)))
    elif like.options and (log.labels.features, log.labels.actions) != (
        like.features,
        like.actions,
    ):
        raise LogError("its features or actions differ from the policy's; give the table itself")
    return log


def table_options(like: Labels | None, given: dict[str, Any]) -> TableOptions:
    """The `given` options, over those that the log behind `like` was read with."""
    if like is None:
        return TableOptions(**given)
    # How one file was saved says nothing about the next.
    lasting = ("period", "missing", "legal_as", "one_step")
    kept: dict[str, Any] = {key: like.options[key] for key in lasting if key in like.options}
    named = vars(Columns.of(given.get("columns")))
    named = {key: name or None for key, name in named.items() if name is not None}
    columns = replace(Columns.of(like.options.get("columns")), **named)
    changed = {key: value for key, value in given.items() if not _is_default(key, value)}
    kept |= changed | {"columns": replace(columns, state=list(like.state))}
    return TableOptions(**kept)


def _is_default(key: str, value: Any) -> bool:
    default = getattr(TableOptions(), key)
    return type(value) is type(default) and value == default


def _reader(source: Any) -> Any:
    """The reader for anything but a table."""
    if not isinstance(source, Path):
        return None
    if source.is_dir():
        if vault_parts(source):
            return read_vault
        if minari_file(source):
            return read_hdf5
        if any(source.rglob("*.parquet")) and not any(source.glob("*.npy")):
            return None
        return read_paper_files if any((source / name).exists() for name in FILES) else read_native
    readers = {".npz": read_native, ".h5": read_hdf5, ".hdf5": read_hdf5}
    return readers.get(source.suffix.lower())
