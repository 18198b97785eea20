"""A store on a folder."""

import contextlib
import errno
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from propcache.api import cached_property

from runner.common.errors import StorageError, may_pass
from runner.storage import mounts
from runner.storage.base import Store

# How a file system says that it does not sync folders, or that we may write in one but not open it.
_REFUSALS = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM}
# It is gone already, someone is still writing there, or NFS keeps a file until its reader closes it.
_NOT_DENIED = {errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.ENOTEMPTY, errno.EBUSY}


class LocalStore(Store):
    """Writing makes any folders that are missing, but never the store's own for a second time.

    So once someone deletes or moves a run's directory, each of its writers fails, and none builds part of it again.
    """

    def __init__(self, location: str, anchor: Path | None = None) -> None:
        """`anchor` is a folder that is known to have existed: this one, or one above it."""
        self.location = os.path.abspath(os.path.expanduser(location))
        self.root = Path(self.location)
        self._anchor = anchor
        if anchor is None and os.path.isdir(self.location):
            self._anchor = self.root

    @cached_property
    def is_distant(self) -> bool:  # type: ignore[override]
        return mounts.network_kind(self.location) is not None

    @cached_property
    def poll_seconds(self) -> float:  # type: ignore[override]
        return 2.0 if self.is_distant else 0.1

    def child(self, name: str) -> Store:
        return LocalStore(str(self.root / name), self._anchor)

    @property
    def parent(self) -> Store:
        return LocalStore(str(self.root.parent))

    def reader(self, name: str) -> IO[bytes]:
        path = self.root / name
        try:
            return mounts.fresh(lambda: path.open("rb"))
        except FileNotFoundError:
            if not self.is_distant:
                raise
        mounts.revalidate(path.parent)
        return mounts.fresh(lambda: path.open("rb"))

    def _read(self, name: str) -> bytes:
        return mounts.fresh(functools.partial(super()._read, name))  # a handle can go stale after it was opened too

    def _modified(self, name: str) -> float | None:
        # An open file, since NFS answers for a mere name from what it remembers.
        with contextlib.suppress(IsADirectoryError), self.reader(name) as file:
            return os.fstat(file.fileno()).st_mtime
        return None

    def exists(self, name: str) -> bool:
        if not self.is_distant:
            return super().exists(name)
        folder, _, last = name.rpartition("/")
        return last in self.names(folder)  # a FUSE client forgets nothing when a folder is only opened

    def _writer(self, name: str, durable: bool, batched: bool) -> contextlib.AbstractContextManager[IO[bytes]]:
        return replacing(self.prepare(name), durable, batched)

    def prepare(self, name: str) -> Path:
        """An object's path, in a folder that exists."""
        path = self.root / name
        self._make_folder(path.parent)
        self._anchor = self.root
        return path

    def _make_folder(self, folder: Path) -> None:
        if folder.is_dir():
            return
        if folder == self._anchor:
            raise FileNotFoundError(errno.ENOENT, "the directory has been deleted or moved")
        self._make_folder(folder.parent)
        try:
            folder.mkdir()
        except FileExistsError:
            if folder.is_dir():
                return  # another writer has just made it, and syncs it
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
        # Even for a heartbeat, since a later durable object may lie in the same folder.
        _sync_folder(folder.parent)

    def sync(self, folder: str) -> None:
        try:
            _sync_folder(self.root / folder)
        except OSError as error:
            raise StorageError(f"Cannot write {folder} in {self.label}: {error.strerror}.", may_pass(error)) from None

    def names(self, folder: str = "", *, after: str = "") -> list[str]:
        listing = mounts.listing if self.is_distant else os.listdir
        try:
            return sorted(name for name in listing(self.root / folder) if name > after and not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise StorageError(f"Cannot list {self.child(folder).label}: {error.strerror}.", may_pass(error)) from None

    def has_files(self, name: str = "") -> bool:
        return (self.root / name).is_file() or any(files for _, _, files in os.walk(self.root / name))

    def _remove(self, name: str, is_object: bool) -> None:
        remove(self.root / name)

    def copy_to(self, target: Store, name: str) -> None:
        if not isinstance(target, LocalStore):
            super().copy_to(target, name)
            return
        # No object is ever changed in place, so a link is as good as a copy.
        try:
            os.link(self.root / name, target.prepare(name))
        except OSError:
            super().copy_to(target, name)

    def set_aside(self, name: str) -> str:
        try:
            moved = self.root.rename(self.root.with_name(name))
        except OSError as error:
            raise StorageError(f"Cannot rename {self.label} to {name}: {error.strerror}.", may_pass(error)) from None
        self.parent.sync("")
        self._anchor = None  # the name is free for a new run
        return str(moved)

    @contextlib.contextmanager
    def followed(self) -> Iterator[Callable[[], Store | None]]:
        with contextlib.ExitStack() as stack:
            try:
                descriptor = os.open(self.root, os.O_RDONLY)
            except OSError:
                yield lambda: None
            else:
                stack.callback(os.close, descriptor)
                yield lambda: _behind(descriptor)


@contextlib.contextmanager
def replacing(path: Path, durable: bool, batched: bool = False) -> Iterator[IO[bytes]]:
    """An object store's put is all or nothing. A folder gets the same from a rename."""
    # Nodes that share a mount may have the same process ids.
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    if durable and not batched:
        _sync_folder(path.parent)


def remove(path: Path) -> None:
    """As much of a file or a folder as can be removed. Then a refusal is raised."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)  # what is left tells why
        else:
            path.unlink()
    except OSError as error:
        if error.errno not in _NOT_DENIED:
            raise


def _behind(descriptor: int) -> Store | None:
    """Where an open folder lies now. Only Linux tells."""
    try:
        path = os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return None
    return LocalStore(path) if os.path.isdir(path) else None


def _sync_folder(folder: Path) -> None:
    """A file's own fsync does not cover its name."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
