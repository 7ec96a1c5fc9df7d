"""The errors that a user can cause, and mend."""

from importlib import import_module
from pkgutil import resolve_name
from typing import Any


class SafariError(ValueError):
    """Bad input. The commands print its message as one line, with no traceback."""


class LogError(SafariError):
    """A log that cannot be learned from."""


class SettingError(SafariError):
    """A setting with a value that it cannot take."""


class TooLargeError(SettingError):
    """A fit that needs more memory than the process has."""


class BudgetError(SettingError):
    """A budget that leaves some agent no legal action."""


class PolicyError(SafariError):
    """A stored policy that cannot be read, or a query that does not fit the policy."""


def require(condition: bool, message: str) -> None:
    """Raise `SettingError` with `message` unless `condition` holds."""
    if not condition:
        raise SettingError(message)


def import_extra(module: str, extra: str) -> Any:
    """Import an optional package, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(module.partition(".")[0], extra) from error


def missing_extra(package: str, extra: str) -> SafariError:
    return SafariError(
        f'this needs {package}; install it with: pip install "safari-torch[{extra}]" '
        f'(in a clone: pip install ".[{extra}]")'
    )


def import_named(key: str, name: str) -> Any:
    """Import the `module:name` that a user gave for `key`."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingError(f"{key}={name} cannot be found or imported: {error}") from error
