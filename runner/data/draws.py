"""Which of the global generators a data set can draw from while it reads some samples.

This is proved from its code and from the objects that the code names, as they are now. Nothing is run, and nothing is
concluded from earlier samples. Wherever the proof meets something that it does not know, the answer is all three.
"""

import random
from collections.abc import Sequence
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Subset

from runner.data import bytecode, plain

# Sets of generators are the sums of these.
NONE, PYTHON, NUMPY, TORCH = 0, 1, 2, 4
ALL = PYTHON | NUMPY | TORCH

_DEPTH = 6  # of functions that call each other
_MOST_ITEMS = 64  # in a container, or for each sample. Looking at more would take as long as seeding.
_TORCH_DRAWS = "bernoulli multinomial normal poisson rand rand_like randint randint_like randn randn_like randperm"
_TORCH_DRAW_IDS = frozenset(id(getattr(torch, name)) for name in _TORCH_DRAWS.split())
# The functions of these two modules are methods of their global generators.
_OF_PYTHON = getattr(random.getstate, "__self__", object())
_OF_NUMPY = getattr(np.random.get_state, "__self__", object())
_METHODS = (MethodType, BuiltinMethodType)
_INDEX_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_UNKNOWN = object()


def of_samples(dataset: Any, indices: Sequence[Any]) -> int:
    """Of `dataset[index]`, for each of the indices."""
    if not plain.are_plain(indices, most=0):
        return ALL
    return _of_indexing(dataset, indices, _DEPTH)


def _of_indexing(value: Any, indices: Sequence[Any], depth: int) -> int:
    kind = type(value)
    if kind in plain.SCALARS or not depth:
        return _of_value(value, depth)
    if kind in (list, tuple, dict):
        items = _items(value, indices)
        return NONE if items is not None and plain.are_plain(items, _MOST_ITEMS * len(items)) else ALL
    if kind is Subset:
        inner = _items(value.indices, indices) if type(value.indices) in _INDEX_LISTS else None
        return _of_indexing(value.dataset, inner, depth - 1) if inner and plain.are_plain(inner, most=0) else ALL
    method = _of_class(kind, "__getitem__")
    if type(method) is FunctionType and kind is not np.memmap:
        return _of_function(method, depth - 1, value, indices)
    return _of_value(value, depth)


def _items(container: Any, indices: Sequence[Any]) -> list[Any] | None:
    try:
        return [container[index] for index in indices]
    except (LookupError, TypeError):  # reading the sample will raise it again
        return None


def _of_value(value: Any, depth: int) -> int:
    """Of a value with which the code may do anything."""
    kind = type(value)
    if kind in plain.SCALARS or id(value) in plain.FUNCTION_IDS:
        return NONE
    if id(value) in _TORCH_DRAW_IDS:
        return TORCH
    if kind in _METHODS:
        if value.__self__ is _OF_PYTHON:
            return PYTHON
        if value.__self__ is _OF_NUMPY:
            return NUMPY
    if kind is FunctionType and depth:
        return _of_function(value, depth - 1)
    if kind is MethodType and type(value.__func__) is FunctionType and depth:
        return _of_function(value.__func__, depth - 1, value.__self__)
    return NONE if plain.are_plain([value], _MOST_ITEMS) else ALL


def _of_function(function: FunctionType, depth: int, owner: Any = _UNKNOWN, indices: Sequence[Any] = ()) -> int:
    """A method has an `owner`. `indices` are the values of its first argument, where they are known."""
    uses = bytecode.uses(function.__code__, owner is not _UNKNOWN)
    if uses is None or not uses.attributes <= plain.ATTRIBUTES:
        return ALL
    if vars(function) or function.__kwdefaults__:
        return ALL
    drawn = _of_value(function.__defaults__, depth)
    for reference in uses.references:
        value = owner if reference.scope == "self" else _variable(function, reference)
        drawn |= _of_reference(value, reference, indices, depth)
        if drawn == ALL:
            break
    return drawn


def _variable(function: FunctionType, reference: bytecode.Reference) -> Any:
    name = reference.name
    if reference.scope == "global":
        builtins = cast(Any, function).__builtins__  # mypy's cache loses this attribute
        return function.__globals__.get(name, builtins.get(name, _UNKNOWN))
    assert function.__closure__
    try:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    except ValueError:  # it has no value yet
        return _UNKNOWN


def _of_reference(value: Any, reference: bytecode.Reference, indices: Sequence[Any], depth: int) -> int:
    for at, name in enumerate(reference.attributes):
        inner = _attribute(value, name)
        if inner is _UNKNOWN:  # such as a tensor's, which is made in C
            is_known = plain.ATTRIBUTES.issuperset(reference.attributes[at:])
            return _of_value(value, depth) if is_known else ALL
        value = inner
    if reference.is_indexed and indices:
        return _of_indexing(value, indices, depth)
    return _of_value(value, depth)


def _attribute(owner: Any, name: str) -> Any:
    """What `getattr` would give, where that runs no code of anybody's."""
    kind = type(owner)
    if kind is ModuleType:
        return vars(owner).get(name, _UNKNOWN)
    if kind in plain.SCALARS or not kind.__dictoffset__:
        return _UNKNOWN
    if _of_class(kind, "__getattribute__") is not object.__getattribute__:
        return _UNKNOWN
    shared = _of_class(kind, name)
    if type(shared) is not FunctionType and hasattr(type(shared), "__get__"):  # such as a property
        return _UNKNOWN
    if name in vars(owner):
        return vars(owner)[name]
    return MethodType(shared, owner) if type(shared) is FunctionType else shared


def _of_class(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return _UNKNOWN
