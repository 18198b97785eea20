"""Code that no other process can import, from a script or a notebook, packed with the values that it uses."""

import contextlib
import dataclasses
import functools
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.common import secrets
from runner.common.errors import ConfigError, StorageError
from runner.config import fingerprint, targets
from runner.config.fingerprint import SCRIPT, STATE, Survey
from runner.storage import Store

RECORD = "function.json"
PICKLE = "function.pkl"
MOST_BYTES = 512 << 20
_SHORTEST_SECRET = 8
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# A variable's name and its checksum after a run in this process, and its checksum before any, if it had a value.
_originals: dict[tuple[str, str], str | None] = {}
_in_use: list["Captured"] = []


@dataclasses.dataclass(frozen=True, eq=False)
class Captured:
    """In the process that made it, it is the very objects. Anywhere else, each attempt unpacks a copy of its own."""

    checksums: dict[str, str]
    packed: bytes = dataclasses.field(default=b"", repr=False)
    problem: str = ""  # why nothing is packed
    is_secret: bool = False  # so it goes to workers, but is not stored
    trained: tuple[str, ...] = ()  # the variables with a model or an optimizer that an earlier call has changed
    live: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"live": None}

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            _in_use.append(self)
            stack.callback(_in_use.remove, self)
            if self.live is None:
                stack.enter_context(self._as_the_script())
            else:
                stack.callback(self._note_own_changes, self.live)
            yield

    @contextlib.contextmanager
    def _as_the_script(self) -> Iterator[None]:
        """The copy stands in for the script's module, where pickle, `_target_` and annotations look names up."""
        if self.problem:
            raise ConfigError(self.problem)
        stream = io.BytesIO(self.packed)
        file, folders, sources = pickle.load(stream)
        module = types.ModuleType(SCRIPT)
        if file and os.path.isfile(file):
            module.__file__ = file  # which a spawned loader process imports
        with contextlib.ExitStack() as stack:
            stack.callback(sys.modules.__setitem__, SCRIPT, sys.modules[SCRIPT])
            stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
            sys.modules[SCRIPT] = module
            sys.path += [each for each in folders if each not in sys.path]
            for name, lines in sources.items():
                linecache.cache[name] = (sum(map(len, lines)), None, lines, name)  # for tracebacks
                stack.callback(linecache.cache.pop, name, None)
            _define(module, stream)
            yield

    def _note_own_changes(self, objects: Mapping[str, Any]) -> None:
        """What the function itself does to its variables is no edit, so the same call must still find its run."""
        for name, checksum in fingerprint.survey(objects).checksums.items():
            if checksum != self.checksums.get(name):
                _originals[name, checksum] = self.checksums.get(name)

    def write(self, store: Store) -> None:
        problem = self.problem
        if self.is_secret:
            problem = "The function uses a password or a key, which a run never stores. Read it inside the function."
        if problem:
            store.delete(PICKLE)
        elif not _is_trial(store):
            store.put(PICKLE, self.packed)
        store.put_record(RECORD, {"checksums": self.checksums, "problem": problem, "python": _PYTHON})


def checksums_in_use() -> list[tuple[str, str]]:
    """Of the function that is running and of its variables, without the weights."""
    return sorted(each for code in _in_use[-1:] for each in code.checksums.items() if not each[0].startswith(STATE))


def stored(store: Store) -> Captured | None:
    """That of a run or a sweep. A trial has its sweep's."""
    record = store.get_record(RECORD)
    if not record:
        return None
    start = f"The function of '{store.name}' came from a script or a notebook, and"
    if record["problem"]:
        raise ConfigError(f"{start} could not be stored with it. {record['problem']}")
    if record["python"] != _PYTHON:
        raise ConfigError(f"{start} needs Python {record['python']}. This is {_PYTHON}.")
    packed = (store.parent if _is_trial(store) else store).get(PICKLE)
    if not packed:
        raise ConfigError(f"{start} its {PICKLE} is missing.")
    return Captured(record["checksums"], packed)


def _is_trial(store: Store) -> bool:
    try:
        return all(store.parent.get_record(name) for name in ("sweep.json", RECORD))
    except StorageError:  # a bucket's policy may allow no reading there
        return False


def capture(objects: Mapping[str, Any]) -> Captured:
    """`objects` are by the names that the config has for them. What cannot be packed can still train here."""
    found = fingerprint.survey(objects)
    originals = {name: _originals.get((name, now), now) for name, now in found.checksums.items()}
    checksums = {name: checksum for name, checksum in originals.items() if checksum}
    changed = [name for name in checksums if checksums[name] != found.checksums[name]]
    trained = tuple(name.removeprefix(STATE) for name in changed if name.startswith(STATE))
    captured = Captured(checksums, trained=trained, live=objects)
    if sum(found.sizes.values()) > MOST_BYTES:
        return dataclasses.replace(captured, problem=_too_large(found))
    sources = {name: linecache.getlines(name) for name in found.files if not targets.is_library(Path(name))}
    folders = [each for each in map(os.path.abspath, sys.path) if not targets.is_library(Path(each))]
    try:
        packed = pickle.dumps((getattr(sys.modules[SCRIPT], "__file__", None), folders, sources))
        packed += _dumps(found.definitions | dict(objects))
    except Exception as error:
        return dataclasses.replace(captured, problem=_unpicklable(found, error))
    if len(packed) > MOST_BYTES:  # a view is pickled with all of its tensor
        return dataclasses.replace(captured, problem=_too_large(found))
    return dataclasses.replace(captured, packed=packed, is_secret=found.has_credentials or _has_secret(packed))


def _define(module: types.ModuleType, stream: io.BytesIO) -> None:
    try:
        names = pickle.load(stream)
    except Exception as error:
        raise ConfigError(
            f"The function from the script or notebook cannot be unpacked here: {type(error).__name__}: {error}. "
            "Every package and module that it uses must be here too."
        ) from None
    vars(module).update(names)
    for each in names.values():
        scope = inspect.unwrap(each).__globals__ if isinstance(each, types.FunctionType) else {}
        if scope.get("__name__") == SCRIPT:
            scope.update(names | scope)  # for the names in its annotations


def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _pickler()(buffer).dump(value)
    return buffer.getvalue()


@functools.cache
def _pickler() -> type[pickle.Pickler]:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        """It keeps what cloudpickle's own would lose."""

        def reducer_override(self, thing: Any) -> Any:
            if type(thing) is types.CodeType:  # with its file's name, which tells the user's frames from others
                return marshal.loads, (marshal.dumps(thing),)
            if thing is dataclasses.MISSING:  # a copy would count as a field's default
                return getattr, (dataclasses, "MISSING")
            # A cached function is decorated again where it arrives, and so uses that process's cache.
            decorator = fingerprint.cache_around(thing)
            if decorator and not fingerprint.is_importable(thing):
                return decorator, (thing.__wrapped__,)
            return super().reducer_override(thing)

    return Pickler


def _too_large(found: Survey) -> str:
    name = max(found.sizes, key=found.sizes.__getitem__)
    return (
        f"The function uses more than {MOST_BYTES >> 20} MiB from outside itself, most of it in '{name}'. "
        "Load that inside the function, from a file."
    )


def _unpicklable(found: Survey, error: Exception) -> str:
    """A function fails because of a variable that it reads, so the last to fail is the cause."""
    culprit = "something"
    for name, value in reversed(found.values.items()):
        try:
            _dumps(value)
        except Exception as own:
            culprit, error = f"'{name}'", own
            break
    return f"The function uses {culprit}, which cannot be pickled: {error}. Make that inside the function."


def _has_secret(packed: bytes) -> bool:
    values = [value for name, value in os.environ.items() if secrets.is_secret(name, value)]
    return any(os.fsencode(value) in packed for value in values if len(value) >= _SHORTEST_SECRET)
