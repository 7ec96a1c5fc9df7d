"""The errors that a user can cause, and mend."""


class SafariError(ValueError):
    """Bad input. The commands print its message as one line, with no traceback."""


class LogError(SafariError):
    """A log that cannot be learned from."""


class SettingError(SafariError):
    """A setting with a value that it cannot take."""


class PolicyError(SafariError):
    """A stored policy that cannot be read, or a query that does not fit the policy."""


def require(condition: bool, message: str) -> None:
    """Raise `SettingError` with `message` unless `condition` holds."""
    if not condition:
        raise SettingError(message)
