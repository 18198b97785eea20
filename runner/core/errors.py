"""The errors that the runner reports as a message, with no traceback of its own."""

import difflib
from collections.abc import Iterable


class RunnerError(Exception):
    """Its text says what is wrong, where, and what to do."""

    exit_status = 1


class ConfigError(RunnerError):
    """A bad config, command line or use of the API."""

    exit_status = 2


class StorageError(RunnerError):
    """The run directory could not be read or written."""


class Diverged(RunnerError):
    """Training has gone wrong in a way that a restart would repeat."""


class RunFailed(RunnerError):
    """Training ended in an error."""


class Stopped(BaseException):
    """The run was asked to stop. No `except Exception` in a user's loop can swallow it."""


def nearest(word: str, options: Iterable[object], prefix: str = "") -> str:
    """A sentence to append to an error: the closest valid name, or else a few valid ones."""
    names = {str(option).lower(): str(option) for option in options}
    if close := difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5):
        return f" Did you mean '{prefix}{names[close[0]]}'?"
    if not names:
        return ""
    return f" Known: {', '.join(list(names.values())[:16])}{', ...' if len(names) > 16 else ''}."
