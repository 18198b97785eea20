"""`cfg`: a live, read-only view of `params`, or the user's own class filled from them."""

import copy
import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NoReturn

from pydantic import BaseModel

from runner.common.errors import ConfigError, nearest
from runner.common.nested import Key, dotted, fetch
from runner.config import errors
from runner.config.foreign import Foreign
from runner.config.schema import outline


@dataclasses.dataclass
class Live:
    """The current `params`, and the keys that have been read."""

    values: dict[Any, Any]
    reads: set[Key] = dataclasses.field(default_factory=set)
    foreign: Foreign = dataclasses.field(default_factory=Foreign)
    places: dict[Key, str] | None = None  # of the keys in files that were not written for the runner


class Params(MutableMapping[Any, Any]):
    """The `cfg` that `main` receives: a read-only view of the config's `params`, which follows the stages.

    Read it as `cfg.opt.lr` or `cfg["opt"]["lr"]`, or unpack it with `**cfg.opt`. Lists come out as plain lists. Its
    class is a MutableMapping only because Lightning's `save_hyperparameters` accepts no other kind.
    """

    __slots__ = ("_key", "_live")

    def __init__(self, live: Live, key: Key = ()) -> None:
        object.__setattr__(self, "_live", live)
        object.__setattr__(self, "_key", key)

    def to_dict(self) -> dict[Any, Any]:
        """Return a copy as plain dicts, which you may change."""
        self._live.reads.add(self._key)
        return copy.deepcopy(self._node())

    def _node(self) -> dict[Any, Any]:
        return fetch(self._live.values, self._key)

    def __getitem__(self, name: Any) -> Any:
        value = self._node()[name]
        if isinstance(value, dict):
            return Params(self._live, (*self._key, name))
        self._live.reads.add((*self._key, name))
        return copy.deepcopy(value) if isinstance(value, list) else value

    def __getattribute__(self, name: str) -> Any:
        # A key wins over a method, so `cfg.items` and `cfg.update` can be parameters.
        if not name.startswith("_") and name in self._node():
            return self[name]
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__slots__ and name in self._node():
            return self[name]
        hint = "" if name.startswith("_") else nearest(name, self._node())
        raise AttributeError(f"the config has no '{dotted(('params', *self._key, name))}'.{hint}")

    def __contains__(self, name: object) -> bool:
        return name in self._node()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._node())

    def __len__(self) -> int:
        return len(self._node())

    def __repr__(self) -> str:
        return repr(self._node())

    def __reduce__(self) -> tuple[Any, ...]:
        return Params, (self._live, self._key)

    def _refuse(self, name: object, value: object = None) -> NoReturn:
        raise TypeError(f"cfg is read-only: change '{name}' in the config or a stage, or copy it with to_dict()")

    __setattr__ = __setitem__ = __delattr__ = __delitem__ = _refuse


def live_of(node: object) -> Live:
    """The config that `cfg`, or a part of it, is from."""
    return object.__getattribute__(node, "_live") if isinstance(node, Params) else Live({})


def foreign_of(node: object) -> Foreign:
    return live_of(node).foreign


def declared_class(main: Callable[..., Any]) -> type | None:
    """The dataclass or pydantic model that `main` annotates its `cfg` with."""
    parameters = list(inspect.signature(main).parameters.values())
    if len(parameters) < 2:
        return None
    hint = parameters[1].annotation
    if isinstance(hint, str):
        # Only this hint is evaluated: `run`'s may name something imported for type checkers alone.
        holder = type("Holder", (), {"__annotations__": {"cfg": hint}})
        try:
            hint = typing.get_type_hints(holder, getattr(inspect.unwrap(main), "__globals__", {}))["cfg"]
        except NameError:
            return None
    return hint if isinstance(hint, type) and _is_record(hint) else None


def build(kind: type, values: dict[Any, Any], place: Callable[[Key], str]) -> Any:
    if not (issubclass(kind, BaseModel) and kind.model_config.get("extra")):
        _refuse_unknown(values, outline(kind), (), kind, place)
    return errors.validate(kind, values, place, ("params",))


def _refuse_unknown(
    values: object, keys: dict[str, Any] | None, key: Key, kind: type, place: Callable[[Key], str]
) -> None:
    """pydantic drops unknown keys by default, and a dropped typo trains with the default in silence."""
    if not keys or not isinstance(values, dict):
        return
    for name, value in values.items():
        if name not in keys:
            problem = errors.unknown_key((*key, name), outline(kind), ("params",))
            raise ConfigError(f"{place(('params', *key, name))}: {problem}")
        _refuse_unknown(value, keys[name], (*key, name), kind, place)


def refresh(record: object, newer: object) -> None:
    """Give a typed cfg another stage's values in place, since the user holds it and its parts."""
    for name in _field_names(record):
        old = object.__getattribute__(record, name)
        new = getattr(newer, name)
        if _is_record(type(new)) and isinstance(old, type(new)):
            refresh(old, new)
        else:
            object.__setattr__(record, name, new)


def note_reads(record: object, live: Live, key: Key = ()) -> None:
    """Make a typed cfg report its reads, as Params does."""
    kind = type(record)
    names = set(_field_names(record))
    for name in names:
        part = getattr(record, name)
        if _is_record(type(part)):
            note_reads(part, live, (*key, name))

    def read(self: object, name: str) -> object:
        value = object.__getattribute__(self, name)
        if name in names and not _is_record(type(value)):
            live.reads.add((*key, name))
        return kind if name == "__class__" else value

    noting = type(kind.__name__, (kind,), {"__getattribute__": read, "__slots__": (), "__module__": kind.__module__})
    object.__setattr__(record, "__class__", noting)


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel)


def _field_names(record: Any) -> list[str]:
    if isinstance(record, BaseModel):
        return list(type(record).model_fields)
    return [field.name for field in dataclasses.fields(record)]
