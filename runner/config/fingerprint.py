"""Checksums of a function and of all that it uses, which are the same in every process that defines the same.

A pickle's bytes would not do: they have a cell's file name and line numbers, addresses, and the order of sets.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from runner.common import secrets

SCRIPT = "__main__"  # the module of a script, and of a notebook's cells
STATE = "the state of "  # before the name of a variable that holds a model or an optimizer
_SCALARS = (type(None), bool, int, float, complex, type(...))
_LRU_CACHE = type(functools.cache(print))
_MEANINGFUL_ATTRIBUTES = ("__annotations__", "__pydantic_fields__")


@dataclass
class Survey:
    """What was found, by the names of the variables that lead to it."""

    checksums: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, roughly
    values: dict[str, object] = field(default_factory=dict)
    definitions: dict[str, object] = field(default_factory=dict)  # what must be found by name in the script's module
    files: set[str] = field(default_factory=set)  # of the code that cannot be imported
    has_credentials: bool = False


def survey(roots: Mapping[str, object]) -> Survey:
    return _Walk(roots).run()


def is_importable(thing: Any) -> bool:
    """Whether another process would find this function or class by its name."""
    module = getattr(thing, "__module__", None)
    if not isinstance(module, str) or module == SCRIPT:
        return False
    found: object = sys.modules.get(module)
    for part in getattr(thing, "__qualname__", "?").split("."):
        found = getattr(found, part, None)
    return found is thing


def cache_around(thing: Any) -> Any:
    """The decorator, where this is a function under `runner.cached` or `functools.cache`."""
    if isinstance(thing, types.FunctionType) and thing.__globals__.get("__name__") == "runner.data.cache":
        return thing.__globals__["cached"] if hasattr(thing, "__wrapped__") else None
    if type(thing) is _LRU_CACHE:
        return functools.partial(_lru_cached, **thing.cache_parameters())
    return None


def _lru_cached(function: Any, **parameters: Any) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Walk:
    """Each global has a checksum of its own, and so has each variable in a root's closure. A change can be named."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.found = Survey()
        self._roots = roots
        self._waiting = list(roots.items())
        self._name = ""
        self._sum = hashlib.sha256()
        self._state: Any = None  # the checksum of this variable's weights, if it has any
        self._met: dict[int, tuple[int, object]] = {}  # it holds each object, or its id might be used again

    def run(self) -> Survey:
        done = set()
        while self._waiting:
            name, value = self._waiting.pop(0)
            if (name, id(value)) not in done:
                done.add((name, id(value)))
                self._variable(name, value)
        return self.found

    def _variable(self, name: str, value: object) -> None:
        self._name = name
        self._sum = hashlib.sha256(self.found.checksums.get(name, "").encode())  # two scopes may share a name
        self._state = None
        self._met = {}
        self.found.values.setdefault(name, value)
        with contextlib.suppress(RecursionError):
            self._add(value)
        self.found.checksums[name] = self._sum.hexdigest()[:16]
        if self._state:
            self.found.checksums[STATE + name] = self._state.hexdigest()[:16]

    def _write(self, data: Any) -> None:
        data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
        self._sum.update(b"%d:" % len(data))
        self._sum.update(data)
        self.found.sizes[self._name] = self.found.sizes.get(self._name, 0) + len(data)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _SCALARS:
            self._write(hex(value) if kind is int else repr(value))
        elif kind is str:
            self.found.has_credentials |= secrets.are_in(value)
            self._write(f"'{value}")
        elif kind in (bytes, bytearray):
            self._write(value)
        elif kind is tuple:
            self._add_all("tuple", value)
        elif kind in (set, frozenset):
            self._add_all("set", sorted(value, key=repr))
        elif id(value) in self._met:
            self._write(f"as number {self._met[id(value)][0]}")
        else:
            self._met[id(value)] = (len(self._met), value)
            self._add_object(value)

    def _add_all(self, kind: str, items: Any) -> None:
        self._write(f"{kind}(")
        for item in items:
            self._add(item)
        self._write(")")

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if kind is list:
            self._add_all("list", value)
        elif kind in (dict, types.MappingProxyType):
            self._add_all("dict", list(value.items()))
        elif issubclass(kind, types.ModuleType):
            self._write(value.__name__)
        elif kind is types.CodeType:
            self._add((value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars))
        elif (kind is types.FunctionType or issubclass(kind, type)) and is_importable(value):
            self._write(f"{value.__module__}.{value.__qualname__}")
        elif cache_around(value):
            self._add(value.__wrapped__)
        elif kind is types.FunctionType:
            self._add_function(value)
        elif issubclass(kind, type):
            self._add_class(value)
        elif kind in (staticmethod, classmethod):
            self._add(value.__func__)
        elif kind is property:
            self._add((value.fget, value.fset))
        elif kind is functools.cached_property:
            self._add(value.func)
        elif torch and issubclass(kind, torch.Tensor):
            self._add_tensor(value, torch)
        elif torch and issubclass(kind, torch.nn.Module):
            self._add_module(value)
        elif torch and issubclass(kind, torch.optim.Optimizer):
            self._add((kind, value.defaults))
            self._add_state((value.param_groups, value.state))
        elif numpy and issubclass(kind, numpy.ndarray) and not value.dtype.hasobject:
            self._add_array(value, numpy)
        else:
            self._add_reduced(value)

    def _add_function(self, function: types.FunctionType) -> None:
        self._note_definition(function)
        self.found.files.add(function.__code__.co_filename)
        self._add((function.__code__, function.__defaults__, function.__kwdefaults__, function.__annotations__))
        is_root = any(function is root for root in self._roots.values())
        for name, value in _closure(function):
            if is_root:
                self._waiting.append((name, value))
            else:
                self._add(value)
        if function.__globals__.get("__name__") == function.__module__:  # and so not a library's decorator
            names = [name for name in _globals_read(function.__code__) if name in function.__globals__]
            self._waiting += [(name, function.__globals__[name]) for name in names]

    def _add_class(self, kind: type) -> None:
        self._note_definition(kind)
        self._add((kind.__name__, kind.__bases__))
        for name, value in sorted(vars(kind).items()):
            # Python and libraries note things on a class when it is first used.
            is_a_note = name.startswith(("__", "_abc_")) and not inspect.isroutine(value)
            if not is_a_note or (name in _MEANINGFUL_ATTRIBUTES and value):
                self._add((name, value))

    def _note_definition(self, thing: types.FunctionType | type) -> None:
        """Annotations that are text are looked up in the module later, as for the class of `cfg`."""
        if thing.__module__ != SCRIPT:
            return
        script = vars(sys.modules[SCRIPT])
        own_name = thing.__qualname__
        if script.get(own_name) is thing:
            self.found.definitions[own_name] = thing
        for hint in inspect.get_annotations(thing).values():
            for name in re.findall(r"\w+", hint) if isinstance(hint, str) else ():
                if name in script:
                    self.found.definitions[name] = script[name]
                    self._waiting.append((name, script[name]))

    def _add_module(self, module: Any) -> None:
        """Its private attributes are left out: they are hooks, and a Trainer that it has met."""
        attributes = {name: value for name, value in vars(module).items() if name != "training" and name[:1] != "_"}
        plain = {name: value for name, value in attributes.items() if type(value) in (*_SCALARS, str, tuple)}
        others = {name: value for name, value in attributes.items() if name not in plain}
        self._add((type(module), plain, dict(module.named_children()), getattr(module, "hparams", None)))
        self._add_state(dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False)))
        self._add_state(sorted(others.items()))

    def _add_state(self, state: object) -> None:
        """Apart from the rest, since weights are drawn anew whenever their cell runs."""
        outer = self._sum
        self._sum = self._state = self._state or hashlib.sha256()
        try:
            self._add(state)
        finally:
            self._sum = outer

    def _add_tensor(self, tensor: Any, torch: Any) -> None:
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # a lazy or a meta tensor has no values
            self._write(f"{tensor.dtype}{tuple(tensor.shape)}")
            flat = tensor.detach().cpu().resolve_conj()
            if flat.layout != torch.strided:
                entries = flat.to_sparse_coo().coalesce()
                self._add((entries.indices(), entries.values()))
                return
            values = flat.contiguous().as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data
            if isinstance(tensor, torch.nn.Parameter):
                self._add_state(hashlib.sha256(values).digest())
                self.found.sizes[self._name] += len(values)
            else:
                self._write(values)

    def _add_array(self, array: Any, numpy: Any) -> None:
        self._write(f"{array.dtype}{array.shape}")
        if isinstance(array, numpy.memmap) and array.filename:  # it may be far larger than memory
            self._write(str(array.filename))
            self.found.sizes[self._name] += array.nbytes
        else:
            self._write(numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data)

    def _add_reduced(self, value: Any) -> None:
        reducer = copyreg.dispatch_table.get(type(value))
        parts: Any
        try:
            parts = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # such as an open file, whose contents cannot be told
            self._add((type(value), getattr(value, "__dict__", None)))
            return
        if isinstance(parts, str):
            self._write(parts)
            return
        state = next(iter(parts[2:3]), None)
        if type(state) is dict:  # a hash that an object has noted differs from one process to the next
            state = {name: each for name, each in state.items() if not re.fullmatch(r"(_\w*)?_hash", str(name))}
        self._add((parts[:2], state))
        for items in parts[3:5]:
            self._add_all("items", items or ())


def _closure(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents


def _globals_read(code: types.CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += _globals_read(inner)
    return names
