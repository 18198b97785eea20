"""Writing a file of weights while holding one tensor at a time. Neither format's own library can."""

import functools
import io
import json
import math
import mmap
import tempfile
from typing import IO, Any

import safetensors.torch
import torch

from runner.checkpoint import unread
from runner.checkpoint.restoring import tensors_in
from runner.device import serialization

_ALIGNMENT = 64


def save_safetensors(tensors: dict[str, torch.Tensor], metadata: dict[str, str], file: IO[bytes]) -> None:
    """The format is the length of a JSON header, the header, and the tensors' bytes."""
    keys = sorted(tensors, key=lambda key: (-tensors[key].dtype.itemsize, key))  # which keeps each one aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key in keys:
        tensor = tensors[key]
        start, end = end, end + _size(tensor)
        header[key] = {"dtype": _name_of(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for key in keys:
        _write(tensors[key], file)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"sample": torch.empty(1, dtype=dtype)}))
    return entry["dtype"]


def save_torch(state: Any, file: IO[bytes], scratch: str | None) -> None:
    """torch.save needs every tensor at once. So they go to a file in `scratch` first, whose pages stand for them."""
    waiting = [each for each in tensors_in(state) if isinstance(each, unread.Unread) and _size(each)]
    with tempfile.TemporaryFile(dir=scratch) as spool:
        offsets = {}
        for tensor in waiting:
            offsets[id(tensor)] = spool.tell()
            _write(tensor, spool)
            spool.write(bytes(-spool.tell() % _ALIGNMENT))
        spool.write(b"\0")  # an empty file cannot be mapped
        spool.flush()
        pages = mmap.mmap(spool.fileno(), 0)

    def spooled(_: object, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in offsets:
            return unread.read(tensor)
        flat = torch.frombuffer(pages, dtype=tensor.dtype, count=math.prod(tensor.shape), offset=offsets[id(tensor)])
        return flat.view(tensor.shape)

    content = serialization.encode(serialization.mapped(state, spooled), "the export")
    torch.save(content, _DroppingPages(file, pages))  # type: ignore[arg-type]


class _DroppingPages(io.RawIOBase):
    """Pages that have been written out would still count as this process's memory."""

    def __init__(self, file: IO[bytes], pages: mmap.mmap) -> None:
        self._file = file
        self._pages = pages

    def write(self, data: Any) -> int:
        self._file.write(data)
        self._pages.madvise(mmap.MADV_DONTNEED)
        return len(data)


def _size(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _write(tensor: torch.Tensor, file: IO[bytes]) -> None:
    file.write(serialization.host_bytes(unread.read(tensor)))
