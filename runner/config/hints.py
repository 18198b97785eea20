"""What a parameter's annotation makes of a value under `init_args`, as LightningCLI's parser would have it."""

import collections.abc
import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from runner.config import scalars


def of_parameters(target: Callable[..., object]) -> dict[str, Any]:
    """A class's include those of its bases, which `**kwargs` may reach."""
    functions = [vars(each).get("__init__") for each in target.__mro__] if inspect.isclass(target) else [target]
    hints: dict[str, Any] = {}
    for function in filter(inspect.isfunction, map(inspect.unwrap, filter(callable, functions))):
        names = vars(sys.modules[function.__module__]) if function.__module__ in sys.modules else {}
        for name, hint in function.__annotations__.items():
            hints.setdefault(name, _evaluated(hint, names | function.__globals__))
    return hints


def _evaluated(hint: Any, names: dict[str, Any]) -> Any:
    """One at a time, since another may name something that is imported for type checkers alone."""
    try:
        return typing.get_type_hints(type("Holder", (), {"__annotations__": {"it": hint}}), names)["it"]
    except (NameError, AttributeError, TypeError):
        return Any


def _choices(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [each for each in typing.get_args(hint) if each is not type(None)] if is_union else [hint]


def _kinds(hint: Any) -> list[Any]:
    return [typing.get_origin(each) or each for each in _choices(hint)]


def _results(hint: Any) -> list[type]:
    """What a `Callable[[Iterable], Optimizer]` makes."""
    factories = [each for each in _choices(hint) if typing.get_origin(each) is collections.abc.Callable]
    results = [typing.get_args(each)[-1] for each in factories if typing.get_args(each)]
    return [kind for result in results for kind in _kinds(result) if inspect.isclass(kind)]


def wants_factory(hint: Any, target: object) -> bool:
    """As `Callable[[Iterable], Optimizer]` does. A bare `Callable` takes an object that can be called."""
    return inspect.isclass(target) and any(kind in target.__mro__ or _is_like(target, kind) for kind in _results(hint))


def _is_built(kind: object) -> bool:
    """Whether a config gives such a value by `class_path`. Data and the standard library's types are written out."""
    if not inspect.isclass(kind) or kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    is_data = issubclass(kind, str | Mapping | tuple | list | enum.Enum) or dataclasses.is_dataclass(kind)
    return not is_data and not _is_torchs(kind, "dtype") and not _is_torchs(kind, "device")


def _is_torchs(kind: type, name: str) -> bool:
    return (kind.__module__, kind.__name__) == ("torch", name)


def wants_object(hint: Any, text: str) -> bool:
    """Whether a text can only be the name of a class, to build now or later."""
    kinds = _kinds(hint)
    if Any in kinds or str in kinds:
        return False
    return class_named(text, hint) is not None or ("." in text and all(map(_is_built, kinds)))


def only_class(hint: Any) -> type | None:
    """The class that arguments with no `class_path` are for."""
    kinds = _kinds(hint)
    return kinds[0] if len(kinds) == 1 and _is_built(kinds[0]) else None


def class_named(name: str, hint: Any) -> type | None:
    """The class that a bare name means: the annotation's own, or the nearest one below it that is imported."""
    kinds = list(filter(_is_built, [*_kinds(hint), *_results(hint)])) if name.isidentifier() else []
    while kinds:
        found = {kind for kind in kinds if kind.__name__ == name}
        if found:
            return found.pop() if len(found) == 1 else None
        kinds = [below for kind in kinds for below in type.__subclasses__(kind)]
    return None


def _is_like(target: type, kind: type) -> bool:
    """LightningCLI's own ReduceLROnPlateau stands for torch's."""
    return any(base in target.__mro__ for base in kind.__bases__ if base is not object)


def wants_mapping(hint: Any) -> bool:
    """The module then builds it itself, as with Lightning's `instantiate_class`."""
    return all(kind in (dict, Mapping) and _of_values(hint) is Any for kind in _kinds(hint))


def _of_values(hint: Any) -> Any:
    return of_item(hint, "any name")


def of_item(hint: Any, slot: object) -> Any:
    """The annotation of one item of a list, a mapping or a dataclass."""
    for each in _choices(hint):
        kind = typing.get_origin(each) or each
        inner = typing.get_args(each)
        if not inspect.isclass(kind):
            continue
        if dataclasses.is_dataclass(kind):
            return of_parameters(kind).get(str(slot), Any)
        if inner and issubclass(kind, Mapping):
            return inner[-1]
        if inner and kind is tuple and inner[-1] is not Ellipsis:
            return inner[slot] if isinstance(slot, int) and slot < len(inner) else Any
        if inner and issubclass(kind, collections.abc.Iterable):
            return inner[0]
    return Any


def converted(value: Any, hint: Any, locate: Callable[[str], Any]) -> Any:
    """What YAML cannot spell: a tuple, a set, a path, an enum's member, a dataclass, or a class or function by name."""
    kinds = [kind for kind in _kinds(hint) if inspect.isclass(kind)]
    if Any in kinds or any(kind in type(value).__mro__ for kind in kinds):
        return value
    for kind in kinds:
        if isinstance(value, list) and kind in (tuple, set, frozenset):
            return kind(value)
        if isinstance(value, dict) and dataclasses.is_dataclass(kind):
            return kind(**value)
        if type(value) is int and kind is float:
            return float(value)
        if not isinstance(value, str):
            continue
        if kind in (bool, int, float):  # quoted, or from the environment
            number = scalars.read(value)
            if type(number) is kind or (kind is float and type(number) is int):
                return kind(number)
        if issubclass(kind, enum.Enum) and value in kind.__members__:
            return kind[value]
        if issubclass(kind, PurePath):
            return kind(value)
        if (kind in (type, collections.abc.Callable) or _is_torchs(kind, "dtype")) and "." in value:
            return locate(value)
    return value
