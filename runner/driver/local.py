"""A run with one worker, in this process."""

import gc
import json
import os
from dataclasses import dataclass
from typing import Any

from runner.core.attempts import Attempt, AttemptFailed, Failure
from runner.core.job import Job
from runner.core.messages import warn
from runner.core.restarts import Restarts
from runner.core.storage import open_store
from runner.driver.stopping import Stopper
from runner.watchdog.watch import Hung
from runner.worker.entry import Worker, begin_attempt
from runner.worker.place import Place

_HANDOVER = "RUNNER_HANDOVER"
_HUNG = Failure("lost", "The worker hung.", 0)


@dataclass
class Handover:
    """What a command that the watchdog restarts with exec must know of its earlier self."""

    name: str
    used: int
    saved_step: int

    @classmethod
    def receive(cls) -> "Handover | None":
        pid, *fields = json.loads(os.environ.pop(_HANDOVER, "[0]"))
        return cls(*fields) if pid == os.getpid() else None

    def settle(self, restarts: Restarts) -> None:
        restarts.used, restarts.saved_step = self.used, self.saved_step
        if final := restarts.judge([_HUNG]):
            raise AttemptFailed(final)
        warn(f"{restarts.previous and restarts.previous.message} The command has restarted itself.")


def train(job: Job, restarts: Restarts, stopper: Stopper) -> dict[str, Any]:
    while True:
        worker = Worker(job, Place(), begin_attempt(job))
        stopper.notify = worker.request_stop
        os.environ[_HANDOVER] = json.dumps([os.getpid(), job.config.name, restarts.used, restarts.saved_step])
        try:
            return worker.run_attempt()
        except AttemptFailed as error:
            failure = error.failure
        except Hung:
            failure = _HUNG
        finally:
            del os.environ[_HANDOVER]
        if final := restarts.judge([failure]):
            raise AttemptFailed(final)
        if stopper.requested:
            return {"state": "stopped"}
        stopper.notify = bool
        del worker  # with its model, before another is built
        gc.collect()


def inspect(job: Job) -> dict[str, Any]:
    """Run `main` up to its first batch. Nothing is written."""
    return Worker(job, Place(), Attempt(open_store(job.location), 0)).run_attempt()
