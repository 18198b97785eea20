"""Finding what an address of the page names, and keeping what has been read of it."""

import contextlib
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from runner.records.run import RunDir
from runner.records.sweep import SweepDir, kind_of
from runner.service.errors import missing
from runner.service.page.ledger import Ledger
from runner.service.store.database import JobRecord, Records
from runner.service.store.paths import Folders
from runner.storage import Store, open_store
from runner.tracking.report.followed import FollowedRun, FollowedSweep

_MOST_KEPT = 3000  # runs and sweeps
_MOST_VALUES = 50_000_000  # of their histories, at 16 to 20 bytes each


@dataclass(frozen=True)
class Subject:
    """A run or sweep that shares the storage, one of the user's jobs, or a trial of either."""

    path: str  # NAME or JOB, with /TRIAL after it for a trial
    store: Store
    job: JobRecord | None = None
    sweep: "Subject | None" = None  # of a trial


@dataclass
class Memory:
    """What has been read of one subject. `stored` is None for a job or a trial that has no directory yet."""

    stored: FollowedRun | FollowedSweep | None = None
    identity: object = None
    values: int = 0
    ledgers: dict[str, Ledger] = field(default_factory=lambda: defaultdict(Ledger))
    lock: threading.RLock = field(default_factory=threading.RLock)


class Subjects:
    """Those that were looked at longest ago are forgotten first."""

    def __init__(self, records: Records, folders: Folders) -> None:
        self.records = records
        self.folders = folders
        self.storage = open_store(folders.storage)
        self._memories: OrderedDict[str, Memory] = OrderedDict()
        self._values = 0
        self._lock = threading.Lock()

    def find(self, user: str, path: str) -> Subject:
        name, is_trial, trial = path.partition("/")
        if not _is_plain(name) or (is_trial and not _is_plain(trial)):
            raise missing("run")
        store = self.storage.child(name)
        if kind_of(store):
            subject = Subject(name, store)
        else:
            job = self.records.find_job(user, name)
            if not job or job.owner.startswith("run/"):  # such a job only resumes a shared run
                raise missing("run")
            subject = Subject(name, self.folders.run(job).store, job)
        return self._trial(subject, trial) if is_trial else subject

    @contextlib.contextmanager
    def opened(self, subject: Subject) -> Iterator[Memory]:
        """One request at a time has it."""
        location = subject.store.location
        with self._lock:
            memory = self._memories.setdefault(location, Memory())
            self._memories.move_to_end(location)
        with memory.lock:
            _refresh(memory, subject.store)
            yield memory
            values = memory.stored.values_held if isinstance(memory.stored, FollowedRun) else 0
        with self._lock:
            if self._memories.get(location) is memory:
                self._values += values - memory.values
                memory.values = values
            while len(self._memories) > _MOST_KEPT or (self._values > _MOST_VALUES and len(self._memories) > 1):
                self._values -= self._memories.popitem(last=False)[1].values

    def _trial(self, sweep: Subject, name: str) -> Subject:
        store = sweep.store.child(name)
        if kind_of(sweep.store) is not SweepDir:
            raise missing("trial")
        if kind_of(store) is not RunDir:
            with self.opened(sweep) as memory:
                if not isinstance(memory.stored, FollowedSweep) or not memory.stored.trial(name):
                    raise missing("trial")
        return Subject(f"{sweep.path}/{name}", store, None, sweep)


def _is_plain(name: str) -> bool:
    """One that can only be a folder directly in the storage."""
    encoded = name.encode(errors="replace")
    is_a_name = 0 < len(encoded) <= 255 and encoded.decode() == name and not {"/", "\0"} & set(name)
    return is_a_name and not name.startswith(".")


def _refresh(memory: Memory, store: Store) -> None:
    """A resume may change the record, and another run may have taken the name."""
    kind = kind_of(store)
    if kind is None:
        memory.stored = memory.identity = None
        return
    record = kind(store).record
    identity = kind, record.get("id"), record["created"]
    if memory.stored is None or identity != memory.identity:
        memory.stored = FollowedRun(store) if kind is RunDir else FollowedSweep(store)
        memory.identity = identity
    memory.stored.record = record
