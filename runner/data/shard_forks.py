"""Making a fork safe while threads of this process run the `read` of a `runner.Shards`."""

import contextlib
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import ClassVar

THREAD = "runner-shards"  # the name of each thread that reads
_GATE_SECONDS = 5.0


class Reader:
    """Lets one thread call `read`, except while the process forks or stands still."""

    has_existed: ClassVar[bool] = False

    def __init__(self) -> None:
        self.in_users_code = threading.RLock()
        Reader.has_existed = True
        _readers.add(self)

    @contextlib.contextmanager
    def calling_read(self) -> Iterator[None]:
        with _gate:
            self.in_users_code.acquire()
        try:
            yield
        finally:
            self.in_users_code.release()


_readers: weakref.WeakSet[Reader] = weakref.WeakSet()
_gate = threading.RLock()
_has_paused_collector = False


@contextlib.contextmanager
def standing_still() -> Iterator[None]:
    """Meanwhile no `read` runs in this process, unless one is stuck."""
    _close_gate()
    try:
        yield
    finally:
        _gate.release()


def _close_gate() -> None:
    """Each reader ends the sample that it is reading, and begins no other."""
    _gate.acquire()
    deadline = time.monotonic() + _GATE_SECONDS
    for reader in list(_readers):
        if reader.in_users_code.acquire(timeout=max(0.0, deadline - time.monotonic())):
            reader.in_users_code.release()


def _before_fork() -> None:
    global _has_paused_collector
    _close_gate()  # a lock that `read` held at the fork would stay locked in the child
    _has_paused_collector = Reader.has_existed and gc.isenabled()
    if _has_paused_collector:
        gc.disable()  # or the child might collect in another library's handler, before ours


def _after_fork() -> None:
    if _has_paused_collector:
        gc.enable()
    _gate.release()


def _in_the_child() -> None:
    if Reader.has_existed:
        # To destroy the garbage that `read` has left, such as a PyAV container, is to wait for the parent's threads.
        gc.freeze()
    _readers.clear()
    _after_fork()


def _unless_read_forks(action: Callable[[], None]) -> Callable[[], None]:
    """Readers that each start a pool of processes would wait for one another."""
    return lambda: None if threading.current_thread().name == THREAD else action()


os.register_at_fork(
    before=_unless_read_forks(_before_fork),
    after_in_parent=_unless_read_forks(_after_fork),
    after_in_child=_unless_read_forks(_in_the_child),
)
