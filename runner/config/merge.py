"""Putting one layer of a config over another: mappings over mappings, and `key=value` overrides over a document."""

import copy
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from runner.common import secrets
from runner.common.errors import ConfigError, nearest
from runner.common.nested import Key, assign, dotted, within
from runner.config import calls, placement, scalars, yaml_file
from runner.config.errors import unknown_key
from runner.config.schema import outline
from runner.config.yaml_file import Document, Origin

Overrides = Iterable[str] | Mapping[str, Any]
_EXPECTED = "expected key=value, such as params.lr=3e-4."
_SECTIONS = frozenset(outline() or ())


def merge(base: Any, top: Any) -> Any:
    """OmegaConf's rule, except that a layer may change a value's kind: a list may become a mapping."""
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {name: merge(base[name], top[name]) if name in base else top[name] for name in top}
    return base if top == "???" else top


def parse_overrides(overrides: Overrides) -> Iterable[tuple[str, Document]]:
    if isinstance(overrides, Mapping):
        for name, value in overrides.items():
            yield name, Document(plain(value, name), {(): Origin(f"override '{name}'")})
        return
    if isinstance(overrides, str):
        overrides = [overrides]
    for typed in overrides:
        yield _parse_override(typed)


def _parse_override(typed: str) -> tuple[str, Document]:
    name, equals, text = typed.partition("=")
    place = f"override '{secrets.hidden(typed)}'"
    is_removal = name.startswith("~")  # which is for Hydra
    if not (equals or is_removal) or not name.strip("+~ "):
        raise ConfigError(f"{place}: {_EXPECTED}")
    word = text.strip()
    if word.startswith(("[", "{", "'", '"')):
        layer = yaml_file.parse(word, place, lines=False)
        layer.origins[()] = Origin(place, typed=typed)
        return name.strip(), layer
    value = scalars.read(word)
    if isinstance(value, str) or not word:
        value = text
    return name.strip(), Document(value, {(): Origin(place, word, typed=typed)})


def plain(value: Any, name: str) -> Any:
    """A value from Python, as a file could have held it."""
    if isinstance(value, Mapping):
        return {key: plain(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, name) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, str | int | float | None):
        raise ConfigError(f"override '{name}': a config cannot hold a {type(value).__name__}.")
    return value


def overridden(document: Document, values: Iterable[tuple[str, Document]]) -> Document:
    """A copy with each dotted key set to its value."""
    document = dataclasses.replace(
        document, value=copy.deepcopy(document.value), origins=dict(document.origins), recipe=None
    )
    for name, layer in values:
        _put(document, name, copy.deepcopy(layer))
    return document


def _put(merged: Document, name: str, layer: Document) -> None:
    place = layer.place(())
    if name.startswith("~"):
        raise ConfigError(f"{place}: {_EXPECTED} Only a key of a Hydra tree can be removed with ~, as in ~logger.")
    adding = name.startswith("+")
    parts = placement.key_parts(name.lstrip("+"))
    if parts[0] not in _SECTIONS:
        hint = f"unknown key '{name}'. Did you mean 'params.{name}'?"
        in_params = isinstance(merged.value.get("params"), dict) and parts[0] in merged.value["params"]
        raise ConfigError(f"{place}: {hint if in_params else unknown_key((parts[0],), outline())}")
    node: Any = merged.value
    key: Key = ()
    for depth, part in enumerate(parts, 1):
        slot = _slot(node, part, key, place, adding)
        key = (*key, slot)
        old = node.get(slot) if isinstance(node, dict) else node[slot]
        if depth == len(parts):
            old = None if _is_another_target(old, layer.value) else old
            _check_new_keys(old, layer.value, key, place, adding)
            node[slot] = merge(old, layer.value) if layer.value != {} else {}
        elif old is None:
            node[slot] = {}
            merged.origins[key] = Origin(place)
        node = node[slot]
    word = layer.origins[()].word
    if word and isinstance(old, str) and "${" not in old and within(key, ("params",)):
        # Over text, digits that a number would lose are text too: 007, or 1.10 over v1.9.
        lossy = isinstance(layer.value, float) and str(layer.value) != word and any(map(str.isdigit, old))
        if lossy or scalars.is_padded(word):
            assign(merged.value, key, word)
            layer.origins[()] = Origin(place)
    merged.origins |= {(*key, *inner): origin for inner, origin in layer.origins.items()}


def _is_another_target(old: object, new: object) -> bool:
    """Its arguments replace the old one's, which it may not take."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return False
    return calls.name_of(new) not in (None, calls.name_of(old))


def _slot(node: object, part: str, key: Key, place: str, adding: bool) -> str | int:
    if isinstance(node, list):
        if not part.isdecimal() or int(part) >= len(node):
            raise ConfigError(f"{place}: '{dotted(key)}' is a list of {len(node)}, and has no item '{part}'.")
        return int(part)
    if not isinstance(node, dict):
        raise ConfigError(f"{place}: '{dotted(key)}' is {node!r}, which has no key '{part}'.")
    slot = int(part) if part.isdecimal() and int(part) in node else part
    _check_new_keys(node, {slot: None}, key, place, adding)
    return slot


def _check_new_keys(old: object, new: object, key: Key, place: str, adding: bool) -> None:
    """Settings are checked by their schema. The only schema of `params` is what the files hold."""
    if adding or not within(key, ("params",)) or not isinstance(new, dict) or not isinstance(old, dict):
        return
    for name, value in new.items():
        if name not in old:
            full = dotted((*key, name))
            hint = nearest(str(name), old, f"{dotted(key)}.")
            raise ConfigError(f"{place}: unknown key '{full}'.{hint} To add it, write +{full}=...")
        _check_new_keys(old[name], value, (*key, name), place, adding)
