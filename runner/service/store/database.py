"""The service's own records, in SQLite. What a run has done is in its directory, not here."""

import contextlib
import dataclasses
import json
import sqlite3
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.service.errors import Refused, missing
from runner.storage import mounts

VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE users (id TEXT PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE things (user TEXT, kind TEXT, id TEXT, body TEXT NOT NULL, PRIMARY KEY (user, kind, id));
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, user TEXT, owner TEXT, open INTEGER, body TEXT, shown TEXT
);
CREATE INDEX jobs_of_owner ON jobs (user, owner);
CREATE INDEX open_jobs ON jobs (open);
PRAGMA user_version = {VERSION};
COMMIT;
"""
Resource = dict[str, Any]  # a model, a data set or a spec, as its JSON


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclasses.dataclass
class JobRecord:
    """All that the service knows of a job. The records store these fields by name."""

    id: str
    user: str
    owner: str  # model/ID, dataset/ID or run/NAME
    action: str
    parent_id: str | None
    order: dict[str, Any]  # what its process is to do
    workers: int = 1
    notes: list[str] = dataclasses.field(default_factory=list)  # about what has no effect
    status: str = "Pending"
    message: str = "Queued."
    result: dict[str, Any] = dataclasses.field(default_factory=dict)  # as last read from its run
    launches: int = 0
    losses: int = 0  # of its process, since it was posted or resumed
    launched: float | None = None  # set while a process may be at work on it
    gpus: list[str] = dataclasses.field(default_factory=list)
    created_on: str = dataclasses.field(default_factory=now)
    last_modified: str = ""

    @property
    def is_open(self) -> bool:
        return self.status in ("Pending", "Running") or self.launched is not None

    @property
    def search(self) -> dict[str, Any]:
        """What an AutoML job is to search. It is empty for any other job."""
        return self.order.get("automl", {})

    def set_status(self, status: str, message: str) -> None:
        self.status = status
        self.message = message

    def shown(self) -> dict[str, Any]:
        blank: dict[str, object] = dict.fromkeys(("epoch", "max_epoch", "eta", "time_per_epoch")) | {
            "kpi": [],
            "graphical": [],
        }
        between = "\n" if "\n" in self.message else " "  # or a note would read as the end of a traceback
        status = {"message": between.join([self.message, *self.notes]), "status": self.status}
        keys = ("id", "parent_id", "action", "status", "created_on", "last_modified")
        return {key: getattr(self, key) for key in keys} | {"result": blank | self.result | {"detailed_status": status}}


class Records:
    """Every method takes the user, so that no caller can forget whose records it may see."""

    def __init__(self, file: Path) -> None:
        file.touch(0o600)  # it holds the secret that signs tokens
        self._lock = threading.RLock()
        try:
            self._db = sqlite3.connect(file, check_same_thread=False, isolation_level=None)
            if mount := mounts.network_kind(file):
                self._take_on_mount(file, mount)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._db.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise ConfigError(f"Cannot open the service's records in {file}: {error}.") from None
        if version > VERSION:
            raise ConfigError(f"{file} has format {version}, and this runner reads up to {VERSION}. Upgrade runner.")

    def _take_on_mount(self, file: Path, mount: str) -> None:
        """One lock for the server's whole life. On a mount, each new one is a request, and may be refused."""
        try:
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        except sqlite3.OperationalError as error:
            raise ConfigError(
                f"Cannot lock the service's records in {file}: {error}. They lie on a network mount ({mount}). "
                "Mount it with file locks, or if a server has just died, wait until its lock expires."
            ) from None
        warn(
            f"The service's records lie on a network mount ({mount}), where SQLite is only as safe as the mount's "
            f"locks and syncs. Back up {file} while the server is stopped."
        )

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock:
            is_outermost = not self._db.in_transaction
            if is_outermost:
                self._run("BEGIN")
            try:
                yield
                if is_outermost:
                    self._run("COMMIT")
            finally:
                if is_outermost:  # a failed commit leaves it open, and later ones would be lost inside it
                    self._db.rollback()

    def setting(self, name: str, default: str) -> str:
        """The first default stays for good."""
        self._run("INSERT OR IGNORE INTO settings VALUES (?, ?)", name, default)
        return self._run("SELECT value FROM settings WHERE name = ?", name)[0]

    def note_user(self, user: str, name: str) -> None:
        self._run("INSERT OR IGNORE INTO users VALUES (?, ?)", user, name)

    def put(self, user: str, kind: str, id: str, body: Resource) -> None:
        sql = "INSERT INTO things VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET body = excluded.body"
        self._run(sql, user, kind, id, json.dumps(body))

    def find(self, user: str, kind: str, id: str) -> Resource | None:
        found = self._run("SELECT body FROM things WHERE user = ? AND kind = ? AND id = ?", user, kind, id)
        return json.loads(found[0]) if found else None

    def get(self, user: str, kind: str, id: str) -> Resource:
        found = self.find(user, kind, id)
        if found is None:
            raise missing(kind)
        return found

    def all(self, user: str, kind: str) -> list[Resource]:
        bodies = self._run("SELECT body FROM things WHERE user = ? AND kind = ? ORDER BY rowid", user, kind)
        return [json.loads(body) for body in bodies]

    def delete(self, user: str, kind: str, id: str) -> None:
        """With its specs and jobs."""
        with self.transaction():
            self._run("DELETE FROM things WHERE user = ? AND kind = ? AND id = ?", user, kind, id)
            self._run("DELETE FROM things WHERE user = ? AND kind = 'spec' AND id LIKE ?", user, f"{kind}/{id}/%")
            self._run("DELETE FROM jobs WHERE user = ? AND owner = ?", user, f"{kind}/{id}")

    def put_job(self, job: JobRecord) -> None:
        job.last_modified = now()
        self._run(
            "INSERT INTO jobs (id, user, owner, open, body, shown) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) "
            "DO UPDATE SET open = excluded.open, body = excluded.body, shown = excluded.shown",
            *(job.id, job.user, job.owner, job.is_open, json.dumps(vars(job)), json.dumps(job.shown())),
        )

    def find_job(self, user: str, id: str) -> JobRecord | None:
        return next(iter(self._jobs("user = ? AND id = ?", user, id)), None)

    def job(self, user: str, id: str, owner: str | None = None) -> JobRecord:
        found = self.find_job(user, id)
        if not found or owner not in (None, found.owner):
            raise missing("job")
        return found

    def jobs(self, user: str, owner: str | None = None) -> list[JobRecord]:
        return self._jobs("user = ? AND owner = ?", user, owner) if owner else self._jobs("user = ?", user)

    def job_ids(self, user: str, owner: str) -> list[str]:
        return self._run("SELECT id FROM jobs WHERE user = ? AND owner = ? ORDER BY number", user, owner)

    def shown_jobs(self, user: str, owner: str, skip: int, size: int | None) -> bytes:
        """As a JSON list. Clients poll long ones, so SQLite joins what is JSON already, without Python's lock."""
        rows = "SELECT shown FROM jobs WHERE user = ? AND owner = ? ORDER BY number LIMIT ? OFFSET ?"
        sql = f"SELECT CAST('[' || coalesce(group_concat(shown), '') || ']' AS BLOB) FROM ({rows})"
        return self._run(sql, user, owner, -1 if size is None else size, skip)[0]

    def job_count(self, user: str, owner: str) -> int:
        return self._run("SELECT count(*) FROM jobs WHERE user = ? AND owner = ?", user, owner)[0]

    def open_jobs(self) -> list[JobRecord]:
        """Everyone's, oldest first: for the queue."""
        return self._jobs("open = 1")

    def delete_job(self, job: JobRecord) -> None:
        self._run("DELETE FROM jobs WHERE id = ?", job.id)

    def _jobs(self, condition: str, *values: object) -> list[JobRecord]:
        return [
            JobRecord(**json.loads(body))
            for body in self._run(f"SELECT body FROM jobs WHERE {condition} ORDER BY number", *values)
        ]

    def _run(self, sql: str, *values: object) -> list[Any]:
        with self._lock:
            try:
                return [row[0] for row in self._db.execute(sql, values).fetchall()]
            except sqlite3.OperationalError as error:  # another program's lock, or a full disk
                raise Refused(f"The service's records cannot be used now: {error}. Nothing was changed.", 503) from None
