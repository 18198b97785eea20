"""Reading a sweep from its file or from `runner.sweep`'s arguments, with its overrides."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.common.errors import ConfigError, nearest
from runner.common.nested import dotted
from runner.config import errors, merge, sources, yaml_file
from runner.config.interpolation import resolve
from runner.config.load import Config, Draft
from runner.config.schema import outline
from runner.config.yaml_file import Document, Origin
from runner.search.schema import SweepSettings

_KEYS = outline(SweepSettings) or {}
_CONFIG_KEYS = outline() or {}
_FOR_THE_CONFIG = ("overrides", "space", "start")  # so their ${...} are resolved there, for each trial
_GOAL = ("metric", "mode")  # as Tune names them
Layers = list[tuple[str, Document]]


@dataclass(frozen=True)
class SweepSpec:
    """A sweep as the user wrote it, before any check of its space against its config."""

    settings: SweepSettings
    document: Document
    draft: Draft  # the config, with its overrides
    stem: str
    typed: Layers  # the overrides that went to the config
    searcher: object = None  # Tune's own objects, where the user gave them
    scheduler: object = None


def read(
    target: Config | Draft | str | os.PathLike[str], overrides: merge.Overrides, arguments: dict[str, Any]
) -> SweepSpec:
    """`target` is a sweep's file, or a config that `arguments` give a space for."""
    if isinstance(target, Config):
        target = sources.draft(target)
    document, folder, stem = _document(target, arguments)
    objects = {}
    for key in ("search", "scheduler"):
        if not isinstance(arguments.get(key), str | Mapping | None):
            objects[key] = arguments.pop(key)
    for key, value in arguments.items():
        layer = Document(copy.deepcopy(value), {(): Origin(f"runner.sweep({key}=...)")})
        _put(document, (key,), layer, merging=False)
    typed = _override(document, overrides)
    for key in objects:
        document.value.pop(key, None)
    settings = _validate(document)
    draft = target if isinstance(target, Draft) else sources.draft(_config_file(document, folder, settings.config))
    if not draft.document.is_from_hydra:  # which takes any other key, such as trainer=gpu
        _refuse_misspelt(typed)
    written = [(str(key), document.part(("overrides", key))) for key in settings.overrides]
    draft = draft.under([*written, *typed])
    return SweepSpec(settings, document, draft, stem, typed, objects.get("search"), objects.get("scheduler"))


def is_sweep(path: str) -> bool:
    """Whether a file that may be a config is a sweep's. Any fault in it is for its own reader to report."""
    if not os.path.isfile(path):
        return False
    values = yaml_file.read_file(Path(path), path).value
    return isinstance(values, dict) and bool({"config", "space"} & values.keys()) and "main" not in values


def _config_file(document: Document, folder: Path, written: str) -> Path:
    file = Path(os.path.normpath(folder / Path(written).expanduser()))
    if not file.is_file():
        hint = nearest(file.name, sorted(other.name for other in file.parent.glob("*.y*ml")))
        raise ConfigError(f"{document.place(('config',))}: 'config' names {file}, which is not a file.{hint}")
    return file


def _document(target: Draft | str | os.PathLike[str], arguments: dict[str, Any]) -> tuple[Document, Path, str]:
    file = target.file if isinstance(target, Draft) else yaml_file.existing(target, "sweep")
    if not isinstance(target, Draft):
        document = yaml_file.read_file(file, str(file))
        if not isinstance(document.value, dict):
            raise ConfigError(f"{file}:1: a sweep holds keys and values, such as 'config: config.yaml'.")
        if "config" in document.value or not {"main", "extends"} & document.value.keys():
            return document, file.parent, file.stem
    in_python = isinstance(target, Draft) and target.in_python
    if not in_python and not {"space", "search", "scheduler"} & arguments.keys():
        raise ConfigError(
            f"{file} is a config. A sweep's file names it with 'config: {file.name}', and adds a 'space'."
        )
    return Document({"config": file.name}, {(): Origin("runner.sweep")}), file.parent, f"{file.stem}-sweep"


def _override(document: Document, overrides: merge.Overrides) -> Layers:
    """Apply those that name a key of the sweep, and return those that are the config's."""
    others = []
    for name, layer in merge.parse_overrides(overrides):
        first, _, rest = name.partition(".")
        if first == "overrides" and rest:
            others.append((rest, layer))
        elif first in _KEYS:
            _override_own(document, first, rest, layer)
        else:
            others.append((name, layer))
    return others


def _refuse_misspelt(typed: Layers) -> None:
    for name, layer in typed:
        if name in _GOAL:
            raise _no_goal(name, layer.place(()))
        first = name.partition(".")[0]
        hint = "" if first.lstrip("+") in _CONFIG_KEYS else nearest(first, _KEYS)
        if "Did you mean" in hint:
            raise ConfigError(f"{layer.place(())}: unknown key '{name}'.{hint}")


def _no_goal(key: str, place: str) -> ConfigError:
    """The nearest key, `metrics`, would be accepted, and would not change the ranking."""
    return ConfigError(f"{place}: unknown key '{key}'. Trials are ranked by the config's 'validate.{key}'.")


def _override_own(document: Document, first: str, rest: str, layer: Document) -> None:
    if first == "name" and layer.value is not None:
        layer.value = layer.origins[()].word or layer.value
    if first == "space" and rest:
        found = _remove(document.value.get("space"), rest)
        if layer.value is None:
            if not found:
                raise ConfigError(f"{layer.place(())}: the space has no '{rest}' to leave out.")
            return
    if rest:
        _put(document, (first, rest), layer, merging=False)
    else:
        _put(document, (first,), layer, merging=first == "scheduler")


def _remove(space: object, name: str) -> bool:
    """Take out an entry, whether it is written with dots or nested."""
    if not isinstance(space, dict):
        return False
    for key in list(space):
        if name == key:
            del space[key]
            return True
        if name.startswith(f"{key}.") and _remove(space[key], name.removeprefix(f"{key}.")):
            if not space[key]:
                del space[key]
            return True
    return False


def _put(document: Document, key: tuple[str, ...], layer: Document, *, merging: bool) -> None:
    node = document.value
    if len(key) > 1:
        section = node.get(key[0])
        if key[0] == "scheduler" and isinstance(section, str):
            section = {"kind": section}
        if key[0] == "repeats" and not isinstance(section, dict):
            section = None  # keys take the place of a number of seeds
        node[key[0]] = section or {}
        node = node[key[0]]
        if not isinstance(node, dict):
            raise ConfigError(f"{layer.place(())}: '{key[0]}' has no key '{key[1]}'.")
    if merging and isinstance(layer.value, dict) and "kind" not in layer.value:
        node[key[-1]] = merge.merge(node.get(key[-1]), layer.value)
    else:
        node[key[-1]] = layer.value
        document.origins = {at: origin for at, origin in document.origins.items() if at[: len(key)] != key}
    document.origins |= {(*key, *inner): origin for inner, origin in layer.origins.items()}


def _validate(document: Document) -> SweepSettings:
    values = {key: value for key, value in document.value.items() if value is not None or key not in _KEYS}
    origin = document.origins.get(("name",))
    if "name" in values and origin and origin.word:
        values["name"] = origin.word
    own = {key: value for key, value in values.items() if key not in _FOR_THE_CONFIG}
    values |= resolve(copy.deepcopy(own), document.place, datetime.now()).values
    for key in _GOAL:
        if key in values:
            raise _no_goal(key, document.place((key,)))
    if misplaced := _misplaced(values):
        place = document.place((misplaced,))
        raise ConfigError(f"{place}: '{misplaced}' is a key of the config. In a sweep it goes under 'overrides'.")
    settings = errors.validate(SweepSettings, values, document.place)
    if settings.scheduler and isinstance(values["scheduler"], dict):
        for key in values["scheduler"].keys() - {"kind", *settings.scheduler.options}:
            raise ConfigError(
                f"{document.place(('scheduler', key))}: '{dotted(('scheduler', key))}' means nothing to "
                f"{settings.scheduler.kind}, which takes {', '.join(settings.scheduler.options)}."
            )
    return settings


def _misplaced(keys: Iterable[Any]) -> Any:
    return next((key for key in keys if key not in _KEYS and str(key).partition(".")[0] in _CONFIG_KEYS), None)
