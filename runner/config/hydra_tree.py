"""Having Hydra compose a tree of configs, and finding the file and line that each of its values came from."""

import contextlib
import importlib
import os
import re
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from runner.common import log
from runner.common.errors import ConfigError
from runner.common.nested import Key, assign, leaves
from runner.config import foreign_text, hydra_errors, imports, merge, mounts, yaml_file
from runner.config.yaml_file import Document, Origin

_PARAMS = ("params",)
_HYDRA_VALUE = re.compile(r"(?<!\\)\$\{\s*hydra\s*:\s*([^\s${}]+)\s*\}")
_OUTPUT = "${hydra:runtime.output_dir}"
# These are known only later, or differ from one start to the next.
_LATER = {"runtime.output_dir": _OUTPUT, "run.dir": _OUTPUT, "runtime.cwd": "${hydra:runtime.cwd}"}
_composing = threading.Lock()  # Hydra's state belongs to the process
_imported: set[tuple[Path, str]] = set()


@dataclass(frozen=True)
class Override:
    """One of Hydra's overrides, and where it was written."""

    text: str
    place: str

    @property
    def key(self) -> Key:
        """What it sets in `params`, unless it chooses from a group."""
        return (*_PARAMS, *self.text.partition("=")[0].lstrip("+~").strip().split("."))


@dataclass(frozen=True)
class Request:
    """What Hydra is asked for."""

    file: Path
    overrides: tuple[Override, ...]
    imports: tuple[str, ...]
    folder: Path  # where those modules are
    place: str


@dataclass(frozen=True)
class Tree:
    """What Hydra composed."""

    layer: Document  # with the values under `params`, not yet resolved
    groups: frozenset[str]


def compose(request: Request) -> Tree:
    hydra = import_hydra(request.place)
    texts = [each.text for each in request.overrides]
    with _composing, imports.on_path([request.folder, Path.cwd()]), _passing_on_warnings():
        _import_registrations(request)
        try:
            with _initialized(hydra, request.file) as loader:
                composed = hydra.compose(request.file.name, texts, return_hydra_config=True)
                defaults = loader.compute_defaults_list(request.file.name, texts, hydra.types.RunMode.RUN).defaults
        except Exception as error:  # it lets those of PyYAML, OmegaConf and Python through
            places = {each.text: each.place for each in request.overrides}
            raise hydra_errors.explain(error, request.file, places, request.place) from None
    values = merge.plain(OmegaConf.to_container(composed, enum_to_str=True), "hydra")
    own = values.pop("hydra")
    _warn_of_what_does_not_run(own, request)
    groups = frozenset(own["runtime"]["choices"])
    layer = Document({"params": values}, {(): Origin(request.place), _PARAMS: Origin(request.place, is_foreign=True)})
    folders = [Path(each["path"]) for each in own["runtime"]["config_sources"] if each["schema"] == "file"]
    for default in defaults:
        _note_origins(layer, default.config_path, default.package, folders)
    for override in request.overrides:
        if not is_choice(override, groups):
            _note_override(layer, override)
    for key, value in list(leaves(layer.value, lists=True)):
        if isinstance(value, str):
            assign(layer.value, key, _with_hydras_values(value, own, layer.place(key)))
    layer.value = foreign_text.moved(layer.value, _PARAMS)
    return Tree(layer, groups)


def _warn_of_what_does_not_run(own: dict[str, Any], request: Request) -> None:
    if own.get("mode") == "MULTIRUN":
        log.warn(
            f"{request.place}: the tree asks for a multirun, but Hydra's sweeper does not run, so this is one run. "
            "Give its space to `runner sweep`."
        )
    for override in request.overrides:
        if override.key[1:] == ("hydra", "run", "dir"):
            log.warn(f"{override.place}: this has no effect. Set storage and name, which give the run's folder.")


def is_choice(override: Override, groups: frozenset[str]) -> bool:
    return ".".join(map(str, override.key[1:])) in groups


def import_hydra(place: str) -> Any:
    try:
        hydra = importlib.import_module("hydra")
        importlib.import_module("hydra.core.global_hydra")
    except ImportError:
        raise ConfigError(
            f"{place}: 'hydra' needs Hydra, which is not installed. Install the runner's extra: pip install '.[hydra]'."
        ) from None
    return hydra


@contextlib.contextmanager
def _initialized(hydra: Any, file: Path) -> Iterator[Any]:
    """The caller may have a Hydra of its own, as a script under `@hydra.main` has."""
    shared = hydra.core.global_hydra.GlobalHydra
    theirs = shared.instance().hydra
    shared.instance().clear()
    older = {"version_base": None} if hydra.__version__.startswith("1.3.") else {}
    try:
        with hydra.initialize_config_dir(os.path.abspath(file.parent), job_name=file.stem, **older):
            yield shared.instance().config_loader()
    finally:
        shared.instance().hydra = theirs


@contextlib.contextmanager
def _passing_on_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        yield
    for each in caught:
        log.warn(f"Hydra: {' '.join(str(each.message).split())}")


def _import_registrations(request: Request) -> None:
    """Once in a process, since OmegaConf refuses a resolver that is registered again."""
    for name in request.imports:
        if (request.folder, name) in _imported:
            continue
        try:
            importlib.import_module(name)
        except Exception as error:
            raise ConfigError(f"{request.place}: cannot import '{name}': {type(error).__name__}: {error}.") from None
        _imported.add((request.folder, name))


def _note_origins(layer: Document, name: str, package: str | None, folders: list[Path]) -> None:
    """Hydra merges its files in this order, so the last one that has a key gave its value."""
    file = hydra_errors.config_file(name, folders)
    if file is None:  # a structured config, or one in a package
        return
    layer.files.append(file)
    try:
        with log.scope(silent=True):
            theirs = yaml_file.read_file(file, str(file))
    except ConfigError:  # Hydra has read it, and knows more of YAML's tags
        return
    under = (*_PARAMS, *package.split(".")) if package else _PARAMS
    layer.origins |= mounts.origins(theirs, under)


def _note_override(layer: Document, override: Override) -> None:
    origin = Origin(override.place, is_foreign=True)
    layer.origins[override.key] = origin
    if not override.text.partition("=")[2].lstrip().startswith("{"):  # a mapping is merged, and the rest stays
        layer.origins |= {key: origin for key in layer.origins if key[: len(override.key)] == override.key}


def _with_hydras_values(text: str, own: dict[str, Any], place: str, chain: tuple[str, ...] = ()) -> Any:
    """Fill in `${hydra:...}` now, so that neither the workers nor a stored run need Hydra."""

    def value_of(name: str) -> Any:
        if name in _LATER:
            return _LATER[name]
        value: Any = own
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value == "???" or name in chain:
            raise ConfigError(f"{place}: ${{hydra:{name}}} has no value here. Give the key one, under 'params'.")
        if not isinstance(value, str):
            return value
        inner = re.sub(r"\$\{\s*hydra\.", "${hydra:", value)  # among themselves, Hydra's settings are plain keys
        return _with_hydras_values(inner, own, place, (*chain, name))

    whole = _HYDRA_VALUE.fullmatch(text)
    return value_of(whole[1]) if whole else _HYDRA_VALUE.sub(lambda found: str(value_of(found[1])), text)
