"""Signals and `runner stop`, as the driver receives them.

Ctrl-C, SIGTERM and SIGHUP make a run save and stop. SIGUSR1, which Slurm sends as a warning, makes it save and go on.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from runner.common.errors import Stopped, StorageError
from runner.records import lease
from runner.records.attempts import Attempt
from runner.records.lease import Lease
from runner.storage import Store
from runner.watchdog.signals import stops_the_run

_HANDLER_SECONDS = 1.0


class Stopper:
    """Whether a run or a sweep has been asked to stop, and by which signal."""

    def __init__(self, held: Lease, *, polled: bool = False, is_second: Callable[[], bool] = lambda: True) -> None:
        """`polled` where an exception might land inside Ray. A second Ctrl-C then only sets `urgent`.

        `is_second` tells a second Ctrl-C from a copy of the first, for a process that may receive both.
        """
        self.lease = held
        self._polled = polled
        self.urgent = False
        self.signal: int | None = None
        self.requested = False
        # Tells an in-process worker. Returns False where there is nothing to save yet.
        self._notify: Callable[[], bool] = lambda: False
        self._on_save: Callable[[], object] = lambda: None
        self._is_second = is_second
        self._pid = os.getpid()
        self._listening = False
        self._asked_by_file = False
        self._own_sigint = False  # one from `poll` is on its way
        self._diversion: Callable[[int], None] | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator["Stopper"]:
        self._listening = threading.current_thread() is threading.main_thread()
        numbers = _ours() if self._listening else []
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def tell(self, stop: Callable[[], bool], save: Callable[[], object]) -> None:
        """Who hears of requests from now on. `stop` returns False where the command may leave at once."""
        self._notify = stop
        self._on_save = save

    @contextlib.contextmanager
    def telling(self, stop: Callable[[], bool], save: Callable[[], object]) -> Iterator[None]:
        """For as long as a worker runs in this process."""
        self.tell(stop, save)
        try:
            yield
        finally:
            self.tell(lambda: False, lambda: None)

    def enter_ray(self) -> None:
        """From now on it is `polled`."""
        self._polled = True

    @contextlib.contextmanager
    def diverted(self, handler: Callable[[int], None]) -> Iterator[None]:
        """For as long as another process acts on the signals."""
        self._diversion = handler
        try:
            yield
        finally:
            self._diversion = None

    def note(self, number: int | None) -> None:
        """Record a request to stop. The first one decides the exit status."""
        if not self.requested:
            self.requested = True
            self.signal = number

    def announce(self) -> None:
        """Store the request, for the workers, their watchdogs and the page, and say so."""
        _from_a_handler(lambda: lease.request_stop(self.lease.store, self.lease.id))
        with contextlib.suppress(OSError):  # not print, which the main thread may be inside
            os.write(2, b"\nStopping: saving at the next step. Ctrl-C again leaves at once.\n")

    def poll(self) -> None:
        """From another thread: turn a request in the run directory into the same stop as a signal's."""
        if not self.requested and not self._asked_by_file and self.lease.is_asked_to_stop:
            self._asked_by_file = True
            if self._listening:
                self._own_sigint = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            else:
                self.requested = True

    def look(self) -> bool:
        """Whether to stop. A second Ctrl-C is raised here, where the caller is known to be outside Ray."""
        if self.urgent:
            raise Stopped
        return self.requested

    def pass_on(self) -> None:
        """Once the work is saved, end as the signal asked."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            raise SystemExit(128 + self.signal)

    @stops_the_run
    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a fork, which must outlast the signal while the run saves
            return
        if self._diversion:
            self._diversion(number)
        elif number == signal.SIGUSR1:
            self._on_save()
        elif number == signal.SIGINT and self._own_sigint:
            # A worker on Ray writes the request when it gets SIGHUP, and ours may have been handled only since.
            self._own_sigint = False
            if not self.requested:
                self._stop(None)
        elif not self.requested:
            self._stop(number)
        elif number == signal.SIGINT and self._is_second():  # schedulers may repeat SIGTERM; only a person means "now"
            if self.urgent or not self._polled:
                raise Stopped
            self.urgent = True

    def _stop(self, number: int | None) -> None:
        self.note(number)
        if not self._notify():
            raise Stopped
        self.announce()


_forking = threading.local()


def _handles_sigterm() -> bool:
    return isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Stopper)


def _hold_sigterm() -> None:
    """Python would drop one that reached a fork before `_let_a_fork_be_terminated` ran."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if _handles_sigterm() else [])


def _release_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _let_a_fork_be_terminated() -> None:
    """multiprocessing ends its pools and daemons with SIGTERM, and would wait for ever for one that ignored it."""
    if _handles_sigterm():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _release_sigterm()


os.register_at_fork(before=_hold_sigterm, after_in_parent=_release_sigterm, after_in_child=_let_a_fork_be_terminated)


def _ours() -> list[signal.Signals]:
    """SIGHUP stays ignored under nohup. A script that handles it or SIGUSR1 itself, as submitit does, keeps them."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    if signal.getsignal(signal.SIGUSR1) in (signal.SIG_DFL, signal.SIG_IGN):
        numbers.append(signal.SIGUSR1)
    return numbers


def ask_to_save(run: Store) -> str:
    """Make a run's workers save at their next step, wherever they are. Returns the request's token."""
    token = f"SIGUSR1 {time.time()}"

    def ask() -> None:
        if attempt := Attempt.latest(run):
            attempt.ask("save", token)

    _from_a_handler(ask)
    return token


def _from_a_handler(request: Callable[[], None]) -> None:
    """The code that a signal has interrupted must not get the request's error, and may hold a lock that it needs.

    So the request has a thread, which goes on by itself if it is not done soon.
    """

    def make() -> None:
        with contextlib.suppress(StorageError):
            request()

    thread = threading.Thread(target=make, name="runner-request", daemon=True)
    thread.start()
    thread.join(_HANDLER_SECONDS)
