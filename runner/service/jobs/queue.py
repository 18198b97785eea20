"""Starting jobs in their turn, and following them. All that it knows is in the records and the jobs' folders."""

import contextlib
import dataclasses
import threading
import time
from typing import Any

from runner.common.errors import RunnerError
from runner.common.format import plural
from runner.records import lease
from runner.service.jobs import activity, moved, results, searches
from runner.service.jobs.launchers import Launcher
from runner.service.store.database import JobRecord, Records
from runner.service.store.paths import GRACE_MINUTES, ORDER, STOPPED, Folders
from runner.storage import Store, open_store
from runner.tracking.report.followed import FollowedRun

CANCELLED = f"Cancelled. It has up to {GRACE_MINUTES} min to save."
_LOOK_SECONDS = 0.5
_MOST_LOSSES = 3


def orphaned(parent: JobRecord) -> str:
    return f"Its parent, the {parent.action} job {parent.id}, did not finish."


class Queue:
    """Gives jobs the launcher's room in the order of their posting, and keeps their records up to date."""

    def __init__(self, records: Records, folders: Folders, launcher: Launcher) -> None:
        self.records = records
        self.folders = folders
        self.launcher = launcher
        self._woken = threading.Event()
        self._next_reading: dict[str, float] = {}
        self._followed: dict[str, FollowedRun] = {}  # for each live job, the run that its curves are from

    def wake(self) -> None:
        """Have it look now, since a request has changed something."""
        self._woken.set()

    def serve(self, done: threading.Event) -> None:
        while not done.is_set():
            self._woken.clear()
            try:
                self.look()
            except Exception as error:  # such as a full disk, under the records themselves
                print(f"The queue cannot move: {type(error).__name__}: {error}", flush=True)
            self._woken.wait(_LOOK_SECONDS)

    def look(self) -> None:
        jobs = self.records.open_jobs()
        by_id = {job.id: job for job in jobs}
        blocked = False
        for job in sorted(jobs, key=lambda job: job.launched is None):
            before = dataclasses.replace(job)
            try:
                if job.launched is not None:
                    self._follow(job)
                elif self._has_parents_result(job, by_id):
                    if not self._start(job, before, jobs, blocked):
                        blocked = True
                    continue
            except Exception as error:  # whatever it is, one job must not hold up the others
                job.message = f"It cannot be followed: {type(error).__name__}: {error}"
            self._store(job, before)

    def _store(self, job: JobRecord, before: JobRecord) -> bool:
        """Unless a request has changed it meanwhile. The next look then starts from that."""
        if job == before:
            return False
        with self.records.transaction():
            unchanged = self.records.find_job(job.user, job.id) == before
            if unchanged:
                self.records.put_job(job)
        return unchanged

    def _has_parents_result(self, job: JobRecord, open_jobs: dict[str, JobRecord]) -> bool:
        if job.parent_id is None:
            return True
        parent = open_jobs.get(job.parent_id) or self.records.find_job(job.user, job.parent_id)
        if not parent:
            job.set_status("Error", "Its parent job has been deleted.")
            return False
        if parent.status == "Error":
            job.set_status("Error", orphaned(parent))
        elif parent.status != "Done":
            job.message = f"Waiting for its parent, the {parent.action} job {parent.id}, which is {parent.status}."
        return parent.status == "Done"

    def _start(self, job: JobRecord, before: JobRecord, jobs: list[JobRecord], blocked: bool) -> bool:
        """Returns False where it has to wait for room. Later jobs then wait too, so that a large one is not starved."""
        live = [each for each in jobs if each.launched is not None]
        room = self.launcher.workers
        used = sum(each.workers for each in live)
        if not job.order:
            job.set_status("Done", f"'{job.action}' has no effect here: later jobs use what it was given.")
        elif room and job.workers > room:
            job.set_status("Error", f"It needs {job.workers} workers, and the server now has room for {room}.")
        elif blocked or (room and used + job.workers > room):
            job.message = f"Waiting for {plural(job.workers, 'worker')}: {used} of {room} are in use."
            if blocked:
                job.message += " An earlier job is waiting too."
            self._store(job, before)
            return False
        else:
            taken = {gpu for other in live for gpu in other.gpus}
            job.gpus = [each for each in self.launcher.gpus if each not in taken][: job.workers]
            job.set_status("Running", "Starting.")
            job.launched = time.time()
            job.launches += 1
        if self._store(job, before) and job.launched:  # first, so that a kill cannot leave a process unknown
            try:
                folder = self.folders.job(job)
                open_store(folder).put_record(ORDER, moved.order_of(job, self.folders))
                self.launcher.start(job, folder)
            except (RunnerError, OSError) as error:
                message = f"It could not be started. {error}"
                self._store(dataclasses.replace(job, status="Error", message=message, launched=None), job)
        return True

    def _follow(self, job: JobRecord) -> None:
        store = open_store(self.folders.job(job))
        if job.status != "Running" and store.get(f"cancel-{job.launches}") is None:
            store.put(f"cancel-{job.launches}", b"")
            if not lease.holder(store):
                self.launcher.cancel(job)
        # In this order, since a process writes its outcome before it gives up its lease.
        holder = lease.holder(store)
        outcome = store.get_record(f"outcome-{job.launches}.json")
        excuse = None if holder or outcome else self.launcher.excuse(job)
        if holder or excuse:
            self._describe(job, excuse)
        else:
            self._conclude(job, outcome)

    def _describe(self, job: JobRecord, excuse: str | None) -> None:
        run = self.folders.run(job)
        sweep = self.folders.sweep(job)
        log = self.folders.log_tail(job)
        if excuse:
            doing = excuse
        elif job.search and sweep.exists:
            doing = searches.doing(sweep, job.search, log)
        elif run.exists:
            doing = activity.doing(run, log)
        else:
            doing = activity.calling(run.store.parent, log)
        before = {"Error": f"{CANCELLED} ", "Pending": "Waiting for its cancelled process to save and end. "}
        job.message = before.get(job.status, "") + doing
        if (run.exists or job.search) and time.monotonic() > self._next_reading.get(job.id, 0):
            began = time.monotonic()
            job.result = self._result(job, None)
            # Going through long curves takes a while, so it gets at most a fiftieth of the time.
            self._next_reading[job.id] = time.monotonic() + 1 + 50 * (time.monotonic() - began)

    def _conclude(self, job: JobRecord, outcome: dict[str, Any] | None) -> None:
        cancelled = job.status != "Running"
        if job.status == "Error":
            job.message = self._after_cancel(job, outcome)
        elif outcome and not cancelled:
            message = searches.in_taos_words(outcome["message"]) if job.search else outcome["message"]
            job.set_status(outcome["status"], message)
        elif not cancelled:
            job.losses += 1
            job.status = "Pending" if job.losses <= _MOST_LOSSES else "Error"
            words = self.folders.log_tail(job, 500) or self.launcher.last_words(job)
            job.message = f"Its process was lost, {job.losses} times so far. Its log ends: {words}"
        job.launched = None
        job.gpus = []
        self._next_reading.pop(job.id, None)
        with contextlib.suppress(Exception):  # its ending matters more than its curves
            job.result = self._result(job, outcome)
        self._followed.pop(job.id, None)

    def _after_cancel(self, job: JobRecord, outcome: dict[str, Any] | None) -> str:
        """What has been kept, and any hang or failure that the job met before it could stop."""
        sweep = self.folders.sweep(job)
        if job.search and sweep.exists:
            words = [searches.saved(sweep, job.search)]
        else:
            words = [f"It was saved at step {each.step}." for each in self.folders.run(job).checkpoints[-1:]]
        status = sweep.store.get_record("status.json") or {}  # or the run's, which has the same place
        if outcome and outcome["status"] == "Error" and outcome["message"] != STOPPED:
            words.append(outcome["message"])
        elif status.get("state") == "stopped" and status.get("reason") and status["time"] >= (job.launched or 0):
            words.append(f"It stopped because {status['reason']}.")
        return " ".join(["Cancelled.", *words])

    def _result(self, job: JobRecord, outcome: dict[str, Any] | None) -> dict[str, Any]:
        def followed(store: Store) -> FollowedRun:
            if job.id not in self._followed or self._followed[job.id].store.location != store.location:
                self._followed[job.id] = FollowedRun(store)
            return self._followed[job.id]

        if job.search:
            return searches.result(self.folders.sweep(job), job.search, followed)
        run = self.folders.run(job)
        return (
            results.of_run(followed(run.store)) if run.exists else results.of_values((outcome or {}).get("values", {}))
        )
