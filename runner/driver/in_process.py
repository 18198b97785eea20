"""A run with one worker, in this process: a user's script, a trial's actor, or a command that is being debugged."""

import gc
import time
from typing import Any

from runner.cluster.data import attempt as with_ray_data
from runner.device import process_reset
from runner.driver.signals import Stopper, ask_to_save
from runner.lifecycle.job import Job
from runner.lifecycle.placement import Placement
from runner.lifecycle.restarts import Restarts
from runner.records.attempts import Attempt, AttemptFailed, Failure
from runner.storage import open_store
from runner.training.main import Worker, begin_attempt
from runner.watchdog.client import Hung

_HUNG = Failure("lost", "The worker hung.", 0)
_IN_THE_DRIVER = Placement()


def train(job: Job, restarts: Restarts, stopper: Stopper, placement: Placement = _IN_THE_DRIVER) -> dict[str, Any]:
    while True:
        try:
            return _attempt(job, stopper, placement)
        except AttemptFailed as error:
            failure = error.failure
        except Hung:
            failure = _HUNG
        if final := restarts.judge([failure]):
            raise AttemptFailed(final)
        if stopper.requested:
            return {"state": "stopped"}
        if placement.reused and not process_reset.device_is_sound():
            return {"state": "stopped"}  # its sweep starts it again, in a new process
        gc.collect()  # the last worker's model, before another is built
        time.sleep(restarts.delay)


def _attempt(job: Job, stopper: Stopper, placement: Placement) -> dict[str, Any]:
    worker = Worker(job, placement, begin_attempt(job))
    with stopper.telling(worker.request_stop, lambda: worker.request_save(ask_to_save(stopper.lease.store))):
        return with_ray_data.run(worker, lasting=True)


def inspect(job: Job) -> dict[str, Any]:
    """Run `main` up to its first batch. Nothing is written."""
    return with_ray_data.run(Worker(job, Placement(), Attempt(open_store(job.location), 0)))
