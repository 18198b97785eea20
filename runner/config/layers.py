"""Stacking a config's layers: Hydra's tree, the files that it extends, the file, its computed layer, then overrides."""

import dataclasses
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.common.errors import ConfigError, nearest
from runner.common.log import warn
from runner.common.nested import Key, leaves
from runner.config import hydra_layer, imports, merge, mounts, targets, yaml_file
from runner.config.instantiate import instantiate
from runner.config.interpolation import resolve
from runner.config.leftover_arguments import Leftovers
from runner.config.schema import outline
from runner.config.yaml_file import Document, Origin, Recipe
from runner.storage import open_store

MAX_FILES = 100
_COMPUTED = "computed"
_SECTIONS = ("params", *(name for name, keys in (outline() or {}).items() if keys))


def stack(source: Path | str, overrides: merge.Overrides, given: Document | None = None) -> tuple[Document, Path]:
    """The merged document, and the folder that its `main` is relative to. `source` is a file, or a URI.

    A document that is `given` is read as if that file held it.
    """
    path = local_name(source)
    first = given or (yaml_file.read_file(source, str(source)) if isinstance(source, Path) else _fetch(source))
    merged = Document({}, {(): first.origins[()]})
    home = path.parent
    leftovers = Leftovers()
    recipe = Recipe(merged, Path.cwd())
    for file, layer in _files(path, first, (), []):
        if layer is not first or (isinstance(source, Path) and not given):
            merged.files.append(file)
        merged.value = merge.merge(_without_replaced(merged.value, layer), layer.value)
        merged.origins |= {key: origin for key, origin in layer.origins.items() if key}
        leftovers.note(merged)
        if "main" in layer.value:
            home = file.parent
        recipe = _with_file(recipe, layer, Path(os.path.abspath(file.parent)))
    typed = list(merge.parse_overrides(overrides))
    if {_COMPUTED, hydra_layer.KEY} & merged.value.keys() or any(hydra_layer.is_own(name) for name, _ in typed):
        merged.recipe = recipe
    final = under(merged, typed)
    leftovers.report(merged, final)
    if final.value.get("main") != merged.value.get("main"):
        home = path.parent
    return final, home


def _with_file(recipe: Recipe, layer: Document, folder: Path) -> Recipe:
    if _COMPUTED in layer.value:
        recipe = dataclasses.replace(recipe, folder=folder)
    hydra = layer.value.get(hydra_layer.KEY)
    if isinstance(hydra, str) or (isinstance(hydra, dict) and "config" in hydra):
        recipe = dataclasses.replace(recipe, hydra_folder=folder)
    replaced = [key for key, origin in layer.origins.items() if origin.replaces]
    return dataclasses.replace(recipe, replaced=(*recipe.replaced, *replaced))


def under(document: Document, values: Iterable[tuple[str, Document]]) -> Document:
    """A copy with more layers on it, each a dotted key and its value. What they may change is made again."""
    if not document.recipe:
        return merge.overridden(document, values)
    recipe = dataclasses.replace(document.recipe, overrides=(*document.recipe.overrides, *values))
    base, overrides = hydra_layer.put_under(merge.overridden(recipe.files, ()), recipe, _find_tree)
    settings = {}
    if base.value.get(_COMPUTED) is not None:
        settings = merge.plain(_compute(merge.overridden(base, overrides), recipe.folder), _COMPUTED)
    base.value.pop(_COMPUTED, None)
    base.value = merge.merge(base.value, settings)
    base.origins |= {key: Origin(base.place((_COMPUTED,))) for key, _ in leaves(settings) if key}
    return dataclasses.replace(merge.overridden(base, overrides), recipe=recipe)


def _compute(document: Document, folder: Path) -> dict[Any, Any]:
    """The settings that a function makes. `document` has its overrides, so that they reach the arguments."""
    place = document.place((_COMPUTED,))
    call = document.value[_COMPUTED]
    if not isinstance(call, dict) or "_target_" not in call:
        raise ConfigError(f"{place}: '{_COMPUTED}' needs a '_target_', a function that returns settings.")
    if problem := targets.check_target(call["_target_"], [folder]):
        raise ConfigError(f"{place}: {problem}")
    call = resolve(document.value, document.place, only=(_COMPUTED,)).values[_COMPUTED]
    with imports.on_path([folder]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        made = instantiate(call)
    for each in caught:
        warn(str(each.message))
    if not isinstance(made, dict):
        raise ConfigError(f"{place}: '{call['_target_']}' must return a dict of settings, not a {type(made).__name__}.")
    return made


def _without_replaced(value: object, layer: Document, key: Key = ()) -> object:
    if not isinstance(value, dict) or key not in layer.origins:
        return value
    if layer.origins[key].replaces:
        return {}
    return {name: _without_replaced(inner, layer, (*key, name)) for name, inner in value.items()}


def local_name(source: Path | str) -> Path:
    """A config at a URI is read as if it lay in the launch folder."""
    return source if isinstance(source, Path) else Path(open_store(source).name)


def _fetch(uri: str) -> Document:
    store = open_store(uri)
    data = store.parent.get(store.name)
    if data is None:
        raise ConfigError(f"{store.label}: no such config file.")
    return yaml_file.parse(data, store.label)


def _files(
    path: Path, layer: Document, chain: tuple[Path, ...], found: list[tuple[Path, Document]]
) -> list[tuple[Path, Document]]:
    """Add to `found` the files that a layer extends, then the layer. `chain` is the files that led to it."""
    if not isinstance(layer.value, dict | None):
        raise ConfigError(f"{path}:1: a config holds keys and values, such as 'main: train.py:main'.")
    # A heading whose lines are all commented out changes nothing.
    layer.value = {
        name: value
        for name, value in (layer.value or {}).items()
        if not (name in _SECTIONS and layer.origins[(name,)].word == "")
    }
    chain = (*chain, path)
    bases = layer.value.pop("extends", None) or []
    if not isinstance(bases, list):
        bases = [bases]
    for index, written in enumerate(bases):
        place = layer.place(("extends", index))
        base, key = mounts.entry(written, place)
        file = _find(base, path.parent, place, "extends")
        if any(earlier.exists() and file.samefile(earlier) for earlier in chain):
            raise ConfigError(f"{place}: 'extends' forms a cycle: {' -> '.join(map(str, (*chain, file)))}.")
        if len(found) + len(chain) >= MAX_FILES:
            raise ConfigError(f"{place}: a config may extend at most {MAX_FILES} files.")
        document = yaml_file.read_file(file, str(file))
        if key:
            found.append((file, mounts.mounted(document, key)))
        else:
            _files(file, document, chain, found)
    found.append((path, layer))
    return found


def _find(name: str, folder: Path, place: str, verb: str) -> Path:
    file = Path(os.path.normpath(folder / _expand(name, place)))
    if not file.is_file() and _expand(name, place).is_file():  # from the launch folder, as a job's best.yaml has it
        file = _expand(name, place)
    if not file.is_file():
        hint = nearest(file.name, sorted(other.name for other in file.parent.glob("*.y*ml")))
        raise ConfigError(f"{place}: {verb} '{name}', but {file} is not a file.{hint}")
    return file


def _find_tree(name: str, folder: Path, place: str) -> Path:
    return _find(name, folder, place, "hydra.config is")


def _expand(base: str, place: str) -> Path:
    return Path(str(resolve({"extends": base}, lambda key: place).values["extends"])).expanduser()
