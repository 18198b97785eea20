"""The places that only a training step needs watched. They are no part of any stored name."""

import dis
import functools
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch

from runner.introspection import places, private
from runner.introspection.ownership import is_ours, is_users, is_users_file
from runner.introspection.places import MOST_ITEMS, SCALARS, Constant, Place

_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


def inside_a_step(name: str, value: Any) -> Iterator[Place]:
    yield from places.inside(name, value)
    yield from _of_its_kind(name, value)
    if isinstance(value, type | types.ModuleType) or is_ours(value):
        return
    if isinstance(value, (*_CONTAINERS, torch.Tensor, types.FunctionType, functools.partial)):
        yield from _attributes_beside_contents(name, value)
    if is_users(type(value).__module__):
        yield from _slots(name, value)


def around_any_step() -> list[Place]:
    """What torch runs in a step though nothing leads to it."""
    return [("the hooks on all modules", Constant(table)) for table in private.HOOKS_ON_ALL_MODULES]


def attribute_table(value: object) -> Any:
    """Where a new attribute would go, which may hide its class's or be asked for with `hasattr`."""
    if isinstance(value, type):
        return vars(value) if is_users(value.__module__) else None
    if isinstance(value, types.ModuleType):
        return vars(value) if _is_users_module(value) else None
    if type(value) is OrderedDict or isinstance(value, types.MethodType) or is_ours(value):
        return None
    return getattr(value, "__dict__", None)


class NamedPlaces:
    """The attributes of the user's Python modules, and the constructors of their classes, that the code names.

    A module also holds what a step never reads, such as a loop's counter. It can be passed around, so a name counts in
    whichever function it stands. One of these serves one walk, which may meet the name or the module first.
    """

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._unnamed: dict[str, list[Place]] = defaultdict(list)

    def through(self, name: str, value: Any) -> Iterator[Place]:
        """Those that have become readable now that this value has been met."""
        if isinstance(value, types.FunctionType) and is_users_file(value.__code__.co_filename):
            yield from _imported_by(value)
            for word in _words(value.__code__):
                self._names.add(word)
                yield from self._unnamed.pop(word, ())
        for word, place in _by_name(name, value):
            if word in self._names:
                yield place
            else:
                self._unnamed[word].append(place)


def _of_its_kind(name: str, value: Any) -> Iterator[Place]:
    if isinstance(value, torch.Tensor):
        for table in private.TENSOR_HOOKS if value.requires_grad else ():
            yield f"the hooks of {name}", functools.partial(getattr, value, table)
    elif isinstance(value, torch.nn.Module):
        for table in private.BACKWARD_HOOKS:
            yield f"the backward hooks of {name}", Constant(getattr(value, table))
    elif isinstance(value, staticmethod | classmethod):
        yield name, Constant(value.__func__)
    elif isinstance(value, property):
        yield name, Constant(value.fget)
    elif isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, _CONTAINERS):  # as `table.get`
        yield name, Constant(value.__self__)
    elif isinstance(value, type) and is_users(value.__module__):
        for key, member in vars(value).items():  # such as __getitem__
            if key[:2] == "__" and key not in _CONSTRUCTORS and isinstance(member, types.FunctionType):
                yield f"{name}.{key}", functools.partial(vars(value).get, key)
    elif isinstance(value, dict | set | frozenset | types.MappingProxyType) and len(value) <= MOST_ITEMS:
        yield from _members(name, value)


def _members(name: str, value: Any) -> Iterator[Place]:
    for key in value:
        if isinstance(value, types.MappingProxyType):
            yield f"{name}[{key!r}]", functools.partial(value.get, key)
        elif not (isinstance(value, dict) and isinstance(key, SCALARS)):  # such a key is in its item's name
            yield name, Constant(key)


def _attributes_beside_contents(name: str, value: Any) -> Iterator[Place]:
    own = getattr(value, "__dict__", {})
    yield from places.attributes(name, own, [key for key in own if str(key)[:2] != "__"])
    if is_users(type(value).__module__):
        yield name, Constant(type(value))


def _slots(name: str, value: Any) -> Iterator[Place]:
    for kind in type(value).__mro__:
        for key, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and key[:2] != "__":
                yield f"{name}.{key}", functools.partial(getattr, value, key, None)


def _by_name(name: str, value: Any) -> Iterator[tuple[str, Place]]:
    """Each with the word that code needs in order to reach it."""
    if isinstance(value, types.ModuleType) and _is_users_module(value):
        keys = [key for key in vars(value) if key[:2] != "__"]
        yield from zip(keys, places.attributes(name, vars(value), keys), strict=True)
    elif isinstance(value, type) and is_users(value.__module__):
        for place in places.attributes(name, vars(value), [key for key in _CONSTRUCTORS if key in vars(value)]):
            yield value.__name__, place


def _is_users_module(module: types.ModuleType) -> bool:
    own = vars(module)
    if own.get("__file__"):
        return is_users_file(own["__file__"])
    # A notebook, or a package with no __init__.py.
    return own.get("__name__") == "__main__" or any(map(is_users_file, own.get("__path__", ())))


def _imported_by(function: types.FunctionType) -> Iterator[Place]:
    """What an `import` in its body gives. A relative one starts from its package, or from one around that."""
    package = (function.__globals__.get("__package__") or "").split(".")
    for imported in _imports(function.__code__):
        names = [imported.partition(".")[0]]
        names += [".".join([*package[:depth], imported]).strip(".") for depth in range(len(package) + 1)]
        for name in dict.fromkeys(names):
            yield name, functools.partial(dict.get, sys.modules, name)


@functools.lru_cache(maxsize=4096)
def _imports(code: types.CodeType) -> list[str]:
    instructions = [each for inner in _with_inner(code) for each in dis.get_instructions(inner)]
    return [each.argval for each in instructions if each.opname == "IMPORT_NAME"]


def _words(code: types.CodeType) -> Iterator[str]:
    """With the variables of its closure, which may be classes, and its strings, which `getattr` may take."""
    for each in _with_inner(code):
        yield from each.co_names
        yield from each.co_freevars
        yield from (constant for constant in each.co_consts if isinstance(constant, str))


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)
