"""Deciding whether a failed attempt is tried again."""

import contextlib
import dataclasses
from dataclasses import dataclass

from runner.common.errors import StorageError
from runner.records import lease, manifests, predictions, removal
from runner.records.attempts import Attempt, Failure
from runner.storage import Store, open_store

_FINAL = ("usage", "unscored", "storage", "diverged", "oom", "bug")
_LESSONS = ("memory", "nondeterministic", "nonfinite", "reentrant")  # which the next attempt does not repeat
# When several ranks fail at once, the cause is the first of these. `peer` is only ever an echo.
_BLAME = (*_FINAL, *_LESSONS, "transient", "lost", "peer")
_FREE = ("preempted", *_LESSONS)
_DELAYS = (0, 5, 30, 120)  # seconds before each retry of an error that may pass
PREEMPTION = "preemption"


@dataclass
class Restarts:
    """The budget of `workers.restarts`, which a new checkpoint renews."""

    location: str
    budget: int
    lease: str | None = None  # the command's, without which the directory may be another run's by now
    used: int = 0
    saved_step: int = -1
    delay: float = 0  # before the next attempt

    def judge(self, failures: list[Failure]) -> Failure | None:
        """Record why the latest attempt ended. Returns the failure if the run must end too."""
        try:
            return self._judge(failures)
        except StorageError as error:  # which has been tried for as long as it deserves
            own = [each.message for each in failures if each.kind not in ("lost", "peer")]
            return Failure("storage", own[0] if own else str(error), final=True)

    def _judge(self, failures: list[Failure]) -> Failure | None:
        store = open_store(self.location)
        if removal.is_gone(store):  # a restart would make it again
            return Failure("storage", "The run directory is gone.", final=True)
        if self.lease and lease.is_lost(store, self.lease):
            raise StorageError("This command no longer holds the run.")
        attempt = Attempt.latest(store)
        if attempt and attempt.failure:
            attempt = None  # these workers died before they could begin an attempt of their own
        failure = min(failures, key=lambda each: (_BLAME.index(each.kind), each.step or 0, each.rank or 0))
        if attempt and failure.kind in ("lost", "peer", "transient"):
            if PREEMPTION in (attempt.asked("save") or ""):
                failure = Failure("preempted", "A node was preempted.")
            failure = attempt.hang or failure
        if failure.kind == "hang" and (failure.stopped or self._is_asked_to_stop(store)):
            return _recorded(attempt, dataclasses.replace(failure, final=True, stopped=True))
        self._renew(store)
        self.delay = _DELAYS[min(self.used, len(_DELAYS) - 1)] if failure.kind == "transient" else 0
        if failure.kind not in _FREE:
            self.used += 1
        final = failure.kind in _FINAL or self.used > self.budget
        if final and failure.kind not in _FINAL:
            spent = f"The run is out of restarts: workers.restarts allows {self.budget} with no new checkpoint."
            failure = dataclasses.replace(failure, message=f"{spent} {failure.message}")
        failure = _recorded(attempt, dataclasses.replace(failure, final=final, delay=self.delay))
        return failure if final else None

    def _is_asked_to_stop(self, store: Store) -> bool:
        return self.lease is not None and lease.stop_requested(store, self.lease)

    def _renew(self, store: Store) -> None:
        saved_step = max((manifest.step for manifest in manifests.catalogue(store)), default=-1)
        if store.name == predictions.WORK:  # where a stored part is as good as a checkpoint
            saved_step = max(saved_step, sum(each.batches for each in predictions.stored_sets(store).values()))
        if saved_step > self.saved_step:
            self.used = 0
        self.saved_step = saved_step


def _recorded(attempt: Attempt | None, failure: Failure) -> Failure:
    if attempt:
        with contextlib.suppress(StorageError):  # a full disk must not hide the cause
            attempt.record_failure(failure)
    return failure
