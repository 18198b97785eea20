"""The command as the parent of a run's one worker, which it replaces after a crash, a hang or an error that may pass.

The parent holds the lease and the budget of restarts, and imports neither torch nor Ray. Each attempt is a child
(supervised.py). The first is forked before the command has any threads, which a fork would not survive. A later one is
a new Python with the same command line, which `start` turns into a worker at the same point.
"""

import atexit
import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from runner.common import collector, open_files
from runner.common.errors import RunFailed, Stopped, StorageError
from runner.common.processes import JOB_SIGNALS, blocking
from runner.driver import crashes, supervised
from runner.driver.signals import Stopper
from runner.driver.supervised import Debugging, Ending, Order, Stopping
from runner.lifecycle.job import Job
from runner.lifecycle.restarts import Restarts
from runner.records import lease
from runner.records.attempts import Attempt, AttemptFailed, Failure
from runner.storage import Store
from runner.tracking.terminal.run import Console
from runner.training.main import begin_attempt

_VARIABLE = "RUNNER_SUPERVISOR"  # for a new Python: its parent's id, and its end of the channel
_LOOK_SECONDS = 0.1
_LEAVE_SECONDS = 2.0  # after a second Ctrl-C, which a worker that is stuck in native code cannot heed
_HEED_SECONDS = 2.0  # likewise after a first signal, which its watchdog must then hear of from us
_EXIT_SECONDS = 10.0  # for a failed worker's exit handlers


@contextlib.contextmanager
def start() -> Iterator["Supervisor"]:
    """For our own commands, before they start a thread. A child does its work here, and raises SystemExit."""
    if inherited := os.environ.pop(_VARIABLE, None):
        parent, descriptor = map(int, inherited.split())
        os.set_inheritable(descriptor, False)
        supervised.serve(Connection(descriptor), parent)
    supervisor = Supervisor(_fork())
    atexit.register(_skip_the_last_collections)
    try:
        yield supervisor
    finally:
        supervisor.close()


class Supervisor:
    """Runs a job's attempts one after another, each in a child."""

    def __init__(self, child: "_Child") -> None:
        self._child = child
        self._folder = os.getcwd()  # which the command line may be relative to

    def train(self, job: Job, restarts: Restarts, stopper: Stopper, quiet: bool) -> dict[str, Any]:
        store = stopper.lease.store
        console = Console(store, relay=False)  # only for each restart's warning: the child shows the progress
        while True:
            try:
                return self._attempt(Order(job, quiet), store, stopper)
            except AttemptFailed as error:
                failure = error.failure
            if final := restarts.judge([failure]):
                raise AttemptFailed(final)
            with contextlib.suppress(StorageError):
                console.refresh()
            if failure.kind == "lost" and failure.detail:
                print(failure.detail, file=sys.stderr, flush=True)
            self._child.end(_EXIT_SECONDS)  # or it would still hold its memory
            if _is_stopped_within(restarts.delay, stopper):
                return {"state": "stopped"}
            self._child = _spawn(self._folder)

    def close(self) -> None:
        """Let a child that has reported go through its exit, and end any other."""
        self._child.end(None if self._child.ending is not None else 0)

    def _attempt(self, order: Order, store: Store, stopper: Stopper) -> dict[str, Any]:
        earlier = len(Attempt.all(store))
        ending = self._child.run(order, stopper)
        if isinstance(ending, BaseException):
            raise ending
        if ending is not None:
            return ending
        raise AttemptFailed(self._cause_of_death(order.job, store, earlier))

    def _cause_of_death(self, job: Job, store: Store, earlier: int) -> Failure:
        status = self._child.process.wait() or 0  # None where the command was started with SIGCHLD ignored
        if lease.is_lost(store, job.lease):  # what is stored there may be another run's
            return Failure("lost", "The worker died.", 0)
        begun = Attempt.all(store)[earlier:]
        return crashes.explain(begun[-1] if begun else begin_attempt(job), status)


def _skip_the_last_collections() -> None:
    """The user waits for this process's exit after the child's. Of the user's code, only `computed` has run here."""
    open_files.flush()
    collector.freeze()


def _is_stopped_within(seconds: float, stopper: Stopper) -> bool:
    """A worker that was stuck may never have seen the request of `runner stop`."""
    held = stopper.lease
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(StorageError):
            if lease.stop_requested(held.store, held.id):
                stopper.note(None)
        if stopper.requested or time.monotonic() >= deadline:
            return stopper.requested
        time.sleep(held.store.poll_seconds)


class _Child:
    """The parent's side of one child. It shares the parent's process group, so Ctrl-Z and `fg` reach both."""

    def __init__(self, process: psutil.Process, channel: Connection) -> None:
        self.process = process
        self.ending: Ending | None = None
        self._channel = channel
        self._debugging = False
        self._interrupted = False
        self._leave_by: float | None = None
        self._heed_by: float | None = None
        self._is_stop_announced = False

    def run(self, order: Order, stopper: Stopper) -> Ending | None:
        """Returns None if the child died without a word."""
        with stopper.diverted(lambda number: self._forward(number, stopper)):
            self._send(order)
            while self.ending is None and self._listen(stopper):
                if self._leave_by and time.monotonic() > self._leave_by:
                    break
                if self._heed_by and time.monotonic() > self._heed_by and not self._is_stop_announced:
                    self._is_stop_announced = True
                    stopper.announce()
        if self._leave_by:
            self.end(max(0, self._leave_by - time.monotonic()))
        if self.ending is None:
            _clear_bar()
            if self._leave_by:
                raise Stopped
        return self.ending

    def end(self, seconds: float | None) -> None:
        """Wait so long for it to exit, and then kill it."""
        try:
            self._exits_within(seconds)
        finally:
            self._signal(signal.SIGKILL)
            self.process.wait()
            self._channel.close()

    def _listen(self, stopper: Stopper) -> bool:
        """Takes the next message, if one comes soon. Returns whether there may be more."""
        exited = self._exits_within(0)  # its own forks may keep the channel open after that
        try:
            if not self._channel.poll(0 if exited else _LOOK_SECONDS):
                return not exited
            message = self._channel.recv()
        except (EOFError, OSError):
            return not self._exits_within(_LOOK_SECONDS)
        if isinstance(message, Stopping):
            stopper.note(message.signal)
            self._is_stop_announced = True
        elif isinstance(message, Debugging):
            self._debugging = True
        else:
            self.ending = message
        return True

    def _forward(self, number: int, stopper: Stopper) -> None:
        """The signal may have come to this process alone. The child takes one that comes twice as one."""
        if number == signal.SIGINT:
            if self._debugging:
                return
            is_second = self._interrupted or (stopper.requested and stopper.signal != signal.SIGINT)
            self._interrupted = True
            if is_second and not self._leave_by:
                self._leave_by = time.monotonic() + _LEAVE_SECONDS
                self._send("leave")
        if number != signal.SIGUSR1:
            stopper.note(number)
            self._heed_by = self._heed_by or time.monotonic() + _HEED_SECONDS
        self._signal(number)

    def _exits_within(self, seconds: float | None) -> bool:
        try:
            self.process.wait(seconds)
        except psutil.TimeoutExpired:
            return False
        return True

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # its death is noticed in any case
            self._channel.send(message)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.send_signal(number)


def _fork() -> _Child:
    ours, theirs = Pipe()
    parent = os.getpid()
    sys.stdout.flush()
    sys.stderr.flush()
    with blocking(JOB_SIGNALS):  # a signal waits in the child until it has handlers
        pid = os.fork()
        if pid == 0:
            ours.close()
            supervised.serve(theirs, parent)
    theirs.close()
    return _Child(psutil.Process(pid), ours)


def _spawn(folder: str) -> _Child:
    ours, theirs = Pipe()
    command = [sys.executable, *sys.orig_argv[1:]]
    variables = os.environ | {_VARIABLE: f"{os.getpid()} {theirs.fileno()}"}
    try:
        with theirs, blocking(JOB_SIGNALS):
            return _Child(psutil.Popen(command, cwd=folder, env=variables, pass_fds=[theirs.fileno()]), ours)
    except OSError as error:
        raise RunFailed(f"Cannot start another worker: {error}. The same command continues the run.") from None


def _clear_bar() -> None:
    """A dead child leaves its progress bar on the terminal, and the cursor hidden."""
    if sys.stdout.isatty():
        from rich.console import Console as Terminal
        from rich.control import Control
        from rich.segment import ControlType

        erase = Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2))
        Terminal(file=sys.stdout).control(erase, Control.show_cursor(True))
