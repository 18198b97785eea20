"""What a data set holds, found without reading a sample from it, and fingerprints of samples."""

import itertools
import math
import re
import types
import weakref
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from runner.data.stream import Stream
from runner.introspection import places, variables
from runner.introspection.accessors import GENERATORS
from runner.introspection.ownership import is_users
from runner.introspection.walk import Part, breadth_first

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic)
_ARRAYS = (torch.Tensor, np.ndarray)
_SEQUENCES = (list, tuple, deque)
_MOST_PARTS = 4096  # of one data set
_MOST_ITEMS = 32  # of one sequence
_MOST_ELEMENTS = 1 << 16  # of one array
_SELECTED = 509  # elements of a larger one
_DEEPEST = 5
# The modules of the run, its config, its records and the Trainer. A data set may hold those, but they are not data.
_TRAINING = (
    "runner.common.",
    "runner.storage.",
    "runner.config.",
    "runner.records.",
    "runner.lifecycle.",
    "runner.training.run",
    "pytorch_lightning.trainer.",
    "lightning.pytorch.trainer.",
)
_SHUFFLING = re.compile(r"(?i)shuffl|perm|choice|sampler|sample$|randint|randrange|multinomial|sort")
_RANK = re.compile(r"(?i)(^|_)(rank|procid|process_index|split_by_node)($|_)")


def parts(root: object) -> Iterator[Part]:
    """All that `root` can reach through attributes, small containers, closures and its own module's globals.

    What a class or a function holds has no owner.
    """
    for part, is_new in itertools.islice(breadth_first([Part("", root)], _inside), _MOST_PARTS):
        if not _is_closed(part.value) and (is_new or isinstance(part.value, _SCALARS)):
            yield part


def _is_closed(value: Any) -> bool:
    """The run and the Trainer, which a data module leads to, and tensors that have no plain elements."""
    kind = type(value)
    if kind in weakref.ProxyTypes or str(kind.__module__).startswith(_TRAINING):
        return True
    if not issubclass(kind, torch.Tensor):
        return False
    if torch.nn.parameter.is_lazy(value) or hasattr(kind, "placements"):
        return True
    return value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta


def _inside(part: Part) -> Iterator[Part]:
    name, value, owner = part
    if _is_closed(value) or isinstance(value, _SCALARS + GENERATORS + _ARRAYS):
        return
    if isinstance(value, Stream):
        yield Part(name, value.data, owner)
    if isinstance(value, type | types.FunctionType):
        owner = None
    elif not isinstance(value, (dict, *_SEQUENCES)):
        owner = value
    for label, read in places.inside(name, value):
        yield Part(label, read(), owner)
    if isinstance(value, type) and is_users(value.__module__):
        for method in ("__getitem__", "__getitems__", "__iter__", "__next__"):
            if method in vars(value):
                yield Part(f"{name}.{method}", vars(value)[method], None)


def description(root: object) -> int:
    """Equal where two data sets hold the same plain values. Generators are left out, since they choose no data."""
    return zlib.crc32(repr([crc for _, crc in plain_values(root)]).encode())


def plain_values(root: object) -> Iterator[tuple[str, int]]:
    """The name and a fingerprint of each that it holds."""
    for name, value, _ in parts(root):
        if isinstance(value, (*_SEQUENCES, dict)) and len(value) <= _MOST_ITEMS:
            yield name, fingerprint(len(value))  # its items are parts too
        elif isinstance(value, (*_SCALARS, *_ARRAYS, *_SEQUENCES, dict)):
            yield name, fingerprint(value, depth=_DEEPEST - 2)


def columns(root: object, length: int) -> list[Any]:
    """The arrays and lists that have a row for each sample."""
    found = []
    for _, value, _ in parts(root):
        has_rows = isinstance(value, list | tuple) or (isinstance(value, _ARRAYS) and value.ndim > 0)
        if has_rows and len(value) == length:
            found.append(value)
    return found


def mentions_rank(root: object) -> bool:
    """Whether its code, or a function that it holds, has a name such as `get_rank` or `RANK`."""
    for _, value, _ in parts(root):
        if isinstance(value, types.FunctionType) and any(map(_RANK.search, _words(value.__code__))):
            return True
    return False


def mentions_shuffling(root: object) -> bool:
    """Whether its code or the class of a part has a name that suggests a random order, such as `randperm`."""
    for _, value, _ in parts(root):
        words = _words(value.__code__) if isinstance(value, types.FunctionType) else [type(value).__name__]
        if any(map(_SHUFFLING.search, words)):
            return True
    return False


def mentions_processes(root: object) -> bool:
    """Whether its code asks how many loader processes there are, as it must to divide itself among them."""
    functions = (part.value for part in parts(root) if isinstance(part.value, types.FunctionType))
    words = {word for each in functions for word in _words(each.__code__)}
    return "split_by_worker" in words or ("num_workers" in words and any("worker_info" in each for each in words))


def _words(code: types.CodeType) -> Iterator[str]:
    yield from (code.co_name, *code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def fingerprint(value: Any, crc: int = 0, *, depth: int = 0, folders: bool = True) -> int:
    """The same in any process for equal values, of any type. Of a large value it reads an even selection.

    Without `folders`, a path counts by its file's name, since the same data may lie elsewhere on another machine.
    """
    if _is_closed(value):
        return crc
    if isinstance(value, str) and not folders:
        value = value.rpartition("/")[2]
    if isinstance(value, bytes):
        return zlib.crc32(value, crc)
    if isinstance(value, _SCALARS):
        return zlib.crc32(repr(value).encode(), crc)
    if isinstance(value, _ARRAYS) and value.dtype != object:
        return zlib.crc32(_elements(value), fingerprint(str(tuple(value.shape)), crc))
    if depth >= _DEEPEST or isinstance(value, (*GENERATORS, type, types.ModuleType)):
        return crc
    for item in _items(value):
        crc = fingerprint(item, crc, depth=depth + 1, folders=folders)
    return crc


def _items(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [len(value), *itertools.islice(value.values(), _MOST_ITEMS)]
    if isinstance(value, _SEQUENCES) or (isinstance(value, np.ndarray) and value.ndim):
        stride = max(1, math.ceil(len(value) / _MOST_ITEMS))
        return [len(value), *(value[at] for at in range(len(value) - 1, -1, -stride))]
    if hasattr(type(value), "__fspath__"):
        return [str(value)]
    if type(value).__module__.startswith("PIL.") and hasattr(type(value), "tobytes"):
        return [value.tobytes()]
    return list(variables.own_attributes(value).values())[:_MOST_ITEMS]


def _elements(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.detach().as_subclass(torch.Tensor)
    size = math.prod(array.shape)
    if size > _MOST_ELEMENTS:  # by index, since flattening could copy it, or read a whole mapped file
        selection = np.linspace(0, size - 1, _SELECTED).astype(np.int64)
        array = array[np.unravel_index(selection, tuple(array.shape))]
    if isinstance(array, np.ndarray):
        return array.tobytes()
    flat = torch.empty(array.shape, dtype=array.dtype, device="cpu").copy_(array).view(-1)
    return flat.view(torch.uint8).numpy().tobytes()
