"""Ending a worker that hangs, with the cause on record."""

import contextlib
import sys
from collections.abc import Callable

import psutil

from runner.common.log import alert
from runner.lifecycle import hangs
from runner.records import predictions
from runner.records.attempts import Failure
from runner.records.stored import write_status
from runner.storage import open_store
from runner.watchdog import family, signals
from runner.watchdog.heartbeat import Heartbeat
from runner.watchdog.orders import Orders
from runner.watchdog.reports import Reports

_INTERRUPT_SECONDS = 8.0  # enough for a DataLoader to give up on a blocked process
_DEATH_SECONDS = 0.1
_ERASE_LINE = "\r\x1b[2K"


class Ending:
    """`lives` waits up to so many seconds for the end of the worker's attempt, and says whether it goes on."""

    def __init__(self, orders: Orders, reports: Reports, heartbeat: Heartbeat, lives: Callable[[float], bool]) -> None:
        self._orders = orders
        self._reports = reports
        self._heartbeat = heartbeat
        self._lives = lives

    def end(self, worker: psutil.Process, hang: Failure, stacks: str) -> None:
        reports = self._reports
        if reports.attempt_to(lambda: reports.record_hang(hang, stacks)):
            reports.attempt_to(reports.await_stacks, reports.period)
        else:
            tell(f"{hang}\nThe run's storage does not answer either.")
        if self._orders.interrupt:
            if self._interrupt(worker):
                return
            tell(f"{hang}\nIt could not be interrupted, and was killed. The same command continues.")
            if hang.stopped:
                reports.attempt_to(lambda: self._conclude_the_stop(hang))
        self.kill(worker)

    def kill(self, worker: psutil.Process) -> None:
        family.kill(worker)
        self._lives(_DEATH_SECONDS)  # or it might still be writing its log

    def _interrupt(self, worker: psutil.Process) -> bool:
        """Returns whether the attempt has ended."""
        step = None
        while step != self._heartbeat.step:  # a finalizer may swallow the exception, and the loop then goes on
            step = self._heartbeat.step
            worker.send_signal(signals.INTERRUPT)
            if not self._lives(_INTERRUPT_SECONDS):
                return True
        return False

    def _conclude_the_stop(self, hang: Failure) -> None:
        """The driver dies with this worker."""
        run = open_store(self._orders.location)
        if run.name != predictions.WORK:
            write_status(run, {"state": "stopped", "reason": hangs.reason(hang)})
            tell(f"Stopped. {hangs.what_is_saved(run)}.")


def tell(text: str) -> None:
    """On the terminal, which may be gone."""
    with contextlib.suppress(OSError):
        if sys.stderr.isatty():  # where a progress bar has the line
            sys.stderr.write(_ERASE_LINE)
        alert(text)
