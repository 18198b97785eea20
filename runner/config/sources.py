"""Whatever Python may give as a config: a file, a mapping, a function, or a Config that is loaded already."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from runner.common import arguments
from runner.common.errors import ConfigError
from runner.common.nested import Key, dotted, leaves
from runner.config import captured, fingerprint, layers, merge, placement, targets
from runner.config.config import Config
from runner.config.fingerprint import SCRIPT
from runner.config.load import Draft
from runner.config.merge import Overrides
from runner.config.yaml_file import Document, Origin
from runner.storage import open_store

Source = Config | str | os.PathLike[str] | Mapping[str, Any] | Callable[..., object]
_Loaded = TypeVar("_Loaded", Config, Draft)
_NO_FILE = ".settings"  # ends the name of a file that does not exist, and that a run is named after
_ACCEPTED = "a config file's path, a mapping of settings, a function of (run, cfg), or what runner.load returns"
_OVERRIDES = "a mapping such as {'params.lr': 0.1}, or a list such as ['params.lr=0.1']"


def load(path: Source, overrides: Overrides = ()) -> Config:
    """Read and check a config, without training.

    `path` is a file, a mapping of settings, or a function of `(run, cfg)`. `overrides` are `key=value` strings, or a
    mapping from dotted keys to values. For a function, they are all of its settings. Raises ConfigError.
    """
    if not isinstance(path, Config):
        return draft(path, overrides).build()
    if checked(overrides):
        raise ConfigError("This config is already resolved. Give the overrides to runner.load.")
    return _with_code(path, None)


def draft(source: Source, overrides: Overrides = ()) -> Draft:
    """As `load`, but not resolved yet, so that more layers can go on it. It can be pickled, with its function."""
    overrides = checked(overrides)
    if isinstance(source, Config):
        loaded = dataclasses.replace(Draft.of(source), in_python=source.file.suffix in (".py", _NO_FILE))
        return _with_code(loaded.under(merge.parse_overrides(overrides)), None)
    if isinstance(source, Mapping):
        return _of_mapping(source, overrides)
    if callable(source):
        return _of_function(source, overrides)
    if not arguments.is_path(source):
        arguments.refuse("The config", source, _ACCEPTED)
    function, overrides = _without_function(overrides)
    if function:
        return _with_main(Draft.read(source, overrides), function)
    read = Draft.read(source, overrides)
    if _names_in_script(read.document) and read.document.files:
        # The config.yaml of a run and the best.yaml of a sweep lie beside their function.
        read = dataclasses.replace(read, captured=captured.stored(open_store(read.file.parent)))
    return _with_code(read, None)


def checked(overrides: Any) -> Mapping[str, Any] | list[str]:
    """The overrides, in a form that can be read twice."""
    if overrides is None:
        return []
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Iterable) or isinstance(overrides, bytes):
        arguments.refuse("'overrides'", overrides, _OVERRIDES)
    names = list(overrides)
    for name in names:
        arguments.check("An override", name, str, f"text, in {_OVERRIDES}")
    return overrides if isinstance(overrides, Mapping) else names


def _of_function(function: Callable[..., object], settings: Mapping[str, Any] | list[str]) -> Draft:
    if isinstance(settings, Mapping):
        if "main" in settings:
            raise ConfigError("The settings have a 'main', but the function is the main. Leave one of them out.")
        return _of_mapping({**settings, "main": function}, [])
    return _of_mapping({"main": function}, []).under(merge.parse_overrides(settings))


def _of_mapping(settings: Mapping[str, Any], overrides: Mapping[str, Any] | list[str]) -> Draft:
    """It is read as if it were a file: beside the function's own, or else in the working folder."""
    function, values = _without_function(settings)
    later, overrides = _without_function(overrides)
    function = later or function
    first = _nested(values)
    if function:
        first.value["main"], file = _place(function)
    else:
        module = str(first.value.get("main", "")).rpartition(":")[0].removesuffix(".py")
        file = Path.cwd() / f"{Path(module).name.rpartition('.')[2].strip('_') or 'config'}{_NO_FILE}"
    document, home = layers.stack(file, overrides, first)
    made = Draft(document, file, Path(os.path.abspath(home)), Path.cwd(), datetime.now(), in_python=True)
    return _with_code(made, function)


def _without_function(settings: Any) -> tuple[Callable[..., object] | None, Any]:
    if isinstance(settings, Mapping) and callable(settings.get("main")):
        return settings["main"], {name: value for name, value in settings.items() if name != "main"}
    return None, settings


def _with_main(read: Draft, function: Callable[..., object]) -> Draft:
    main, file = _place(function)
    layer = Document(main, {(): Origin("override 'main'")})
    return _with_code(dataclasses.replace(read.under([("main", layer)]), home=file.parent), function)


def _nested(settings: Mapping[str, Any]) -> Document:
    """Keys may be dotted, nested, or both."""
    document = Document({}, {(): Origin("the settings")})
    for name, value in settings.items():
        arguments.check("A key of the settings", name, str, "text, such as 'train.length'")
        *outer, last = placement.key_parts(name.lstrip("+"))
        node = document.value
        for depth, part in enumerate(outer, 1):
            node = node.setdefault(part, {})
            if not isinstance(node, dict):
                raise ConfigError(f"setting '{name}': '{dotted(tuple(outer[:depth]))}' is not a mapping.")
        node[last] = merge.merge(node.get(last), merge.plain(value, name))
    for key, _ in leaves(document.value, lists=True):
        for depth in range(1, len(key) + 1):
            document.origins[key[:depth]] = Origin("the settings")
    return document


def _place(function: Callable[..., object]) -> tuple[str, Path]:
    """The `main` that names a function, and the file that stands for its config. The run is named after that file."""
    if isinstance(function, type) or hasattr(function, "state_dict"):  # a model, which can be called too
        arguments.refuse("The config", function, _ACCEPTED)
    name = _name(function)
    try:
        inspect.signature(function).bind("run", "cfg")
    except (TypeError, ValueError):
        raise ConfigError(f"'{name}' must be a function of (run, cfg).") from None
    module = sys.modules.get(getattr(function, "__module__", ""))
    path = getattr(module, "__file__", None) or ""
    file = Path(os.path.abspath(path)) if path.endswith(".py") and os.path.isfile(path) else None
    if module and file and fingerprint.is_importable(function) and getattr(module, name, None) is function:
        if not module.__package__:
            return f"{file.name}:{name}", file
        root = Path.cwd() if targets.is_library_for_names(file) else file.parents[module.__package__.count(".") + 1]
        return f"{module.__name__}:{name}", root / f"{module.__name__}{_NO_FILE}"
    if file and not targets.is_library_for_names(file):
        return f"{SCRIPT}:{name}", file
    return f"{SCRIPT}:{name}", Path.cwd() / f"{name}{_NO_FILE}"


def _name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "main"


def _with_code(loaded: _Loaded, function: Callable[..., object] | None) -> _Loaded:
    """With what it names in the script or notebook, as that is now."""
    if loaded.captured and loaded.captured.live is None:
        return loaded
    known = dict(loaded.captured.live or {}) if loaded.captured else {}
    objects = {}
    for key, name in _names_in_script(loaded.document).items():
        found = function if function and key == ("main",) else known.get(name)
        if found is None:
            found = vars(sys.modules[SCRIPT]).get(name)
        if found is None:
            raise ConfigError(f"{loaded.document.place(key)}: this script or notebook defines no '{name}'.")
        objects[name] = found
    return dataclasses.replace(loaded, captured=captured.capture(objects)) if objects else loaded


def _names_in_script(document: Document) -> dict[Key, str]:
    names = {}
    for key, value in leaves(document.value, lists=True):
        if isinstance(value, str) and (key == ("main",) or key[-1] in ("_target_", "class_path")):
            module, _, rest = value.replace(":", ".").partition(".")
            if module == SCRIPT and not rest.startswith("py."):
                names[key] = rest.partition(".")[0]
    return names
