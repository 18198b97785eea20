"""The supervisor's child: one attempt of a one-worker run, on the command's own terminal."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from runner.cluster.data import attempt as with_ray_data
from runner.common import debugger, log, private, processes
from runner.common.errors import RunnerError, Stopped
from runner.driver.signals import Stopper, ask_to_save
from runner.lifecycle.job import Job
from runner.lifecycle.placement import Placement
from runner.records.attempts import AttemptFailed, Failure
from runner.records.lease import Lease
from runner.storage import open_store
from runner.tracking.terminal.run import Console
from runner.training.main import Worker, begin_attempt


@dataclass(frozen=True)
class Order:
    """The parent's first message. Any later one means a second Ctrl-C."""

    job: Job
    quiet: bool


@dataclass(frozen=True)
class Stopping:
    """Tells the parent of a request to stop, which may have reached the child alone."""

    signal: int | None


class Debugging:
    """Tells the parent that a debugger has opened, which has its own use for Ctrl-C."""


# The child's last message: what the attempt returned or raised.
Ending = dict[str, Any] | BaseException


def serve(channel: Connection, parent: int) -> NoReturn:
    """Starts with `JOB_SIGNALS` blocked. Ends as any Python does, so the user's files and exit handlers are seen to."""
    processes.end_with_parent()
    if os.getppid() != parent:  # it died before that took effect
        os._exit(1)
    main_thread = threading.get_ident()

    def end_with_this_process() -> None:
        """Or a pool would outlive a crash. The kernel follows the thread that forked, and others may end early."""
        if threading.get_ident() == main_thread:
            processes.end_with_parent()

    private.in_each_forked_process(end_with_this_process)
    try:
        order: Order = channel.recv()
    except (EOFError, ConnectionError):
        os._exit(1)
    with log.scope(), log.unbreakable(), log.quiet(order.quiet):
        _Child(order.job, channel).run()
    sys.exit()


class _Child:
    def __init__(self, job: Job, channel: Connection) -> None:
        self.job = job
        self.channel = channel
        self.store = open_store(job.location)
        self.pid = os.getpid()
        self.worker: Worker | None = None
        self.debugging = False
        self.stopper = Stopper(Lease(self.store, job.lease), is_second=self._is_second_ctrl_c)

    def run(self) -> None:
        ending: Ending
        with self.stopper.listening(), self.stopper.telling(self._stop, self._save):
            try:
                ending = self._attempt()
            except (AttemptFailed, RunnerError, Stopped, KeyboardInterrupt) as error:
                ending = error
            except BaseException:
                ending = AttemptFailed(Failure("bug", "The worker ended in an error:", 0, None, traceback.format_exc()))
            if os.getpid() != self.pid:  # a fork of the user's has left `main`
                return
            sys.stdout.flush()
            sys.stderr.flush()
            self.channel.send(ending)
        _ignore_signals()

    def _attempt(self) -> dict[str, Any]:
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.JOB_SIGNALS)
            console = Console(self.store, relay=False)
            with console.showing(self.stopper.poll), debugger.before_breakpoints(self._begin_debugging):
                self.worker = Worker(self.job, Placement(supervised=True), begin_attempt(self.job))
                return with_ray_data.run(self.worker)
        finally:
            _ignore_signals()

    def _stop(self) -> bool:
        with contextlib.suppress(OSError):
            self.channel.send(Stopping(self.stopper.signal))
        return self.worker is not None and self.worker.request_stop()

    def _save(self) -> None:
        if self.worker:
            self.worker.request_save(ask_to_save(self.store))

    def _is_second_ctrl_c(self) -> bool:
        """The parent counts them, since each one from a terminal comes here twice: directly, and through the parent."""
        return self.debugging or self.channel.poll()

    def _begin_debugging(self) -> None:
        if not self.debugging and os.getpid() == self.pid:
            self.debugging = True
            self.channel.send(Debugging())


def _ignore_signals() -> None:
    """Once the attempt is over, only the parent has anything to do about them."""
    for number in processes.JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
