"""The errors that the runner reports as a message, with no traceback of its own."""

import difflib
import errno
import re
from collections.abc import Iterable

from runner.common.masking import masked


class RunnerError(Exception):
    """The base of the runner's errors. Its text says what is wrong, where, and what to do."""

    exit_status = 1

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(masked(each) if isinstance(each, str) else each for each in arguments))

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in the place of a traceback, which would be all ours. The text has the user's."""
        return f"{type(self).__name__}: {self}".splitlines()


class ConfigError(RunnerError):
    """A bad config, command line or use of the API."""

    exit_status = 2


class Unscored(ConfigError):
    """`validate.metric` names a value that the experiment does not log, so no other trial would log it either."""


class StorageError(RunnerError):
    """The run directory could not be read or written."""

    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass


class Diverged(RunnerError):
    """Training has gone wrong in a way that a restart would repeat."""


class RunFailed(RunnerError):
    """Training ended in an error."""


class Stopped(BaseException):
    """The run was asked to stop. No `except Exception` in a user's loop can swallow it."""


_PASSING = ("EIO", "ESTALE", "EAGAIN", "EBUSY", "ETIMEDOUT", "ENOTCONN", "ENETDOWN", "ENETUNREACH", "EHOSTUNREACH")
_NETWORK = re.compile(
    r"Connection|Timeout|URLError|NETWORK_CONNECTION|SLOW_DOWN|UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT"
    r"|HTTP status (?:5\d\d|408|429)|THROTTL|Throttling|SlowDown|RESOURCE_EXHAUSTED|OperationAborted|DEADLINE_EXCEEDED"
)


def may_pass(error: BaseException) -> bool:
    """Whether an error comes from a disk or a network, and so may be gone in a moment."""
    if not isinstance(error, OSError) or isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
        return False
    # A DataLoader re-raises its process's error with the number only in the text.
    numbers = {error.errno, *map(int, re.findall(r"\[Errno (\d+)\]", str(error)))}
    last_line = re.sub(r"'[^']*'", "", str(error).strip().rpartition("\n")[2])  # a quoted path may hold any word
    by_name = _NETWORK.search(f"{type(error).__name__} {last_line}")
    return bool(by_name or numbers & {getattr(errno, name) for name in _PASSING})


def nearest(word: str, options: Iterable[object], prefix: str = "") -> str:
    """A sentence to append to an error: the closest valid name, or else a few valid ones."""
    names = {str(option).lower(): str(option) for option in options}
    if close := difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5):
        return f" Did you mean '{prefix}{names[close[0]]}'?"
    if not names:
        return ""
    shown = list(names.values())[:16]
    if len(names) > len(shown):
        shown.append("...")
    return f" Known: {', '.join(shown)}."
