"""The page's Stop and Resume."""

import uuid

from runner.lifecycle import hangs
from runner.records import lease
from runner.records.run import RunDir
from runner.records.sweep import COMMAND, SweepDir, open_any
from runner.service.errors import Refused
from runner.service.jobs.manager import Jobs
from runner.service.page import standing
from runner.service.page.subjects import Subject
from runner.service.store.database import JobRecord


def stop(jobs: Jobs, user: str, subject: Subject, *, force: bool) -> None:
    _refuse_a_trial(subject, "Stop")
    if force:
        hangs.give_up(subject.store)
    if subject.job:
        return jobs.cancel(user, subject.job.id, None)
    # Both, since a command in a terminal may have taken the run while a resume waited for room.
    resume = standing.resumes(jobs.records).get(subject.path)
    holder = lease.holder(subject.store)
    if not resume and not holder:
        raise Refused(f"It is not running: it is {open_any(subject.store.location).state}.")
    if holder:
        lease.request_stop(subject.store, holder)
    if resume:
        jobs.cancel(resume.user, resume.id, None)


def resume(jobs: Jobs, user: str, subject: Subject) -> None:
    _refuse_a_trial(subject, "Resume")
    if subject.job:
        return jobs.resume(user, subject.job.id, None)
    stored = open_any(subject.store.location)
    if isinstance(stored, SweepDir) and not stored.store.get_record(COMMAND):
        raise Refused("This sweep was started from Python. Run its script again.")
    workers = stored.config["workers"]["count"] if isinstance(stored, RunDir) else jobs.queue.launcher.workers or 1
    fewest = workers[0] if isinstance(workers, list) else workers
    with jobs.records.transaction():
        status = stored.status
        if subject.path in standing.resumes(jobs.records):
            raise Refused("It has been resumed already.")
        if status["state"] not in ("stopped", "failed"):
            raise Refused(f"It is {status['state']}. Only what has stopped or failed can be resumed.")
        order = {"action": "resume", "run": stored.store.location, "after": status.get("time")}
        jobs.records.put_job(JobRecord(str(uuid.uuid4()), user, f"run/{subject.path}", "resume", None, order, fewest))
    jobs.queue.wake()


def _refuse_a_trial(subject: Subject, verb: str) -> None:
    if subject.sweep:
        raise Refused(f"This is a trial, and its sweep decides when it runs. {verb} the sweep.")
