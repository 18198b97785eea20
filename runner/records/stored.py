"""What a stored run and a stored sweep have in common."""

import contextlib
import time
from pathlib import Path
from typing import Any

from runner.common.errors import ConfigError
from runner.records import html, lease, removal
from runner.storage import Store, is_uri


class Stored:
    """The directory of a run or of a sweep, which may not exist yet."""

    RECORD: str  # the file that makes a folder one of these

    def __init__(self, store: Store) -> None:
        self.store = store

    @property
    def exists(self) -> bool:
        return self.RECORD in self.store.names()

    @property
    def is_taken(self) -> bool:
        """By something else. Raises for what `runner rm` has left, which has a remedy of its own."""
        if self.exists or not removal.has_contents(self.store):
            return False
        self.refuse_if_half_removed()
        return not removal.holds_remains(self.store)

    def refuse_if_half_removed(self) -> None:
        if removal.is_cut_short(self.store):
            raise ConfigError(f"{self.store.label} is half removed. Finish that with: runner rm {self.store.quoted}")

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        """For the command that runs it: the block ends in RunFailed if the directory is deleted or moved meanwhile."""
        return removal.guarded(self.store, self.RECORD)

    @property
    def name(self) -> str:
        """The name of its directory."""
        return self.store.name

    @property
    def dir(self) -> Path | str:
        """Its directory: a Path, or a URI for remote storage."""
        return self.store.location if is_uri(self.store.location) else Path(self.store.location)

    @property
    def status(self) -> dict[str, Any]:
        """The driver's last word, corrected where the driver has died without one."""
        status = self.store.get_record("status.json") or {"state": "running"}
        if status["state"] in ("pending", "running") and not lease.holder(self.store):
            return status | {"state": "stopped", "reason": "its command ended without a word, as when it is killed"}
        return status

    @property
    def state(self) -> str:
        """One of `pending`, `running`, `finished`, `stopped` and `failed`, or for a sweep's trial also `pruned`."""
        return self.status["state"]

    def summary(self) -> dict[str, Any]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return html.of(self.summary(), self.store.label)


def write_status(store: Store, status: dict[str, Any]) -> None:
    store.put_record("status.json", status | {"time": time.time()})
