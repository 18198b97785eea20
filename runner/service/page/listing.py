"""The table of runs: a user's jobs, and the runs and sweeps that share the storage."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from runner.common.errors import RunnerError
from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.service.page import standing
from runner.service.page.subjects import Subject, Subjects
from runner.service.store.database import JobRecord
from runner.storage import Store, open_store
from runner.tracking.report import facts
from runner.tracking.report.facts import Facts

_COARSEST_CLOCK = 2.0  # of a file system. A folder that changed more lately may change again within the same tick.


class _Known(NamedTuple):
    stamp: object
    row: Facts | None


class Listing:
    """A run that is not live is read again only once its folder has changed."""

    def __init__(self, subjects: Subjects) -> None:
        self._subjects = subjects
        self._known: dict[str, _Known] = {}

    def rows(self, user: str, user_name: str) -> dict[str, Facts]:
        records = self._subjects.records
        resumes = standing.resumes(records)
        storage = self._subjects.storage
        rows = {}
        for name in storage.names():
            row = self._row(os.path.join(storage.location, name), name)
            if row and (row["state"] in standing.LIVE or name in resumes):
                row = row | {"state": standing.shared_state(storage.child(name), row["state"], resumes.get(name))}
            if row:
                rows[name] = row
        titles = {f"model/{each['id']}": title(each) for each in records.all(user, "model")}
        for job in records.jobs(user):
            if job.owner in titles:
                rows[job.id] = self._of_job(job) | {"title": job_title(titles[job.owner], job), "owner": user_name}
        return rows

    def _of_job(self, job: JobRecord) -> Facts:
        row = self._row(self._subjects.folders.run(job).store.location, job.id) if job.action == "train" else None
        if not row:
            scores = job_scores(job)
            best = {"metric": next(iter(scores)), "value": next(iter(scores.values()))} if scores else None
            row = {"kind": "job", "progress": float(job.status == "Done"), "best": best, "settings": {}}
        return row | {"name": job.id, "state": standing.job_state(job), "created": job.created_on}

    def _row(self, location: str, name: str) -> Facts | None:
        stamp = _stamp(location)
        known = self._known.get(location)
        if known and stamp is not None and known.stamp == stamp:
            return known.row
        row = self._read(open_store(location), name)
        is_live = row and row["state"] in standing.LIVE
        self._known[location] = _Known(None if is_live else stamp, row)
        return row

    def _read(self, store: Store, name: str) -> Facts | None:
        try:
            if RunDir(store).exists:
                row = facts.row(RunDir(store))
                row["stuck"] = row["state"] == "running" and standing.is_stuck(store)
            elif SweepDir(store).exists:
                with self._subjects.opened(Subject(name, store)) as memory:
                    row = facts.row(memory.stored or SweepDir(store))
            else:
                return None
            return row | {"name": name, "title": name, "owner": owner(store)}
        except (RunnerError, OSError):  # it is damaged, of a later format, or just being deleted; its own view says so
            if not RunDir(store).exists and not SweepDir(store).exists:
                return None
            blank: Facts = {"progress": 0, "best": None, "settings": {}, "created": "", "owner": ""}
            return blank | {"name": name, "title": name, "kind": "unreadable", "state": "unreadable"}


def title(model: Facts) -> str:
    return model["name"] or model["network_arch"]


def job_title(model_title: str, job: JobRecord) -> str:
    return f"{model_title} · {'AutoML' if job.search else job.action} {job.id[:8]}"


def job_scores(job: JobRecord) -> dict[str, float]:
    """Those of an evaluation."""
    found = job.result.get("kpi", []) if job.action == "evaluate" else []
    return {each["metric"]: value for each in found for value in each["values"].values()}


def owner(store: Store) -> str:
    """The account that made the folder."""
    folder = Path(store.location)
    try:
        return folder.owner()
    except KeyError:  # this machine has no name for it
        return str(folder.stat().st_uid)


def _stamp(folder: str) -> object:
    """It changes with a run's status or record, and with its lease. None where it cannot be trusted to."""
    stamp = []
    for path in (folder, os.path.join(folder, "claims")):
        try:
            found = os.stat(path)
        except OSError:
            continue
        if abs(time.time() - found.st_mtime) < _COARSEST_CLOCK:
            return None
        stamp.append((found.st_ino, found.st_mtime_ns))
    return stamp
