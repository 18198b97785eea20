"""A worker's traffic with the run directory, kept off the step loop in a thread of its own."""

import contextlib
import hashlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from runner.common import masking
from runner.common.errors import StorageError
from runner.lifecycle.job import Job
from runner.records import cadence, history, lease
from runner.records.attempts import Attempt
from runner.records.cadence import Timer
from runner.watchdog import helpers, signals
from runner.watchdog.capture import Capture
from runner.watchdog.heartbeat import Heartbeat
from runner.watchdog.sampler import Sampler
from runner.watchdog.usage import Usage

_TICK_SECONDS = 0.1
_LONGEST_HISTORY_SECONDS = 60.0


class Superseded(StorageError):
    """Another command or attempt owns the run now."""


class Recorder:
    """Sends out the log, the history and the progress, and brings in requests to stop or save."""

    def __init__(self, job: Job, attempt: Attempt, rank: int, alone: bool) -> None:
        """`alone` where the worker is Ray's, with no terminal and no driver in its process."""
        self.job = job
        self.attempt = attempt
        self.rank = rank
        self.alone = alone
        self.log = Capture(attempt.store, rank, echo=not alone)
        self.history: history.Writer | None = None
        self.progress: dict[str, Any] = {}
        self.usage: Usage | None = None
        self.sampler = Sampler(attempt, rank)
        self.stop_requested = False
        self.save_request: str | None = None
        self._has_lost_the_lease = False
        self._progress_sent: dict[str, Any] = {}
        self._started = cadence.now()
        self._cadence = pace = cadence.of(attempt.store)
        self._orders = Timer(pace.orders if rank == 0 else pace.other_ranks)
        self._news = Timer(pace.news if rank == 0 else pace.other_ranks)
        self._usages = Timer(pace.usage, at_once=False)
        self._segments = Timer(pace.history, at_once=False)
        self._has_announced_training = False
        self._lock = threading.Lock()
        masking.note(job.config.secret_values)  # before the watchdog starts, which may have to mask them

    @contextlib.contextmanager
    def running(self) -> Iterator["Recorder"]:
        """Inside `watched`, which has been given `log`."""
        done = threading.Event()
        thread = threading.Thread(target=self._serve, args=(done,), name="runner-recorder", daemon=True)
        thread.start()
        try:
            with self._hearing_signals(), self.log.running(), self.sampler.running():
                yield self
        finally:
            done.set()
            thread.join()
            for send in (self.flush_history, self.flush_progress, self.flush_usage, self.sampler.flush, self._end_log):
                with contextlib.suppress(StorageError):  # an error on its way out matters more
                    self._check_folder()
                    send()

    def request_stop(self) -> None:
        self.stop_requested = True

    def request_save(self, token: str) -> None:
        """`token` is the one in the attempt's folder, which would be read only a moment later."""
        self.save_request = token

    def measure(self, heartbeat: Heartbeat) -> None:
        self.usage = Usage(heartbeat, self.rank)

    def count_samples(self, count: int) -> None:
        if self.usage:
            self.usage.count_samples(count)

    def begin_history(self, resumed_step: int | None) -> None:
        self.history = history.Writer(self.attempt.run, self.attempt.number, resumed_step)

    def publish(self, progress: dict[str, Any]) -> None:
        self.progress = progress

    def store_media(self, value: dict[str, Any]) -> dict[str, Any]:
        """Named by content, so that a step that is done again writes the same history."""
        if "data" in value:
            data = value.pop("data")
            value["path"] = f"media/{hashlib.sha256(data).hexdigest()[:20]}.{value.pop('suffix')}"
            self.attempt.run.put(value["path"], data)
        return value

    def flush_history(self) -> None:
        # Rows that came after a newer attempt's would shift the count by which a tracker resumes.
        if self.history and not self._is_replaced():
            self.history.flush()

    def flush_progress(self) -> None:
        with self._lock:
            progress = self.progress
            if progress and progress is not self._progress_sent:
                self.attempt.record_progress(progress | {"seconds": cadence.now() - self._started})
                self._progress_sent = progress

    def flush_usage(self) -> None:
        if self.usage:
            self.attempt.record_time(self.rank, self.usage.record())

    def check_current(self) -> None:
        if lease.is_lost(self.attempt.run, self.job.lease) or self._is_replaced():
            raise Superseded("This worker no longer holds the run: a newer attempt or command has taken it.")

    def tick(self) -> None:
        """Make the requests that are due. Each write comes just after a look at the lease."""
        if self.progress.get("training") and not self._has_announced_training:
            # Until the driver reads this, it takes a stop to have nothing to save.
            self._has_announced_training = True
            self._orders.hasten()
            self._news.hasten()
        if not self._orders.is_due():
            return
        self._listen()
        self._check_folder()
        if self._news.is_due():
            self.flush_progress()
            self.log.flush()
        if self._usages.is_due():
            self.flush_usage()
        self.sampler.flush_if_due()
        if self._segments.is_due():
            # Each flush is a file, so a long run flushes less often.
            age = cadence.now() - self._started
            self._segments.seconds = min(_LONGEST_HISTORY_SECONDS, max(self._cadence.history, age / 20))
            self.flush_history()

    def _check_folder(self) -> None:
        if self._has_lost_the_lease and self.attempt.is_anothers(self.job.lease):
            raise Superseded("Another command has begun a run in this one's place.")

    def _end_log(self) -> None:
        self.log.flush(final=True)

    def _is_replaced(self) -> bool:
        return self.attempt.is_replaced(self.job.lease)

    def _serve(self, done: threading.Event) -> None:
        helpers.name_this_thread("recorder")
        while not done.wait(_TICK_SECONDS):
            # A fault here is tried again, and becomes loud at the next save.
            with contextlib.suppress(StorageError):
                self.tick()

    def _listen(self) -> None:
        standing = lease.standing(self.attempt.run, self.job.lease)
        self._has_lost_the_lease = standing.is_lost
        if standing.is_lost and self.alone:
            os._exit(1)  # the driver has left, or another has the run
        if self.rank == 0:
            if standing.is_lost or standing.is_asked_to_stop:
                self.request_stop()
            self.save_request = self.attempt.asked("save")

    def _hearing_signals(self) -> contextlib.AbstractContextManager[None]:
        """Elsewhere the driver hears them. They go through the run directory, since rank 0 decides for all."""
        if not self.alone:
            return contextlib.nullcontext()
        return signals.listening({signal.SIGUSR1: self._ask_to_save, signal.SIGHUP: self._ask_to_stop})

    def _ask_to_save(self) -> None:
        with contextlib.suppress(StorageError):
            self.attempt.ask("save", f"SIGUSR1 {time.time()}")

    def _ask_to_stop(self) -> None:
        with contextlib.suppress(StorageError):
            lease.request_stop(self.attempt.run, self.job.lease)
