"""The private parts of torch.distributed.checkpoint: its writer's and its reader's file system, and its index."""

import contextlib
import functools
import io
import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import PurePosixPath
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from runner.common.errors import StorageError
from runner.storage import Store

FOLDER = "shards"
Opener = Callable[[str], AbstractContextManager[IO[bytes]]]
_RECORDS = "torch.distributed.checkpoint.metadata"
_FILES = "torch.distributed.checkpoint.filesystem"
_OTHER_NAMES = {("torch", "Size"), ("torch.serialization", "_get_layout"), (_FILES, "_StorageInfo")}


def writer_to(opener: Opener) -> dcp.FileSystemWriter:
    writer = dcp.FileSystemWriter(FOLDER, sync_files=False)
    writer.fs = _Files(opener)
    writer.path = FOLDER
    return writer


class _Files(FileSystem):
    """Lets the library use a Store. Only our manifest makes a checkpoint count, so nothing needs renaming."""

    def __init__(self, opener: Opener) -> None:
        self.opener = opener

    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Any:
        return self.opener(f"{FOLDER}/{PurePosixPath(path).name.removesuffix('.tmp')}")

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        pass

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        pass


class Reader(dcp.FileSystemReader):
    """Reads the shards in a checkpoint's folder. Its files stay open, since each opening may be a download."""

    def __init__(self, folder: Store) -> None:
        super().__init__(FOLDER)
        files = contextlib.ExitStack()
        weakref.finalize(self, files.close)
        opened = functools.cache(lambda name: files.enter_context(folder.reader(name)))
        self.fs = _Files(lambda name: contextlib.nullcontext(opened(name)))
        self._metadata = _MetadataOnly(io.BytesIO(folder.get(f"{FOLDER}/.metadata") or b"")).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._metadata


class _MetadataOnly(pickle.Unpickler):
    """Loading a checkpoint runs no code, and the library's index is a pickle."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # how early releases of Python 3.11 pickle a member of an enum
            return lambda kind, member: kind.__members__[member]
        if "." not in name and module in ("torch", "torch.serialization", _RECORDS, _FILES):
            found = super().find_class(module, name)
            is_record = isinstance(found, type) and found.__module__ == _RECORDS
            if is_record or isinstance(found, torch.dtype) or (module, name) in _OTHER_NAMES:
                return found
        raise StorageError(f"The index of a sharded checkpoint names {module}.{name}, so it is not loaded.")
