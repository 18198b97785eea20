"""Data that outlives an epoch or a trial: `runner.cached`, and copies of tensors on the device."""

import contextlib
import functools
import pickle
import weakref
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from runner.common import arguments
from runner.common.errors import ConfigError
from runner.config import captured, fingerprint, imports
from runner.config.params import Params
from runner.device import gpu_in_use
from runner.device.base import CPU, Device
from runner.device.private import base_of, pytree, version_of
from runner.device.rng import keeping_all, seed_all

P = ParamSpec("P")
T = TypeVar("T")
_SHARE_OF_FREE = 0.25
_RESULTS_KEPT = 4  # of one function


class _Result(NamedTuple):
    value: Any
    versions: list[int]  # of its tensors, when it was made


class _Copy(NamedTuple):
    tensor: torch.Tensor
    version: int  # of the original, when it was made


_results: dict[tuple[str, str], dict[bytes, _Result]] = {}  # by function, and then by arguments
_copies: dict[Hashable, _Copy] = {}


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator for a function that loads data, so that a sweep's later trials in one process reuse its result.

    The function takes plain arguments, and has no closure. It runs with a seed of its own, so a trial's bits do not
    depend on whether it ran.
    """
    if not hasattr(function, "__code__"):
        arguments.refuse("What runner.cached was given", function, "a function")
    file = function.__code__.co_filename
    known = _results.setdefault((file, f"{function.__qualname__} {imports.checksum(Path(file))}"), {})

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        key = _key(function, args, kwargs)
        if key not in known or known[key].versions != _versions(known[key].value):  # a trial may change it in place
            with _own_seed():
                result = function(*args, **kwargs)
            known[key] = _Result(result, _versions(result))
            for old in list(known)[:-_RESULTS_KEPT]:
                del known[old]
        return pytree.tree_map(lambda each: each, known[key].value)  # in containers of its own

    return call


def _key(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> bytes:
    if function.__closure__:
        raise ConfigError(
            f"runner.cached needs a function with no closure. Give {function.__name__} arguments instead."
        )
    given = pytree.tree_map(lambda each: each.to_dict() if isinstance(each, Params) else each, (args, kwargs))
    # A cell has no file whose checksum would change with the variables and the functions that it reads.
    code = captured.checksums_in_use() if function.__module__ == fingerprint.SCRIPT else ()
    return pickle.dumps((given, code))


def _versions(result: object) -> list[int]:
    return [version_of(each) for each in pytree.tree_leaves(result) if isinstance(each, torch.Tensor)]


@contextlib.contextmanager
def _own_seed() -> Iterator[None]:
    device = gpu_in_use() or CPU
    with keeping_all(device):
        seed_all(device, "cached")
        yield


class Residence:
    """Decides which of one attempt's data sets stay on the device. `room` is for all of them together."""

    def __init__(self, device: Device, room: int) -> None:
        self.device = device
        self.room = room
        if not room:
            _copies.clear()

    def admit(self, tensors: list[torch.Tensor]) -> bool:
        if not self.device.is_gpu:
            return False
        here = self.device.torch
        needed = sum(_size(each) for each in tensors if each.device != here and _place(each, here) not in _copies)
        left = self.room - sum(_size(copy.tensor) for copy in _copies.values())
        if needed and needed >= min(left, _SHARE_OF_FREE * self.device.free_memory()):
            return False
        for each in tensors:  # now, so that the next set sees what is left
            on_device(each, here)
        return True


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The copy lasts as long as the tensor's memory, and is made again after torch has changed that in place."""
    if tensor.device == device:
        return tensor
    place = _place(tensor, device)
    if place not in _copies:
        weakref.finalize(base_of(tensor), _copies.pop, place, None)
    version = version_of(tensor)
    if place not in _copies or _copies[place].version != version:
        _copies[place] = _Copy(_copy(tensor, device), version)
    return _copies[place].tensor


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Rows that overlap, as the windows of `unfold` do, go on sharing their memory."""
    if _size(tensor) == tensor.nbytes:
        return tensor.to(device)
    return tensor.as_strided([_span(tensor)], [1]).to(device).as_strided(tensor.shape, tensor.stride())


def _span(tensor: torch.Tensor) -> int:
    """How many elements lie from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _size(tensor: torch.Tensor) -> int:
    return min(_span(tensor), tensor.numel()) * tensor.element_size() if tensor.numel() else 0


def _place(tensor: torch.Tensor, device: torch.device) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, device
