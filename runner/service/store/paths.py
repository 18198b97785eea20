"""Where the service keeps things. Every part of a path is an id that the service has checked or made."""

import os
from dataclasses import dataclass
from pathlib import Path

from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.service.store.database import JobRecord
from runner.storage import open_store

# In a job's folder:
LOG = "logs_from_toolkit.txt"
ORDER = "order.json"
OUTPUT = "output"
STACK = "stack.json"

STOPPED = "It was asked to stop. Resume it to go on."  # the outcome of a process that did as it was told
GRACE_MINUTES = 5  # from a request to cancel, until the job's process ends whether or not it has saved


@dataclass(frozen=True)
class Folders:
    """The places of data sets and jobs, under the storage."""

    storage: Path

    @property
    def root(self) -> Path:
        return self.storage / ".service"  # no run can have this name

    def dataset(self, user: str, id: str) -> Path:
        return self.root / user / "datasets" / id

    def job(self, job: JobRecord) -> Path:
        return self.root / job.user / "jobs" / job.id

    def run(self, job: JobRecord) -> RunDir:
        return RunDir(open_store(self.job(job) / job.id))

    def sweep(self, job: JobRecord) -> SweepDir:
        """An AutoML job has this in the place of a run."""
        return SweepDir(open_store(self.job(job) / job.id))

    def log_tail(self, job: JobRecord, size: int = 2000) -> str:
        try:
            with (self.job(job) / LOG).open("rb") as file:
                end = file.seek(0, os.SEEK_END)
                file.seek(max(0, end - size))
                return file.read().decode(errors="replace").strip()
        except FileNotFoundError:
            return ""
