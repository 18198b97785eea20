"""`hydra:` in a config: which overrides are Hydra's, and its tree as the lowest layer of `params`."""

import copy
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from runner.common.errors import ConfigError, nearest
from runner.common.nested import Key, fetch
from runner.config import hydra_tree, merge
from runner.config.hydra_tree import Override, Request
from runner.config.schema import outline
from runner.config.yaml_file import Document, Origin, Recipe

KEY = "hydra"
_KEYS = ("config", "overrides", "imports")
_FORM = "{config: configs/train.yaml, overrides: [experiment=a]}"
Layers = list[tuple[str, Document]]
Finder = Callable[[str, Path, str], Path]  # from a file's name, the folder to look in and the place that names it


def is_own(name: str) -> bool:
    """Whether an override sets the section `hydra` of our config, and not one of Hydra's own settings."""
    return name.lstrip("+") in (KEY, *(f"{KEY}.{key}" for key in _KEYS))


def put_under(files: Document, recipe: Recipe, find: Finder) -> tuple[Document, Layers]:
    """The files with the tree beneath them, and the overrides that are left for the runner. It changes `files`."""
    _apply(files, [each for each in recipe.overrides if is_own(each[0])])
    overrides = [each for each in recipe.overrides if not is_own(each[0])]
    written = files.value.pop(KEY, None)
    if written is None:
        return files, overrides
    hydra_tree.import_hydra(files.place((KEY,)))
    typed = [_for_hydra(name, layer) for name, layer in overrides if _is_hydras(name)]
    request = _request(written, files, recipe, typed, find)
    if request not in recipe.composed:  # a sweep asks for the same tree for many trials
        recipe.composed[request] = hydra_tree.compose(request)
    tree = recipe.composed[request]
    layer = copy.deepcopy(tree.layer)
    for key in recipe.replaced:
        _remove(layer, key)
    for override in typed:
        if not hydra_tree.is_choice(override, tree.groups):  # what is typed wins over our files too
            _remove(files, override.key)
    value = merge.merge(layer.value, files.value)
    # Where both have a mapping, ours only adds to theirs.
    origins = layer.origins | files.origins
    document = Document(value, origins, [*layer.files, *files.files], is_from_hydra=True)
    return document, [each for each in overrides if not _is_hydras(each[0])]


def _apply(files: Document, overrides: Iterable[tuple[str, Document]]) -> None:
    if isinstance(files.value.get(KEY), str):
        files.value[KEY] = {"config": files.value[KEY]}
    for name, layer in overrides:
        key = tuple(name.lstrip("+").split("."))
        value = {key[1]: layer.value} if key[1:] else layer.value
        files.value[KEY] = merge.merge(files.value.get(KEY), {"config": value} if isinstance(value, str) else value)
        files.origins = {at: origin for at, origin in files.origins.items() if at[: len(key)] != key}
        files.origins |= {(*key, *inner): origin for inner, origin in layer.origins.items()}


def _is_hydras(name: str) -> bool:
    return name.lstrip("+").partition(".")[0] not in (outline() or {})


def _request(written: object, files: Document, recipe: Recipe, typed: list[Override], find: Finder) -> Request:
    place = files.place((KEY, "config"))
    if not isinstance(written, dict):
        raise ConfigError(f"{place}: '{KEY}' takes keys and values, as in {_FORM}.")
    for name in written:
        if name not in _KEYS:
            hint = nearest(str(name), _KEYS, f"{KEY}.")
            raise ConfigError(f"{files.place((KEY, name))}: unknown key '{KEY}.{name}'.{hint}")
    if not isinstance(written.get("config"), str):
        raise ConfigError(f"{place}: '{KEY}' needs a 'config', the tree's primary file, as in {_FORM}.")
    folder = recipe.hydra_folder or Path.cwd()
    file = Path(os.path.abspath(find(written["config"], folder, place)))
    texts = enumerate(_texts(written, "overrides", files))
    overrides = [Override(text, files.place((KEY, "overrides", index))) for index, text in texts]
    return Request(file, (*overrides, *typed), tuple(_texts(written, "imports", files)), folder, place)


def _texts(written: dict[str, Any], name: str, files: Document) -> list[str]:
    value = written.get(name) or []
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
        example = "[experiment=a, 'tags=[x,y]']" if name == "overrides" else "[src.resolvers]"
        raise ConfigError(f"{files.place((KEY, name))}: '{KEY}.{name}' takes a list of texts, such as {example}.")
    return texts


def _for_hydra(name: str, layer: Document) -> Override:
    """What was typed reaches Hydra as it is. A value from Python or from a sweep is written in Hydra's grammar."""
    origin: Origin = layer.origins[()]
    return Override(origin.typed or f"{name}={_spelt(layer.value)}", origin.place)


def _spelt(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_spelt(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_spelt, value)) + "]"
    if isinstance(value, str):
        from hydra.core.override_parser.types import Quote, QuotedString

        return QuotedString(value, Quote.single).with_quotes()
    return repr(float(value)) if isinstance(value, float) else json.dumps(merge.plain(value, KEY))


def _remove(document: Document, key: Key) -> None:
    try:
        del fetch(document.value, key[:-1])[key[-1]]
    except (KeyError, TypeError):
        return
    document.origins = {at: origin for at, origin in document.origins.items() if at[: len(key)] != key}
