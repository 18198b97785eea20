"""Telling quickly that many places still hold what they held. `train.graph` asks before each replay."""

import functools
import itertools
import operator
from collections.abc import Collection, Sized
from typing import Any

import torch

from runner.introspection.places import Constant, Read

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_SHAPE = operator.attrgetter("shape")
_DTYPE = operator.attrgetter("dtype")


class Sameness:
    """Things of one kind are kept in one list, so that a single `map` reads them all without running any Python."""

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._items: list[object] = []
        self._reads: list[Read] = []  # of the places that are not in a dict
        self._objects: list[object] = []
        self._containers: list[Sized] = []
        self._lengths: list[int] = []
        self._collections: list[Collection[Any]] = []
        self._members: list[object] = []  # of them all, in a row
        self._things: list[object] = []
        self._kinds: list[type] = []
        self._tensors: list[torch.Tensor] = []
        self._flags: list[bool] = []
        self._dense: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._shaped: list[torch.Tensor] = []
        self._shapes: list[torch.Size] = []
        self._strides: list[tuple[int, ...]] = []
        self._dtypes: list[torch.dtype] = []
        self._measures: list[Read] = []
        self._measured: list[object] = []

    def holds(self) -> bool:
        return (
            list(map(len, self._containers)) == self._lengths  # first, so that no list is read past its end
            and all(map(operator.is_, map(dict.get, self._dicts, self._keys), self._items))
            and all(map(operator.is_, map(operator.call, self._reads), self._objects))
            and all(map(operator.is_, itertools.chain.from_iterable(self._collections), self._members))
            and list(map(type, self._things)) == self._kinds
            and list(map(_REQUIRES_GRAD, self._tensors)) == self._flags
            and list(map(torch.Tensor.data_ptr, self._dense)) == self._addresses
            and list(map(_SHAPE, self._shaped)) == self._shapes
            and list(map(torch.Tensor.stride, self._shaped)) == self._strides
            and list(map(_DTYPE, self._shaped)) == self._dtypes
            and list(map(operator.call, self._measures)) == self._measured
        )

    def place(self, read: Read) -> object:
        """Watch that it goes on holding the same object, and return that."""
        value = read()
        if isinstance(read, functools.partial) and read.func is dict.get:
            self._dicts.append(read.args[0])
            self._keys.append(read.args[1])
            self._items.append(value)
        elif not isinstance(read, Constant):
            self._reads.append(read)
            self._objects.append(value)
        return value

    def length(self, container: Sized) -> int:
        self._containers.append(container)
        self._lengths.append(len(container))
        return self._lengths[-1]

    def members(self, collection: Collection[Any]) -> None:
        """Watch a set's members or a dict's keys, and their order. Its length must be watched too."""
        self._collections.append(collection)
        self._members += collection

    def kind(self, thing: object) -> None:
        """Watch that it keeps its class."""
        self._things.append(thing)
        self._kinds.append(type(thing))

    def tensor(self, tensor: torch.Tensor) -> tuple[bool, int | None]:
        """Whether it trains, and where its memory is."""
        self._tensors.append(tensor)
        self._flags.append(tensor.requires_grad)
        if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
            return tensor.requires_grad, None
        return tensor.requires_grad, self.address(tensor)

    def address(self, tensor: torch.Tensor) -> int:
        self._dense.append(tensor)
        self._addresses.append(tensor.data_ptr())
        return self._addresses[-1]

    def form(self, tensor: torch.Tensor) -> object:
        """How it reads its memory, which `tensor.data = ...` can change without moving it."""
        if tensor.layout != torch.strided or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
            return None
        self._shaped.append(tensor)
        self._shapes.append(tensor.shape)
        self._strides.append(tensor.stride())
        self._dtypes.append(tensor.dtype)
        return tensor.shape, tensor.stride(), tensor.dtype

    def measure(self, read: Read) -> object:
        """Watch that it goes on giving an equal value."""
        self._measures.append(read)
        self._measured.append(read())
        return self._measured[-1]
