"""A watchdog's process, as its worker holds it."""

import contextlib
import os
import socket
import subprocess

from runner.common import processes
from runner.watchdog import handover
from runner.watchdog.orders import Orders


class Watchdog:
    """One that serves a single attempt."""

    def __init__(self, orders: Orders, stderr: int | None) -> None:
        self.process = subprocess.Popen(
            orders.command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            pass_fds=orders.descriptors(),
            bufsize=0,
            # Ray kills a dead worker's process group, and the watchdog has its last words to store.
            process_group=0 if orders.node else None,
        )

    def dismiss(self) -> None:
        self.process.kill()

    def wait(self) -> int:
        """For its exit status."""
        with self.process:
            return self.process.wait()  # before its stdin is closed, which would tell it that we have died


class LastingWatchdog(Watchdog):
    """One that answers a dismissal with `handover.AT_EASE`, and then waits for this process's next attempt."""

    def __init__(self, stderr: int | None) -> None:
        self._environment = dict(os.environ)
        self._line, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                processes.helper("runner.watchdog.monitor_trials", str(os.getpid())),
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
                process_group=0,
            )

    @property
    def is_as_good_as_new(self) -> bool:
        """The environment has the storage's credentials."""
        return self.process.poll() is None and self._environment == dict(os.environ)

    def assign(self, orders: Orders) -> None:
        with contextlib.suppress(ConnectionError):  # it has just died, which whoever reads its requests will see
            handover.give(self._line, orders)

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):  # likewise
            handover.dismiss(self._line)

    def wait(self) -> int:
        with self._line:
            return super().wait()


_at_ease: list[Watchdog] = []


def start(orders: Orders, stderr: int | None, *, lasting: bool) -> Watchdog:
    if not lasting:
        return Watchdog(orders, stderr)
    watchdog = _one_at_ease() or LastingWatchdog(stderr)
    watchdog.assign(orders)
    return watchdog


def keep(watchdog: Watchdog) -> None:
    """For the next attempt, once it has said that it is at ease."""
    _at_ease.append(watchdog)


def _one_at_ease() -> LastingWatchdog | None:
    if not _at_ease:
        return None
    watchdog = _at_ease.pop()
    if isinstance(watchdog, LastingWatchdog) and watchdog.is_as_good_as_new:
        return watchdog
    watchdog.process.kill()
    watchdog.wait()
    return None


os.register_at_fork(after_in_child=_at_ease.clear)  # a fork has no watchdog
