"""What a request does to jobs: post, cancel, resume, delete and download them."""

import shutil
import uuid
from typing import IO, Any

from runner.service.errors import Refused
from runner.service.jobs import download, moved
from runner.service.jobs.planner import Planner
from runner.service.jobs.queue import CANCELLED, Queue, orphaned
from runner.service.store.database import JobRecord, Resource
from runner.service.store.resources import Resources
from runner.service.tao import datasets
from runner.service.tao.specs import Form

_WORKING = ("train", "evaluate", "export", "inference")
_MOST_NAMED = 20


class Jobs:
    """Carries out requests about jobs, by changing their records. The queue then acts on those."""

    def __init__(self, resources: Resources, queue: Queue) -> None:
        self.resources = resources
        self.queue = queue
        self.records = resources.records
        self.folders = resources.folders

    def form(self, kind: str, resource: Resource, action: str) -> Form:
        if kind == "model":
            return self.resources.experiment(resource).form(action)
        return datasets.form(action)

    def put_spec(self, user: str, kind: str, id: str, action: str, spec: dict[str, Any]) -> None:
        resource = self.resources.own(user, kind, id)
        overrides, _ = self.form(kind, resource, action).read(spec)
        if action == "train":
            self.resources.experiment(resource).checked(overrides)
        with self.records.transaction():
            self.resources.own(user, kind, id)
            self.records.put(user, "spec", f"{kind}/{id}/{action}", spec)

    def post(self, user: str, kind: str, id: str, parent_id: str | None, actions: list[str]) -> list[str]:
        """Each is the next one's parent. A job keeps the spec and the data sets that were set when it was posted."""
        jobs: list[JobRecord] = []
        with self.records.transaction():
            resource = self.resources.own(user, kind, id)
            for action in actions:
                job = JobRecord(str(uuid.uuid4()), user, f"{kind}/{id}", action, parent_id, {})
                spec = self.records.find(user, "spec", f"{job.owner}/{action}") or {}
                overrides, idle = self.form(kind, resource, action).read(spec)
                if idle:
                    job.notes.append(_idle_note(idle))
                trained = self._training(job)
                if kind == "model" and action in _WORKING:
                    planner = Planner(self.resources, job, resource)
                    planner.plan(overrides, trained, self.queue.launcher.workers)
                    if action == "train" and resource["automl_enabled"]:
                        planner.plan_search(spec, is_alone=len(actions) == 1)
                self.records.put_job(job)
                jobs.append(job)
                parent_id = job.id
        self.queue.wake()
        return [job.id for job in jobs]

    def cancel(self, user: str, id: str, owner: str | None) -> None:
        with self.records.transaction():
            job = self.records.job(user, id, owner)
            if job.status in ("Pending", "Running"):
                job.set_status("Error", "Cancelled." if job.launched is None else CANCELLED)
                self.records.put_job(job)
        self.queue.wake()

    def resume(self, user: str, id: str, owner: str | None) -> None:
        """With the jobs below it that failed only because it did."""
        with self.records.transaction():
            job = self.records.job(user, id, owner)
            if job.status not in ("Error", "Pending"):
                raise Refused(f"The job is {job.status}. Only one that was cancelled or has failed can be resumed.")
            others = self.records.jobs(user)
            waiting = [job] if job.status == "Error" else []
            while waiting:
                job = waiting.pop()
                self._check_data(job)
                job.set_status("Pending", "Queued again.")
                job.losses = 0
                self.records.put_job(job)
                waiting += [each for each in others if each.status == "Error" and each.message == orphaned(job)]
        self.queue.wake()

    def delete(self, user: str, id: str, owner: str) -> JobRecord:
        if self.records.job(user, id, owner).status == "Error":
            self.resources.await_cancelled(user, owner)
        with self.records.transaction():
            job = self.records.job(user, id, owner)
            if job.is_open:
                state = "still saving" if job.status == "Error" else job.status
                raise Refused(f"The job is {state}. Cancel it, and wait for it.")
            for other in self.records.open_jobs():
                needed = moved.order_of(other, self.folders).get("run")
                if job.id == other.parent_id or needed == str(self.folders.run(job).dir):
                    raise Refused(f"The job {other.id} needs this one's result, and has not ended.")
            self.records.delete_job(job)
        shutil.rmtree(self.folders.job(job), ignore_errors=True)
        return job

    def pack(self, job: JobRecord, file: IO[bytes]) -> None:
        download.pack(job, self.folders, file)

    def _check_data(self, job: JobRecord) -> None:
        for id, digest in job.order.get("datasets", {}).items():
            if (self.records.find(job.user, "dataset", id) or {}).get("sha256") != digest:
                raise Refused(
                    f"The data set {id} has changed since the {job.action} job {job.id} was posted. "
                    "Upload the earlier archive again, or post a new job."
                )

    def _training(self, job: JobRecord) -> JobRecord | None:
        """The nearest train job above it."""
        while job.parent_id:
            parent = self.records.find_job(job.user, job.parent_id)
            if not parent:
                raise Refused(f"job: you have no job {job.parent_id}.")
            if parent.status == "Error":
                raise Refused(f"The {parent.action} job {parent.id} did not finish. Resume it first.")
            if parent.action == "train":
                return parent
            job = parent
        return None


def _idle_note(fields: list[str]) -> str:
    named = ", ".join(fields[:_MOST_NAMED])
    if len(fields) > _MOST_NAMED:
        named += f" and {len(fields) - _MOST_NAMED} more"
    return f"These fields have no effect here: {named}."
