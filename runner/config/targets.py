"""Finding the code that a config names, by reading it: an import would cost seconds of torch."""

import ast
import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from runner.common import installed
from runner.common.errors import nearest

_only_there: ContextVar[set[str] | None] = ContextVar("only_there", default=None)


@contextlib.contextmanager
def installed_elsewhere() -> Iterator[set[str]]:
    """For a config that will run with other packages. Yields the modules that are missing here, and so not checked."""
    missing: set[str] = set()
    token = _only_there.set(missing)
    try:
        yield missing
    finally:
        _only_there.reset(token)


def _is_excused(module: str) -> bool:
    missing = _only_there.get()
    if missing is not None:
        missing.add(module)
    return missing is not None


def script(main: str, home: Path) -> Path | None:
    """The file of a `file.py:function`; None for a `module:function`."""
    module = main.rpartition(":")[0]
    return Path(os.path.abspath(home / Path(module).expanduser())) if module.endswith(".py") else None


def relative_main(main: str, home: Path, folder: Path) -> str:
    """`main` as it would be written in a config in `folder`."""
    file = script(main, home)
    return f"{os.path.relpath(file, folder)}:{main.rpartition(':')[2]}" if file else main


def check_main(main: str, home: Path, folders: list[Path]) -> str | None:
    """What is wrong with `main`, if anything."""
    module, _, function = main.rpartition(":")
    if not module or not function.isidentifier():
        return f"'main' is '{main}': expected file.py:function or package.module:function."
    if file := script(main, home):
        if not file.is_file():
            hint = nearest(file.name, sorted(other.name for other in file.parent.glob("*.py")))
            return f"'main' names {module}, but there is no such file in {file.parent}.{hint}"
        return _check_name(file, function)
    spec, rest = _find(module.split("."), folders)
    if spec is None or rest:
        if _is_excused(module):
            return None
        return f"'main' names the module '{module}', which is not installed, beside the config or in this folder."
    return _check_name(_file_of(spec), function)


def check_target(target: object, folders: list[Path], key: str = "_target_") -> str | None:
    """What is wrong with a `_target_` or `class_path`, as far as can be told without importing it."""
    parts = str(target).replace(":", ".").split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        return f"'{key}' is '{target}': expected a dotted name, such as torch.optim.AdamW."
    spec, rest = _find(parts, folders)
    if spec is None:
        if _is_excused(parts[0]):
            return None
        hint = nearest(parts[0], sorted(file.stem for folder in folders for file in folder.glob("*.py")))
        return f"'{key}' is '{target}', but there is no module '{parts[0]}'.{hint}"
    # Installed packages may make their names in ways that reading cannot see.
    file = _file_of(spec)
    return _check_name(file, rest[0]) if rest and is_users(file, folders) else None


def is_users(file: Path, folders: list[Path]) -> bool:
    """Whether a module's file belongs to the experiment, rather than to a library or to the runner."""
    return not is_library(file) and any(file.is_relative_to(folder) for folder in folders)


def is_library(file: Path) -> bool:
    return not set(installed.FOLDERS).isdisjoint(file.parts) or is_library_for_names(file)


def is_library_for_names(file: Path) -> bool:
    """For what decides a run's default name. Stored names were made with dist-packages counted as the user's."""
    libraries = (Path(sys.prefix) / "lib", Path(sys.base_prefix) / "lib", Path(__file__).parents[1])
    return "site-packages" in file.parts or any(file.is_relative_to(library) for library in libraries)


def annotates_cfg(main: str, home: Path, folders: list[Path]) -> bool:
    """Whether `main` may declare a class for `cfg`."""
    module, _, function = main.rpartition(":")
    if module == "__main__":  # its caller has the function itself to look at
        return False
    spec = _find(module.split("."), folders)[0]
    file = script(main, home) or _file_of(spec)
    if file.suffix != ".py":
        return True
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.FunctionDef) and node.name == function:
            hints = [ast.unparse(arg.annotation) for arg in node.args.args[1:2] if arg.annotation]
            return any(hint.rpartition(".")[2] not in ("Any", "Params", "dict") for hint in hints)
    return True


def imported_by(main: str, targets: list[str], home: Path, folders: list[Path]) -> set[str]:
    """The packages that the modules of `main` and of these `_target_`s import by name."""
    file = script(main, home)
    names = targets if file else [main, *targets]
    specs = [_find(name.replace(":", ".").split("."), folders)[0] for name in names]
    files = [file or Path(), *map(_file_of, specs)]
    texts = (each.read_text(errors="replace") for each in files if each.suffix == ".py")
    return {name for text in texts for name in re.findall(r"^(?:from|import) +(\w+)", text, re.MULTILINE)}


def _find(parts: list[str], folders: list[Path]) -> tuple[ModuleSpec | None, list[str]]:
    """The deepest module that a dotted name starts with, and the rest of the name."""
    if parts[0] == "__main__":  # a script or a notebook, which no other process can read
        return ModuleSpec(parts[0], None), parts[1:]
    spec = PathFinder.find_spec(parts[0], [str(folder) for folder in folders])
    if spec is None or spec.origin is None:  # a bare folder yields to an installed package
        try:
            spec = find_spec(parts[0]) or spec
        except (ValueError, ImportError):
            spec = ModuleSpec(parts[0], None) if parts[0] in sys.modules else None
    depth = 1
    while spec and depth < len(parts) and spec.submodule_search_locations:
        inner = PathFinder.find_spec(parts[depth], list(spec.submodule_search_locations))
        if inner is None:
            break
        spec = inner
        depth += 1
    return spec, parts[depth:]


def _file_of(spec: ModuleSpec | None) -> Path:
    return Path(spec.origin) if spec and spec.origin else Path()


def _check_name(file: Path, name: str) -> str | None:
    if file.suffix != ".py":
        return None
    try:
        defined, bound = _names_in(file.read_bytes(), str(file))
    except (SyntaxError, ValueError, OSError) as error:
        return f"cannot read {file.name}: {error}."
    if {name, "*", "__getattr__"} & {*defined, *bound}:
        return None
    return f"{file.name} defines no '{name}'.{nearest(name, defined)}"


@functools.lru_cache(maxsize=32)  # each trial of a sweep is checked
def _names_in(source: bytes, file: str) -> tuple[tuple[str, ...], frozenset[str]]:
    """Its functions and classes, and the other names that it binds."""
    nodes = list(ast.walk(ast.parse(source, file)))
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    bound = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return tuple(defined), frozenset(bound)
