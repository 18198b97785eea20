"""Deciding that a request to stop has waited long enough for a worker that will never reach its next step."""

import math
import os

import psutil

from runner.lifecycle import hangs
from runner.records import cadence, lease
from runner.records.attempts import Attempt
from runner.records.cadence import Timer
from runner.watchdog import places, stacks
from runner.watchdog.family import Idleness
from runner.watchdog.heartbeat import Heartbeat
from runner.watchdog.orders import Orders
from runner.watchdog.reports import Reports


class PendingStop:
    """A watchdog's view of a request to stop. It looks for one only once its worker seems hung."""

    def __init__(self, orders: Orders, attempt: Attempt, reports: Reports, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._orders = orders
        self._attempt = attempt
        self._run = attempt.run
        self._reports = reports
        self._looks = Timer(cadence.of(attempt.store).orders)
        self._is_stored = False
        self._looks_for_an_end = Timer(cadence.of(attempt.store).backstop)
        self._is_given_up = False
        # The signals that the worker had caught by its last two signs of life. It has acted on the older ones.
        self._caught = (0, 0)
        self._not_for_us = 0  # so many had come when none of them was found to be a stop
        self.idleness = Idleness()
        self._due_since: float | None = None

    def end_pause(self) -> None:
        self.idleness = Idleness()
        self._due_since = None
        if self._orders.caught is not None:
            self._caught = (self._caught[1], os.fstat(self._orders.caught).st_size)

    def is_requested(self, *, afresh: bool = False) -> bool:
        if not self._is_stored and (afresh or self._looks.is_due()):
            self._reports.attempt_to(self._look_in_storage)
        return self._is_stored or self._is_signalled()

    def weigh(self, worker: psutil.Process, now: float, age: float, patience: float | None) -> None:
        """`patience` is how long the worker may be idle, and None where a stop waits in any case."""
        self.idleness.look(worker, now, age)
        self._is_signalled()  # while the handler that took a signal is still in place
        if age >= hangs.STUCK_SECONDS and self._orders.may_end and self._has_been_given_up():
            self._due_since = now if self._due_since is None else self._due_since
        elif patience is None or self.idleness.seconds < patience or not self._orders.may_end:
            self._due_since = None
        elif self._due_since is None and self.is_requested():
            if self._may_yet_save(worker):
                self.idleness = Idleness()
            elif self.is_requested():  # with its stacks, the worker has said whose its handlers are now
                self._due_since = now

    def overdue(self, now: float) -> float:
        """The seconds for which the worker should have been ended. Negative until then."""
        return -math.inf if self._due_since is None else now - self._due_since

    def _has_been_given_up(self) -> bool:
        """By a person, who can tell a hang that keeps a core busy from slow work."""
        if not self._is_given_up and self._looks_for_an_end.is_due():
            self._reports.attempt_to(self._look_for_an_end)
        return self._is_given_up and self.is_requested()

    def _look_for_an_end(self) -> None:
        self._is_given_up = self._attempt.asked("end") is not None

    def _may_yet_save(self, worker: psutil.Process) -> bool:
        if worker.status() == psutil.STATUS_STOPPED:
            worker.resume()
            return True
        taken = stacks.take(self._orders, worker, wake=False)
        return places.is_compiling_or_debugging(taken) or places.is_storing(taken)

    def _look_in_storage(self) -> None:
        if self._orders.lease:
            self._is_stored = lease.stop_requested(self._run, self._orders.lease)

    def _is_signalled(self) -> bool:
        """A worker that is its own driver cannot store the request while it is stuck in native code."""
        caught = self._orders.caught
        if caught is None:
            return False
        start = max(self._caught[0], self._not_for_us)
        numbers = os.pread(caught, os.fstat(caught).st_size, start)
        if any(map(self._heartbeat.is_stopped_by, numbers)):
            return True
        self._not_for_us = start + len(numbers)
        return False
