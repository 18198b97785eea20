"""The state that the page shows of a run, a sweep, a trial or a job, and the reason for it."""

from typing import Any, NamedTuple

from runner.records import lease
from runner.records.attempts import Attempt, age_of
from runner.records.ranking import Row
from runner.records.run import RunDir
from runner.records.stored import Stored
from runner.service.jobs import activity
from runner.service.page import log
from runner.service.store.database import JobRecord, Records
from runner.service.store.paths import STOPPED
from runner.storage import Store

LIVE = ("pending", "running", "stopping")
_OF_A_JOB = {"Pending": "pending", "Running": "running", "Done": "finished", "Error": "failed"}


class Standing(NamedTuple):
    """`state` is a run's own, or `stopping`."""

    state: str
    reason: str


def job_state(job: JobRecord) -> str:
    if job.status == "Error" and job.launched is not None:
        return "stopping"
    return "stopped" if job.message.startswith(("Cancelled", STOPPED)) else _OF_A_JOB[job.status]


def shared_state(store: Store, state: str, resume: JobRecord | None) -> str:
    """`state` is its own word, and `resume` a job that runs it or waits to."""
    if state not in LIVE:
        return "pending" if resume else state
    holder = lease.holder(store)
    return "stopping" if holder and lease.stop_requested(store, holder) else state


def resumes(records: Records) -> dict[str, JobRecord]:
    """Anyone's jobs that run a shared run or sweep, or wait to, by its name."""
    jobs = (job for job in records.open_jobs() if job.owner.startswith("run/") and job.status != "Error")
    return {job.owner.removeprefix("run/"): job for job in jobs}


def of_job(job: JobRecord, stored: Stored | None) -> Standing:
    state = job_state(job)
    hang = stored.status.get("reason") if stored and state == "stopped" and job.launches else None
    if hang and hang in job.message:
        hang = None
    return Standing(state, "\n".join(filter(None, [job.message, hang, *job.notes])))


def of_shared(records: Records, user: str, stored: Stored) -> Standing:
    status = stored.status
    resume = resumes(records).get(stored.name)
    state = shared_state(stored.store, status["state"], resume)
    if status["state"] in LIVE:
        return Standing(state, _doing(stored))
    if resume:
        return Standing(state, resume.message)
    return Standing(state, "\n\n".join(filter(None, [_refusal(records, user, stored, status), _cause(status)])))


def of_trial(trial: Row, run: RunDir | None) -> Standing:
    """The sweep knows better than the trial's own status, which a pause leaves as stopped."""
    if trial["state"] == "running" and run:
        return Standing("running", _doing(run))
    own = _cause(run.status) if run and trial["state"] != "pending" else ""
    return Standing(trial["state"], trial["error"] or own)


def is_stuck(store: Store) -> bool:
    """For a run that is live."""
    attempt = Attempt.latest(store)
    if not attempt or attempt.lease != lease.holder(store):
        return False
    ranks = [each for each in attempt.heartbeats().values() if each["phase"] != "start-up"]
    return any(age_of(each) >= activity.STUCK_SECONDS for each in ranks)


def _doing(stored: Stored) -> str:
    return activity.doing(stored, log.last_line(stored.store)) if isinstance(stored, RunDir) else ""


def _cause(status: dict[str, Any]) -> str:
    return status.get("error") or status.get("reason") or ""


def _refusal(records: Records, user: str, stored: Stored, status: dict[str, Any]) -> str:
    """Why a resume failed before it got as far as the run. Once the run has a newer status, that is what counts."""
    for job in records.jobs(user, f"run/{stored.name}")[-1:]:
        if job_state(job) == "failed" and job.order.get("after", "") == status.get("time"):
            return f"It could not be resumed. {job.message}"
    return ""
