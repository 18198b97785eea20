"""Importing the user's code, and recording which of it a run has used."""

import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.common import job_folder, masking, open_files, secrets
from runner.common.errors import ConfigError
from runner.common.installed import is_installed
from runner.config import targets
from runner.config.config import Config
from runner.storage import Store

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_of_libraries: dict[str, object] = {}  # the modules that are known to come from no file of the user's


@contextlib.contextmanager
def importable(config: Config) -> Iterator[None]:
    """Work in the launch folder with the experiment's folders on the path, then forget its modules."""
    masking.note(config.secret_values)
    secrets.note_variables(config.variables)
    unpacked = config.captured.unpacked() if config.captured else contextlib.nullcontext()
    with on_path(config.folders), contextlib.chdir(config.launch), unpacked:
        try:
            yield
        finally:
            open_files.flush()


@contextlib.contextmanager
def on_path(folders: list[Path]) -> Iterator[None]:
    """Put folders first on the path. On leaving, forget the modules that were imported from them."""
    path = list(sys.path)
    known = sys.modules.copy()
    sys.path[:0] = map(str, folders)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = path
        for name in _modules(folders, [name for name in list(sys.modules) if name not in known]):
            del sys.modules[name]


def import_main(config: Config) -> Callable[..., Any]:
    name, _, function = config.main.rpartition(":")
    if name == "__main__" and config.captured and config.captured.live:
        return config.captured.live[function]
    if file := targets.script(config.main, config.home):
        # Under its own name, so that siblings and loader processes import the same module.
        name = file.stem
        if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(file):
            name = f"_experiment_{name}"
            sys.modules.pop(name, None)
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    main = getattr(importlib.import_module(name), function, None)
    try:
        inspect.signature(main).bind("run", "cfg")  # type: ignore[arg-type]
    except TypeError:
        place = config.document.place(("main",))
        raise ConfigError(f"{place}: '{config.main}' must be a function of (run, cfg).") from None
    return main  # type: ignore[return-value]


def fingerprints(config: Config) -> dict[str, str]:
    """A checksum of each of the user's imported files, by its path from the config's folder."""
    modules = _modules(config.folders, _names_outside_libraries())
    if config.captured:  # which has checksums of the parts of the script that it uses
        modules = {name: file for name, file in modules.items() if name not in ("__main__", "__mp_main__")}
    files = sorted(set(modules.values()))
    return {os.path.relpath(file, config.file.parent): checksum(file) for file in files}


def record(config: Config, attempt: Store) -> None:
    """An upload is deleted with its job, and may have no commit, so the run keeps a copy of what it imported."""
    files = fingerprints(config)
    attempt.put_record("code.json", {"files": files})
    if root := job_folder.root(config.file):
        paths = {Path(os.path.normpath(config.file.parent / name)) for name in files}
        paths |= {job_folder.here(Path(os.path.abspath(file))) for file in config.document.files}
        with (
            attempt.writer("code.zip") as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
        ):
            for path in sorted(path for path in paths if path.is_relative_to(root) and path.is_file()):
                archive.write(path, path.relative_to(root))


def checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _names_outside_libraries() -> list[str]:
    """A process has thousands of modules, and each trial in it asks. So a library's is looked into only once."""
    modules = sys.modules.copy()
    names = [name for name, module in modules.items() if _of_libraries.get(name) is not module]
    for name in names:
        file = _file_of(modules[name])
        if file is None or file.startswith(_STANDARD_LIBRARY) or is_installed(file):
            _of_libraries[name] = modules[name]
    return names


def _file_of(module: object) -> str | None:
    # Through __dict__, since some libraries' lazy modules import on any attribute access.
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def _modules(folders: list[Path], names: Iterable[str]) -> dict[str, Path]:
    files = {name: _file_of(sys.modules.get(name)) for name in names}
    starts = tuple(map(str, folders))
    near = {
        name: Path(file) for name, file in files.items() if file and file.startswith(starts) and not is_installed(file)
    }
    return {name: file for name, file in near.items() if targets.is_users(file, folders)}
