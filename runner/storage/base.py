"""The one way to a run's files: whole objects that are put, read, listed and deleted.

Callers never rename or append, so a folder and an object store behave alike.
"""

import contextlib
import itertools
import json
import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO, Any, TypeVar

from runner.common.errors import ConfigError, StorageError, may_pass
from runner.common.log import warn

T = TypeVar("T")
FORMAT = 1  # of every record and history segment. A checkpoint's manifest may have a later one.
CHUNK_BYTES = 1 << 23
# Called during a long transfer or a retry, so that a worker's watchdog does not take it for a hang.
on_progress: ContextVar[Callable[[], object]] = ContextVar("on_progress", default=lambda: None)


def is_uri(location: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]*://", location))


def pour(source: IO[bytes], target: IO[bytes]) -> None:
    while chunk := source.read(CHUNK_BYTES):
        target.write(chunk)
        on_progress.get()()


class Store(ABC):
    """A folder, or a prefix in an object store. Names are relative to it, and may hold slashes."""

    location: str
    is_distant: bool  # an object store or a network mount, where each look is a request to a server
    poll_seconds: float  # how often it is reasonable to look for news

    @abstractmethod
    def child(self, name: str) -> "Store": ...

    @property
    @abstractmethod
    def parent(self) -> "Store":
        """A root, or a bucket, is its own parent."""

    @abstractmethod
    def reader(self, name: str) -> IO[bytes]:
        """One version of an object, even while it is replaced. Raises FileNotFoundError for a missing one."""

    @abstractmethod
    def _writer(self, name: str, durable: bool, batched: bool) -> contextlib.AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def sync(self, folder: str) -> None:
        """Make the names of a folder's `batched` and copied objects survive a power cut."""

    @abstractmethod
    def names(self, folder: str = "", *, after: str = "") -> list[str]:
        """A folder's direct children that sort after `after`, in order; none if it is missing."""

    @abstractmethod
    def has_files(self, name: str = "") -> bool:
        """Whether this is a file, or a folder with one at any depth."""

    @abstractmethod
    def _modified(self, name: str) -> float | None: ...

    @abstractmethod
    def _remove(self, name: str, is_object: bool) -> None:
        """Raises OSError if anything stays."""

    @abstractmethod
    def set_aside(self, name: str) -> str:
        """Give this whole folder another name beside its own, and return its new location."""

    @contextlib.contextmanager
    def followed(self) -> Iterator[Callable[[], "Store | None"]]:
        """Gives a function that finds this folder after someone has moved it, where the storage can tell."""
        yield lambda: None

    @property
    def name(self) -> str:
        return self.location.partition("?")[0].rstrip("/").rpartition("/")[2]

    @property
    def label(self) -> str:
        """The location for messages: short, and without a URI's options."""
        return self.reference.partition("?")[0] if is_uri(self.location) else self.reference

    @property
    def reference(self) -> str:
        """The location for a command that is typed here."""
        if is_uri(self.location):
            return self.location
        try:
            return min(self.location, os.path.relpath(self.location), key=len)
        except FileNotFoundError:  # the working folder has been deleted
            return self.location

    @property
    def quoted(self) -> str:
        return shlex.quote(self.reference)

    def move_aside(self, suffix: str) -> "Store":
        """Rename this folder to the first `NAME.SUFFIX-N` that is free, and return that."""
        taken = self.parent.names()
        names = (f"{self.name}.{suffix}-{count}" for count in itertools.count(1))
        name = next(name for name in names if name not in taken)
        self.set_aside(name)
        return self.parent.child(name)

    def copy_to(self, target: "Store", name: str) -> None:
        """Give another folder this object, under the same name, as a `batched` write."""
        try:
            with self.reader(name) as source, target.writer(name, batched=True) as file:
                pour(source, file)
        except OSError as error:
            raise StorageError(f"Cannot read {name} in {self.label}: {error}.", may_pass(error)) from None

    @contextlib.contextmanager
    def writer(self, name: str, *, durable: bool = True, batched: bool = False) -> Iterator[IO[bytes]]:
        """`durable` objects survive a power cut. Heartbeats need not, and are cheaper.

        A `batched` one does so only after a `sync` of its folder, which serves for any number of them.
        """
        try:
            with self._writer(name, durable, batched) as file:
                yield file
        except OSError as error:
            raise StorageError(
                f"Cannot write {name} in {self.label}: {error.strerror or error}.", may_pass(error)
            ) from None

    def put(self, name: str, data: bytes, *, durable: bool = True) -> None:
        with self.writer(name, durable=durable) as file:
            file.write(data)

    def delete(self, name: str) -> bool:
        """Remove an object or a whole folder, if it is there. A refusal is warned of, and gives False."""
        return self._try_to_remove(name, is_object=False)

    def delete_object(self, name: str) -> bool:
        """As `delete`, and in a single request, for a name that is known to be no folder."""
        return self._try_to_remove(name, is_object=True)

    def _try_to_remove(self, name: str, is_object: bool) -> bool:
        try:
            self._remove(name, is_object)
        except ConnectionError:
            return False  # the outage has been warned of
        except OSError as error:
            # Without the object's own name, so that it is said once and not for each checkpoint.
            folder = self.child(name.partition("/")[0]) if "/" in name else self
            warn(f"Cannot delete in {folder.label} ({error.strerror or error}), so old files stay there.")
            return False
        return True

    def exists(self, name: str) -> bool:
        """For a small object that another machine may just have made, such as a request to stop."""
        return self.get(name) is not None

    def _read(self, name: str) -> bytes:
        with self.reader(name) as file:
            return file.read()

    def get(self, name: str) -> bytes | None:
        return self._unless_missing(self._read, name)

    def modified(self, name: str) -> float | None:
        """When an object was last written, by the storage's clock. None if it is missing."""
        return self._unless_missing(self._modified, name)

    def _unless_missing(self, look: Callable[[str], T], name: str) -> T | None:
        try:
            return look(name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StorageError(
                f"Cannot read {name} in {self.label}: {error.strerror or error}.", may_pass(error)
            ) from None

    def put_record(self, name: str, record: dict[str, Any], *, durable: bool = True) -> None:
        self.put(name, json.dumps({"format": FORMAT, **record}, indent=1).encode() + b"\n", durable=durable)

    def get_record(
        self, name: str, *, unreadable: dict[str, Any] | None = None, newest: int = FORMAT
    ) -> dict[str, Any] | None:
        """None for a record that is missing, and `unreadable` for one that is there but damaged."""
        data = self.get(name)
        if data is None:
            return None
        try:
            record = json.loads(data)
        except ValueError:
            return unreadable
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            return unreadable
        self.check_format(name, record.pop("format"), newest)
        return record

    def check_format(self, name: str, version: int, newest: int = FORMAT) -> None:
        if version > newest:
            raise ConfigError(
                f"{self.label}/{name} has format {version}, and this runner reads up to {newest}. Upgrade runner."
            )
