"""A store on a URI, which outlasts brief outages."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from typing import IO
from urllib.parse import parse_qsl, unquote

from runner.common import secrets
from runner.common.errors import ConfigError, StorageError, may_pass
from runner.common.periods import Period
from runner.storage.backend import Backend
from runner.storage.base import CHUNK_BYTES, Store
from runner.storage.folder import FolderBackend
from runner.storage.link import Link

_RETRY = "2min"
_PROBE = ".probe"


@functools.lru_cache(maxsize=64)
def _open_backend(scheme: str, bucket: str, query: str, pid: int) -> Backend:
    """One for each process, since a fork must not share its parent's connections."""
    options = dict(parse_qsl(query))
    label = f"{scheme}://{bucket}"
    try:
        link = Link(label, Period.parse(options.pop("retry", _RETRY), work=False, time=True, zero=True).seconds)
    except ValueError as error:
        raise ConfigError(f"The 'retry' of the storage {label}: {error}.") from None
    if scheme == "file":
        if bucket:
            raise ConfigError(f"Cannot open the storage {label}: a folder has three slashes, as in file:///data/runs.")
        return FolderBackend()
    # Each client is slow to import.
    if scheme == "s3":
        from runner.storage.s3 import S3Backend

        return S3Backend(bucket, options, link)
    from runner.storage import arrow

    return arrow.open_backend(scheme, bucket, options, link)


class RemoteStore(Store):
    """A prefix in an object store. It has no folder that could be missed, so writers go on after it is deleted."""

    is_distant = True
    poll_seconds = 2.0

    def __init__(self, location: str) -> None:
        secrets.refuse_in_uri(location, "The storage")
        self.location = location
        base, _, query = location.partition("?")
        scheme, _, path = base.partition("://")
        bucket, _, prefix = path.partition("/")
        self._bucket = (scheme, bucket, query)
        self._prefix = unquote(prefix).strip("/")
        _open_backend(*self._bucket, os.getpid())  # a wrong option is refused here

    @property
    def backend(self) -> Backend:
        """Not kept, since a store may be pickled or forked into another process."""
        return _open_backend(*self._bucket, os.getpid())

    def key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def child(self, name: str) -> Store:
        base, mark, query = self.location.partition("?")
        scheme, _, path = base.partition("://")
        return RemoteStore(f"{scheme}://{path.rstrip('/')}/{name.replace('%', '%25')}{mark}{query}")

    @property
    def parent(self) -> Store:
        base, mark, query = self.location.partition("?")
        scheme, _, path = base.partition("://")
        bucket, _, key = path.partition("/")  # file:// has no bucket
        above = key.rstrip("/").rpartition("/")[0]
        path = f"{bucket}/{above}".rstrip("/") or "/"
        return RemoteStore(f"{scheme}://{path}{mark}{query}")

    def reader(self, name: str) -> IO[bytes]:
        """A local copy, because torch seeks."""
        with contextlib.ExitStack() as on_error:
            copy = on_error.enter_context(_spool())
            self.backend.download(self.key(name), copy)
            on_error.pop_all()
        copy.seek(0)
        return copy

    @contextlib.contextmanager
    def _writer(self, name: str, durable: bool, batched: bool) -> Iterator[IO[bytes]]:
        # Gathered locally first, so that a request can be made again, and a writer that fails sends nothing.
        with _spool() as copy:
            yield copy
            size = copy.seek(0, os.SEEK_END)
            copy.seek(0)
            self.backend.upload(copy, size, self.key(name), durable)

    def sync(self, folder: str) -> None:
        """An object is durable once its upload has ended."""

    def copy_to(self, target: Store, name: str) -> None:
        if isinstance(target, RemoteStore) and target.backend is self.backend:
            with contextlib.suppress(OSError):  # S3 copies at most 5 GB by itself
                return self.backend.copy(self.key(name), target.key(name))
        return super().copy_to(target, name)

    def names(self, folder: str = "", *, after: str = "") -> list[str]:
        with self._listing(folder):
            found = set(self.backend.names(self.key(folder), after))
        return sorted(name for name in found if name > after and not name.startswith("."))

    def files(self) -> list[str]:
        """At any depth, and hidden ones too."""
        with self._listing(""):
            return [key.removeprefix(f"{self._prefix}/") for key in self.backend.files(self._prefix)]

    def has_files(self, name: str = "") -> bool:
        # Some S3 servers go on listing a folder for a while after its last file has gone.
        with self._listing(name):
            return any(self.backend.files(self.key(name))) or (bool(name) and self._modified(name) is not None)

    def _modified(self, name: str) -> float | None:
        return self.backend.modified(self.key(name))

    def _remove(self, name: str, is_object: bool) -> None:
        if is_object:
            self.backend.delete_object(self.key(name))
        else:
            self.backend.delete(self.key(name))

    def set_aside(self, name: str) -> str:
        target = self.parent.child(name)
        self.put(_PROBE, b"", durable=False)
        if not self.delete_object(_PROBE):  # or each try would leave another copy of the whole run
            raise StorageError(
                f"Cannot move {self.label} aside, since deleting is refused there. It is as it was. "
                "Allow deleting, or use another name."
            )
        for file in self.files():
            self.copy_to(target, file)
        cause = "something still writes there"
        try:
            self.backend.delete(self._prefix)
        except OSError as error:
            cause = str(error.strerror or error)
        if self.has_files():
            raise StorageError(
                f"{self.label} was copied to {target.label}, but could not be removed ({cause}). "
                "Remove it by hand, or use another name."
            )
        return target.location

    @contextlib.contextmanager
    def _listing(self, folder: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot list {self.child(folder).label.rstrip('/')}: {error.strerror or error}.", may_pass(error)
            ) from None


def _spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(2 * CHUNK_BYTES)
