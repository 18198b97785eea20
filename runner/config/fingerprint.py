"""Checksums of a function and of all that it uses, which are the same in every process that defines the same.

A pickle's bytes would not do: they have a cell's file name and line numbers, addresses, and the order of sets.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import inspect
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.common import secrets
from runner.config import targets

SCRIPT = "__main__"  # the module of a script, and of a notebook's cells
STATE = "the state of "  # before the name of a variable that holds a model or an optimizer
_SCALARS = (type(None), bool, int, float, complex, type(...))
_LRU_CACHE = type(functools.cache(print))
_MEANINGFUL_ATTRIBUTES = ("__annotations__", "__pydantic_fields__")
_DEEPEST = 50  # what lies deeper is added afterwards, so that Python's stack is enough
# A torch module's attributes: its hooks, which are kept under a counter's numbers, and those that mere use changes.
_HOOKS = re.compile(r"_(forward|backward)(_pre)?_hooks")
_PASSING = re.compile(r"training|_(trainer|fabric|device|compiled_call_impl)|_\w*(_hooks_\w+|state_dict\w*_hooks)")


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
        self._in_model = False  # where every tensor is a weight
        self._depth = 0
        self._deeper: list[tuple[object, bool]] = []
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
        self._deeper = [(value, False)]
        while self._deeper:
            part, self._in_model = self._deeper.pop()
            self._add(part)
        self.found.checksums[name] = self._sum.hexdigest()[:16]
        if self._state:
            self.found.checksums[STATE + name] = self._state.hexdigest()[:16]

    def _write(self, data: Any) -> None:
        data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
        self._sum.update(b"%d:" % len(data))
        self._sum.update(data)
        self.found.sizes[self._name] = self.found.sizes.get(self._name, 0) + len(data)

    def _add(self, value: Any) -> None:
        if self._depth == _DEEPEST:
            self._deeper.append((value, self._in_model))
            return
        self._depth += 1
        self._add_value(value)
        self._depth -= 1

    def _add_value(self, value: Any) -> None:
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
        elif kind is functools.cached_property:  # noqa: TID251  the user's own
            self._add(value.func)
        elif torch and issubclass(kind, torch.Tensor):
            self._add_tensor(value, torch)
        elif torch and issubclass(kind, torch.nn.Module):
            self._add_module(value)
        elif torch and issubclass(kind, torch.optim.Optimizer):
            self._add_optimizer(value)
        elif torch and kind is torch.utils.hooks.RemovableHandle:  # only a counter's number
            self._write("handle")
        elif numpy and issubclass(kind, numpy.ndarray) and not value.dtype.hasobject:
            self._add_array(value, numpy)
        else:
            self._add_reduced(value)

    def _add_function(self, function: types.FunctionType) -> None:
        self._note_definition(function)
        self.found.files.add(function.__code__.co_filename)
        self._add((function.__code__, function.__defaults__, function.__kwdefaults__, function.__annotations__))
        self._add({name: value for name, value in vars(function).items() if not name.startswith("_")})
        is_root = any(function is root for root in self._roots.values())
        for name, value in _closure(function):
            if is_root:
                self._waiting.append((name, value))
            else:
                self._add(value)
        if function.__globals__.get("__name__") in (SCRIPT, function.__module__):  # and so not a library's decorator
            self._waiting += _globals_read(function)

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
        """One with no parameters, such as a loss, is no model: its tensors count as any others do."""
        if type(module).__name__ == "OptimizedModule":  # from torch.compile, with ids of this process
            self._add(list(module.children()))
            return
        attributes = {name: value for name, value in vars(module).items() if not _PASSING.fullmatch(name)}
        hooks = [list(attributes.pop(name).values()) for name in list(attributes) if _HOOKS.fullmatch(name)]
        outer = self._in_model
        self._in_model = outer or next(module.parameters(), None) is not None
        self._add((type(module), hooks, sorted(attributes.items())))
        self._in_model = outer

    def _add_optimizer(self, optimizer: Any) -> None:
        self._add((type(optimizer), optimizer.param_groups))
        outer = self._sum
        self._sum = self._state_sum()
        self._add(optimizer.state)
        self._sum = outer

    def _state_sum(self) -> Any:
        """Apart from the rest, since weights are drawn anew whenever their cell runs."""
        self._state = self._state or hashlib.sha256()
        return self._state

    def _add_tensor(self, tensor: Any, torch: Any) -> None:
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # a lazy or a meta tensor has no values
            self._write(f"{tensor.dtype}{tuple(tensor.shape)}{tensor.requires_grad}")
            flat = tensor.detach().cpu().resolve_conj()
            if flat.layout != torch.strided:
                entries = flat.to_sparse_coo().coalesce()
                self._add((entries.indices(), entries.values()))
                return
            values = flat.contiguous().as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data
            if self._in_model or isinstance(tensor, torch.nn.Parameter):
                self._state_sum().update(values)
                self.found.sizes[self._name] += len(values)
            else:
                self._write(values)

    def _add_array(self, array: Any, numpy: Any) -> None:
        self._write(f"{array.dtype}{array.shape}")
        if isinstance(array, numpy.memmap) and array.filename:  # it may be far larger than memory
            whole = array
            while isinstance(whole.base, numpy.ndarray):
                whole = whole.base
            start = array.offset + array.ctypes.data - whole.ctypes.data
            self._write(f"{array.filename} from {start} by {array.strides}")
            self.found.sizes[self._name] += array.nbytes
            return
        self._write(numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data)
        if isinstance(array, numpy.ma.MaskedArray):
            self._add(numpy.ma.getmaskarray(array))

    def _add_reduced(self, value: Any) -> None:
        reducer = copyreg.dispatch_table.get(type(value))
        parts: Any
        try:
            parts = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # such as an open file, whose contents cannot be told
            self._add((type(value), getattr(value, "__dict__", None), _file_name(value)))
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


def _file_name(value: object) -> str | None:
    for attribute in ("filename", "name"):
        with contextlib.suppress(Exception):  # a property may do anything
            return os.fsdecode(getattr(value, attribute))
    return None


def _closure(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents


def _names_loaded(code: types.CodeType, *operations: str) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname in operations]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += _names_loaded(inner, *operations)
    return names


def _globals_read(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    scope = function.__globals__
    names = _names_loaded(function.__code__, "LOAD_GLOBAL", "LOAD_NAME")
    if scope.get("__name__") == SCRIPT and {"globals", "eval"} & set(names):  # as in globals()[cfg.model]
        classes = {name: each for name, each in scope.items() if isinstance(each, type)}
        names += [name for name, each in classes.items() if (each.__module__, each.__name__) == (SCRIPT, name)]
    for name in filter(scope.__contains__, names):
        yield name, scope[name]
        if type(scope[name]) is types.ModuleType:
            yield from _constants_read(function, name, vars(scope[name]))


def _constants_read(function: types.FunctionType, name: str, module: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Of a module of the user's own, in which a cell may have set them."""
    if not module.get("__file__") or targets.is_library_for_names(Path(module["__file__"])):
        return
    for attribute in _names_loaded(function.__code__, "LOAD_ATTR"):
        if attribute in module and type(module[attribute]) in (*_SCALARS, str):
            yield f"{name}.{attribute}", module[attribute]
