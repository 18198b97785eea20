"""What the driver and Ray Train's controller look for in the run directory while the workers train."""

import contextlib
import functools
import time

from runner.cluster import waiting
from runner.cluster.private import gcs
from runner.common.errors import Stopped, StorageError
from runner.lifecycle.job import Job
from runner.records import cadence, lease, manifests
from runner.records.attempts import Attempt, AttemptFailed, Failure, OwnAttempts
from runner.records.cadence import Timer
from runner.records.run import RunDir
from runner.storage import Store, open_store

_SAVE_SECONDS = 120.0  # how long a resize waits for a checkpoint
_LOOK_SECONDS = 0.5
_STOPPING_SECONDS = 0.25


def is_abandoned(location: str, lease_id: str) -> bool:
    """It may be asked often. The workers notice a lost lease sooner, so distant storage is seldom looked at."""
    if not lease_id:  # an evaluation's
        return False
    with contextlib.suppress(StorageError):
        return _abandonment_timer(location, lease_id).is_due() and lease.is_lost(open_store(location), lease_id)
    return False


@functools.lru_cache(maxsize=1)
def _abandonment_timer(location: str, lease_id: str) -> Timer:
    return Timer(cadence.of(open_store(location)).backstop)


def before_resize(location: str, saves: bool) -> None:
    store = open_store(location)
    deadline = time.monotonic() + _SAVE_SECONDS
    attempt = Attempt.latest(store)
    if not attempt or attempt.failure:
        return
    if saves and attempt.may_have_trained:
        before = manifests.last_saved_by(store, attempt.number)
        attempt.ask("save", f"resize {time.time()}")
        while manifests.last_saved_by(store, attempt.number) == before and time.monotonic() < deadline:
            time.sleep(store.poll_seconds)
    if attempt.progress.get("progress", 0) < 1:
        attempt.record_failure(Failure("resized", "The cluster has room for another number of workers."))


class Lookout:
    """Follows the workers that run under one lease. It may be asked often, and spares the storage itself."""

    def __init__(self, run: Store, lease_id: str, *, passes_on_drains: bool = True) -> None:
        pace = cadence.of(run)
        self._attempts = OwnAttempts(run, lease_id)
        self._passes_on_drains = passes_on_drains
        self._often = Timer(pace.news)
        self._seldom = Timer(pace.backstop)
        self._while_stopping = Timer(run.poll_seconds)
        self._draining: set[str] = set()
        self._are_up = False
        self._may_have_trained = True

    def are_up(self) -> bool:
        """Whether the workers have started. A notice of a drain is passed on to them at once."""
        draining = gcs.draining_nodes() if self._passes_on_drains else set()
        timer = self._seldom if self._are_up and not draining else self._often
        if timer.is_due() or draining - self._draining:
            attempt = self._live_attempt()
            self._are_up = bool(attempt and attempt.heartbeat(0))
            if attempt and draining:
                waiting.pass_on_drain(attempt)
        self._draining = draining
        return self._are_up

    def may_have_steps_to_save(self) -> bool:
        if self._while_stopping.is_due():
            attempt = self._attempts.latest()
            failure = attempt.failure if attempt else None
            # After a hang that the stop has ended, the run is about to record why it stopped.
            self._may_have_trained = failure.stopped if failure else bool(attempt and attempt.may_have_trained)
        return self._may_have_trained

    def _live_attempt(self) -> Attempt | None:
        attempt = self._attempts.latest()
        return attempt if attempt and not attempt.failure else None


class Watch:
    """The driver's part while Ray Train runs: explain any wait, pass on drain notices, and give up when told to."""

    def __init__(self, job: Job, wait: waiting.Wait) -> None:
        self.job = job
        self.wait = wait
        self.store = open_store(job.location)
        self._lookout = Lookout(self.store, job.lease)
        self._looks = Timer(_LOOK_SECONDS)
        self._removal = Timer(cadence.of(self.store).backstop)

    def look(self, stopping: bool) -> None:
        self._looks.seconds = _STOPPING_SECONDS if stopping else _LOOK_SECONDS
        if not self._looks.is_due():
            return
        if self._removal.is_due() and lease.is_lost(self.store, self.job.lease) and not RunDir(self.store).exists:
            raise Stopped  # the caller says what became of the directory
        if stopping and not self._lookout.may_have_steps_to_save():
            raise Stopped
        if self._lookout.are_up():
            self.wait.end()
        elif reason := self.wait.go_on(self.job.config.workers.fewest):
            raise AttemptFailed(Failure("lost", reason))
