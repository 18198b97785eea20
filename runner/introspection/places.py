"""The places that code could read through a value: attributes, items, closures and the globals that it names.

A data set's generators are stored and seeded under the names that are given here, so those must not change.
"""

import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from runner.introspection import private
from runner.introspection.ownership import is_ours, is_users, is_users_file

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
MOST_ITEMS = 256  # a larger container is not entered
_MEMBER_TABLES = tuple(f".{name}" for name in private.MEMBER_TABLES)
Read = Callable[[], Any]
Place = tuple[str, Read]


class Constant:
    """Reads a place that can never hold anything else."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self) -> Any:
        return self._value


def inside(name: str, value: Any) -> Iterator[Place]:
    """Each with a function that reads what it holds at the time of the call."""
    if isinstance(value, types.FunctionType):
        yield from _of_function(value)
    elif isinstance(value, functools.partial):
        for part in ("func", "args", "keywords"):
            yield name or part, Constant(getattr(value, part))
    elif isinstance(value, types.MethodType):
        yield name or "func", Constant(value.__func__)
        yield name or "self", Constant(value.__self__)
    elif isinstance(value, dict) and len(value) <= MOST_ITEMS:
        yield from _of_dict(name, value)
    elif isinstance(value, list | tuple | deque) and len(value) <= MOST_ITEMS:
        for at in range(len(value)):
            is_fixed = type(value) is tuple
            yield f"{name}[{at}]", Constant(value[at]) if is_fixed else functools.partial(operator.getitem, value, at)
    elif isinstance(value, type):
        if is_users(value.__module__):
            yield from _of_class(name, value)
    elif not isinstance(value, torch.Tensor | types.ModuleType) and not is_ours(value):
        own = getattr(value, "__dict__", {})
        yield from attributes(name, own, [key for key in own if key not in private.OTHER_HOOKS])
        if is_users(type(value).__module__):
            yield name, Constant(type(value))


def _of_dict(name: str, value: dict[Any, Any]) -> Iterator[Place]:
    for at, key in enumerate(value):
        if name.endswith(_MEMBER_TABLES):
            label = f"{name.rpartition('.')[0]}.{key}"
        elif isinstance(key, SCALARS):
            label = f"{name}[{key!r}]"
        else:
            label = f"{name}[{at}]"
        yield label, functools.partial(dict.get, value, key)


def _of_class(name: str, kind: type) -> Iterator[Place]:
    keys = [key for key in vars(kind) if key == "__call__" or key[:2] != "__"]
    yield from attributes(name, vars(kind), keys)
    for base in kind.__bases__:
        yield name, Constant(base)


def _of_function(function: types.FunctionType) -> Iterator[Place]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, functools.partial(_cell_contents, cell)
    for name in ("__defaults__", "__kwdefaults__"):
        yield "a default argument", functools.partial(getattr, function, name)
    if not is_users_file(function.__code__.co_filename):
        return
    names = list(dict.fromkeys(_names(function.__code__)))
    for name in names:
        if name not in function.__globals__:
            continue
        yield name, _item(function.__globals__, name)
        value = function.__globals__[name]
        if isinstance(value, types.ModuleType) and is_users(value.__name__):
            yield from attributes(name, vars(value), [each for each in names if each in vars(value)])


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def attributes(name: str, space: Mapping[str, Any], keys: Iterable[str]) -> Iterator[Place]:
    for key in keys:
        yield f"{name}.{key}".lstrip("."), _item(space, key)


def _item(space: Mapping[str, Any], key: str) -> Read:
    if type(space) is dict:
        return functools.partial(dict.get, space, key)
    return functools.partial(space.get, key)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None
