"""The fields that a client may set, as a JSON Schema, and the overrides that a spec amounts to."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jsonschema

from runner.common.nested import Key, dotted, leaves
from runner.service.errors import Refused

_NEVER = {"main", "extends", "computed", "hydra", "storage", "_target_", "class_path", "_args_", "_partial_"}
_DEEPEST = 12
_LARGEST = 10**9
Values = dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class Field:
    """One value of a spec. `rules` are JSON Schema's keywords, beyond those that the default's type implies."""

    default: Any
    rules: dict[str, Any] = field(default_factory=dict)
    used: bool = True
    # For a field that an earlier release took any value of. Where this is false of a spec, the default is used.
    is_usable: Callable[[Values], bool] = lambda values: True


@dataclass(frozen=True)
class Form:
    """The fields of one action's spec, and how they become overrides.

    An open form reports the fields that it does not know, as TAO has many. Any other refuses them.
    """

    fields: dict[str, Field]
    overrides: Callable[[Values], Values] = dict
    is_open: bool = False
    searched: tuple[str, ...] = ()  # the fields that AutoML searches by default

    @property
    def schema(self) -> dict[str, Any]:
        root = self._node()
        for key, each in self.fields.items():
            *path, last = key.split(".")
            node = root
            for part in path:
                node = node["properties"].setdefault(part, self._node())
            note = {} if each.used else {"description": "It has no effect here."}
            node["properties"][last] = kind_of(each.default) | each.rules | note | {"default": each.default}
        default = nested({key: each.default for key, each in self.fields.items()})
        return {"default": default, **root, "required": [], "automl_default_parameters": list(self.searched)}

    def read(self, spec: dict[str, Any]) -> tuple[Values, list[str]]:
        """The overrides, and the fields that were set to no effect."""
        _refuse_code(spec, ())
        if error := jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(self.schema).iter_errors(spec)):
            where = dotted(tuple(error.absolute_path)) or "The spec"
            message = f"{where}: {error.message[:300]}."
            if error.validator == "additionalProperties":
                message += " A client sets only what the schema lists."
            raise Refused(message)
        given = {dotted(key): value for key, value in leaves(spec) if key and value != {}}
        known = {dotted(key) for key, _ in self._known(spec)}
        values = self.values(spec)
        idle = [key for key, value in given.items() if key not in known or value != values[key]]
        return self.overrides(values), idle

    def values(self, spec: dict[str, Any]) -> Values:
        """Those that take effect, for a spec that `read` takes. Any other field has its default."""
        known = {dotted(key): value for key, value in self._known(spec)}
        given = {key: _whole(known.get(key, each.default), each) for key, each in self.fields.items()}
        return {
            key: given[key] if each.used and each.is_usable(given) else each.default
            for key, each in self.fields.items()
        }

    def _known(self, spec: dict[str, Any]) -> Iterator[tuple[Key, Any]]:
        # A key with a dot in it has passed the schema unchecked.
        return (
            (key, value)
            for key, value in leaves(spec)
            if dotted(key) in self.fields and "." not in "".join(map(str, key))
        )

    def _node(self) -> dict[str, Any]:
        return {"type": "object", "properties": {}, "additionalProperties": self.is_open}


def nested(values: Values) -> dict[str, Any]:
    """The spec that has these values."""
    spec: dict[str, Any] = {}
    for key, value in values.items():
        *path, last = key.split(".")
        node = spec
        for part in path:
            node = node.setdefault(part, {})
        node[last] = value
    return spec


def kind_of(value: object) -> dict[str, Any]:
    match value:
        case None:
            return {}
        case bool():
            return {"type": "boolean"}
        case str():
            return {"type": "string", "maxLength": 200}
        case list():
            items = {"items": kind_of(value[0]) | _any_number(value[0])} if value else {}
            return {"type": "array", "maxItems": 256} | items
    return {"type": "integer" if isinstance(value, int) else "number", "minimum": -_LARGEST, "maximum": _LARGEST}


def _any_number(value: object) -> dict[str, Any]:
    return {"type": "number"} if type(value) is int else {}


def _whole(value: object, each: Field) -> object:
    """To JSON Schema, 3.0 is an integer."""
    return int(value) if type(each.default) is int and isinstance(value, float) and value.is_integer() else value


def _refuse_code(value: object, key: Key) -> None:
    if len(key) > _DEEPEST:
        raise Refused(f"The spec is nested more than {_DEEPEST} deep.")
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for name, inner in children:
            if _NEVER & set(str(name).lstrip("+").split(".")):
                raise Refused(f"{dotted((*key, name))}: a client cannot choose code or storage.")
            _refuse_code(inner, (*key, name))
    elif isinstance(value, str) and ("${" in value or value == "???"):
        raise Refused(f"{dotted(key)}: a client cannot use interpolation.")
    elif isinstance(value, float) and not math.isfinite(value):
        raise Refused(f"{dotted(key)}: {value} is not a finite number.")
