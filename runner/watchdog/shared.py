"""Nameless files that a worker shares with its watchdog, so that either can go on where the other died."""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any


@contextlib.contextmanager
def nameless_file(*, appending: bool = False) -> Iterator[int]:
    """Yields its descriptor. With `appending`, every write goes to the end, whichever process makes it."""
    with tempfile.TemporaryFile("a+b", buffering=0) if appending else _in_memory() as file:
        if appending:  # the mode alone does not reach the descriptor
            fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)
        yield file.fileno()


def _in_memory() -> IO[bytes]:
    """For a file that stays small. A disk takes far longer to make one."""
    try:
        return open(os.memfd_create("runner"), "r+b", buffering=0)
    except (AttributeError, OSError):  # only Linux has these, and a sandbox may refuse them
        return tempfile.TemporaryFile("w+b", buffering=0)


def save(descriptor: int, record: dict[str, Any]) -> None:
    """In one write, so that a process that is killed leaves either the old record or the new."""
    with contextlib.suppress(OSError):  # a full disk
        os.pwrite(descriptor, json.dumps(record).encode() + b"\n", 0)


def load(descriptor: int) -> dict[str, Any]:
    first_line = os.pread(descriptor, os.fstat(descriptor).st_size, 0).partition(b"\n")[0]
    try:
        return json.loads(first_line)
    except ValueError:  # none has been saved
        return {}
