"""Writing the files of a checkpoint or of a base, and noting each one's size and checksum."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO, Any

import torch

from runner.checkpoint.restoring import tensors_in
from runner.device import serialization
from runner.distributed.group import Group
from runner.storage import Store
from runner.watchdog.heartbeat import Phase

MAPPED_BYTES = 1 << 20  # a smaller file is read at once
_as_on_host: ContextVar[bool] = ContextVar("as_on_host", default=False)
# A file notes each tensor's device. Weights that say "cpu" load on any machine, and need no copy on the host for it.
torch.serialization.register_package(7, lambda _: "cpu" if _as_on_host.get() else None, lambda *_: None)


class FolderWriter:
    """One rank's writes to one folder. `facts` has what a manifest says of each file."""

    def __init__(self, store: Store, folder: str, group: Group) -> None:
        self.store = store
        self.folder = folder
        self.group = group
        self.facts: dict[str, dict[str, Any]] = {}

    def save(self, name: str, content: object, *, as_on_host: bool, compact: bool = False) -> None:
        """`compact` saves a kilobyte on a small file with no tensors, which counts beside a small adapter."""
        if compact and next(tensors_in(content), None) is None:
            data = serialization.without_archive(content)
            if len(data) < MAPPED_BYTES:
                with self._opened(name) as file:
                    file.write(data)
                return
        token = _as_on_host.set(as_on_host)
        try:
            with self._opened(name) as file:
                torch.save(content, file)
        finally:
            _as_on_host.reset(token)

    def save_shards(self, states: dict[str, Any]) -> dict[str, Any]:
        """Every rank must call it. Returns the states with stubs for their sharded tensors."""
        if self.group.mesh is None:
            return states
        from runner.checkpoint import dcp

        states, shards = dcp.take_out(states)
        with self.group.heartbeat.during(Phase.COLLECTIVE):
            dcp.write(shards, self._opened, self.group.control)
        return states

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        with (
            self.store.writer(f"{self.folder}/{name}", batched=True) as file,
            _Measured(file, self.group.heartbeat.tick).watched() as measured,
        ):
            yield measured
        self.facts[name] = {"bytes": measured.size, "sha256": measured.digest.hexdigest()}


class _Measured(io.RawIOBase):
    """Checksums what passes through, so that a file is never read back or held whole."""

    def __init__(self, file: IO[bytes], tick: Callable[[], None]) -> None:
        self.file = file
        self.tick = tick
        self.digest = hashlib.sha256()
        self.size = 0
        self.error: BaseException | None = None

    def write(self, data: Any) -> int:
        try:
            self.file.write(data)
        except BaseException as error:
            self.error = self.error or error
            raise
        self.digest.update(data)
        self.size += len(data)
        self.tick()
        return len(data)

    def tell(self) -> int:
        return self.size

    @contextlib.contextmanager
    def watched(self) -> Iterator["_Measured"]:
        try:
            yield self
        except RuntimeError as error:  # torch reports a full disk as "unexpected pos"
            raise self.error or error from None
