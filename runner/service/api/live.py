"""What the live page shows and does: a user's train jobs, and the runs and sweeps that share the storage."""

import uuid
from typing import Any

from runner.records import lease, logs
from runner.records.attempts import Attempt
from runner.records.run import RunDir
from runner.records.stored import Stored
from runner.records.sweep import COMMAND, SweepDir, open_any
from runner.service.errors import Refused, missing
from runner.service.jobs import activity
from runner.service.jobs.manager import Jobs
from runner.service.store.database import JobRecord
from runner.storage import open_store
from runner.tracking.report import page
from runner.tracking.terminal import listing

_STATES = {"Pending": "pending", "Running": "running", "Done": "finished", "Error": "failed"}
_LOG_LINES = 200
_MEDIA_BYTES = 2 << 20


class Live:
    """Answers the page's requests. A name is a job's id, or that of a run or sweep in the storage."""

    def __init__(self, jobs: Jobs) -> None:
        self.jobs = jobs
        self.records = jobs.records
        self.folders = jobs.folders
        self.storage = open_store(self.folders.storage)

    def entries(self, user: str) -> list[dict[str, Any]]:
        models = {
            f"model/{each['id']}": each["name"] or each["network_arch"] for each in self.records.all(user, "model")
        }
        jobs = [
            _of_job(job) | {"title": f"{models[job.owner]} · {job.action} {job.id[:8]}"}
            for job in self.records.jobs(user)
            if job.owner in models
        ]
        shared = [
            {key: each[key] for key in ("name", "state", "progress", "created")}
            | {"title": f"{each['name']} (sweep)" if "trials" in each else each["name"]}
            for each in listing.find(self.storage)
        ]
        return sorted(jobs + shared, key=lambda each: each["created"], reverse=True)

    def detail(self, user: str, name: str) -> dict[str, Any]:
        found = self._shared(name)
        if not found:
            job = self.records.job(user, name)
            run = self.folders.run(job)
            shown = {"reason": " ".join([job.message, *job.notes]), "log": self.folders.log_tail(job, 1 << 14)}
            return _of_job(job) | shown | {"report": page.data([run], _MEDIA_BYTES) if run.exists else None}
        log = _log(found)
        state, reason = self._standing(user, name, found, log)
        return {
            "name": name,
            "state": state,
            "reason": reason,
            "log": log,
            "report": page.data([found], _MEDIA_BYTES),
        }

    def stop(self, user: str, name: str) -> None:
        found = self._shared(name)
        if not found:
            return self.jobs.cancel(user, name, None)
        if resume := self._resume_of(name):
            return self.jobs.cancel(resume.user, resume.id, None)
        holder = lease.holder(found.store)
        if not holder:
            raise Refused(f"It is not running: it is {found.state}.")
        lease.request_stop(found.store, holder)

    def resume(self, user: str, name: str) -> None:
        found = self._shared(name)
        if not found:
            return self.jobs.resume(user, name, None)
        if isinstance(found, SweepDir) and not found.store.get_record(COMMAND):
            raise Refused("This sweep was started from Python. Run its script again.")
        workers = (
            found.config["workers"]["count"] if isinstance(found, RunDir) else self.jobs.queue.launcher.workers or 1
        )
        with self.records.transaction():
            if found.state not in ("stopped", "failed") or self._resume_of(name):
                raise Refused(f"It is {found.state}, or has been resumed already.")
            order = {"action": "resume", "run": found.store.location}
            fewest = workers[0] if isinstance(workers, list) else workers
            self.records.put_job(JobRecord(str(uuid.uuid4()), user, f"run/{name}", "resume", None, order, fewest))
        self.jobs.queue.wake()

    def _standing(self, user: str, name: str, found: RunDir | SweepDir, log: str) -> tuple[str, str]:
        """A shared run's or sweep's state and the reason for it, which a job that resumes it may know better."""
        status = found.status
        state = status["state"]
        waiting = None if state == "running" else self._resume_of(name)
        if waiting:
            return "pending", waiting.message
        if isinstance(found, RunDir) and state in ("pending", "running"):
            return state, activity.doing(found, log)
        resumes = self.records.jobs(user, f"run/{name}")
        if resumes and resumes[-1].status != "Done" and state != "finished":
            return state, resumes[-1].message
        return state, status.get("error") or status.get("reason") or ""

    def _resume_of(self, name: str) -> JobRecord | None:
        """Anyone's job that runs a shared run or sweep, or waits to."""
        jobs = (job for job in self.records.open_jobs() if job.status != "Error")
        return next((job for job in jobs if job.owner == f"run/{name}"), None)

    def _shared(self, name: str) -> RunDir | SweepDir | None:
        if name.startswith(".") or name not in self.storage.names():
            return None
        if not any(kind(self.storage.child(name)).exists for kind in (RunDir, SweepDir)):
            raise missing("run")
        return open_any(self.storage.child(name).location)


def _of_job(job: JobRecord) -> dict[str, Any]:
    state = "stopped" if job.message.startswith("Cancelled") else _STATES[job.status]
    progress = 1.0 if state == "finished" else job.result.get("epoch", 0) / job.result.get("max_epoch", 1)
    return {"name": job.id, "state": state, "progress": progress, "created": job.created_on}


def _log(found: Stored) -> str:
    attempt = Attempt.latest(found.store)
    if not attempt:
        return ""
    lines = [logs.with_rank(rank, line) for rank, line in logs.LogReader(attempt.store).new_lines()]
    return "\n".join(lines[-_LOG_LINES:])
