"""What some objects hold at one moment, so that later changes can be named and undone."""

import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.introspection import accessors, places, private, snapshots, variables
from runner.introspection.ownership import is_ours, is_users
from runner.introspection.walk import Part, breadth_first

_MOST_CELLS = 2**21
# Their objects change by themselves, report what happens or are data. They hold no results.
_CLOSED_PACKAGES = sys.stdlib_module_names | {
    *("torch", "numpy", "pandas", "pyarrow", "datasets", "ray", "omegaconf", "tqdm", "rich"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "wandb", "mlflow", "tensorboardX"),
}
_INTERNALS = private.MODULE_INTERNALS - private.FORWARD_HOOKS - set(private.MEMBER_TABLES)
_MEMBER_TABLES = tuple(f".{name}" for name in private.MEMBER_TABLES)
_ABSENT = object()

# The attributes of an object to leave out, or None to leave out the whole object.
Ignored = Callable[[Any], Container[str] | None]


def _nothing(value: object) -> Container[str]:
    return ()


def reachable(roots: Iterable[Part], ignored: Ignored = _nothing) -> Iterator[Part]:
    """Each thing once, through containers, attributes, and the closures and globals of the user's code."""

    def inside(part: Part) -> list[Part]:
        return [each for each in _inside(part, ignored) if not isinstance(each.value, places.SCALARS)]

    return (part for part, is_new in breadth_first(roots, inside) if is_new)


def _inside(part: Part, ignored: Ignored) -> Iterable[Part]:
    name, value, _ = part
    if _has_attributes(value):
        attributes = _attributes(value, ignored(value))
        found = [Part(f"{name}.{key}", each) for key, each in attributes.items()]
        return [*found, Part(name, type(value))]
    if isinstance(value, variables.TORCH_DATA):  # it may fill a cache as it is read, but a list is taken to collect
        empty = {key: each for key, each in variables.own_attributes(value).items() if type(each) is list and not each}
        return [Part(f"{name}.{key}", each) for key, each in empty.items()]
    if isinstance(value, dict) and name.endswith(_MEMBER_TABLES):
        return [Part(f"{name.rpartition('.')[0]}.{key}", each) for key, each in value.items()]
    if isinstance(value, dict | list | tuple | deque) and len(value) <= snapshots.MOST_ITEMS:
        return [Part(label, each) for label, each in variables.items(name, value)]
    if isinstance(value, types.MethodType | types.FunctionType | functools.partial | type):
        return [Part(label, read()) for label, read in places.inside(name, value)]
    return []


def _has_attributes(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, nn.Module) or kind is types.SimpleNamespace:
        return True
    if issubclass(kind, (type, dict, list, tuple, set, deque, torch.Tensor, *variables.TORCH_DATA)) or is_ours(value):
        return False
    is_closed = kind.__module__.partition(".")[0] in _CLOSED_PACKAGES and not is_users(kind.__module__)
    return not is_closed and bool(kind.__dictoffset__ or hasattr(kind, "__slots__"))


def _attributes(value: object, ignored: Container[str] | None) -> dict[str, Any]:
    if ignored is None:
        return {}
    internals = _INTERNALS if isinstance(value, nn.Module) else ()
    own = variables.own_attributes(value)
    return {key: each for key, each in own.items() if key not in ignored and key not in internals}


class Holdings:
    """Parameters and most of a data set are left out, and so is the inside of an object that keeps its state in C."""

    def __init__(self, roots: Iterable[Part], ignored: Ignored = _nothing) -> None:
        roots = list(roots)

        def is_inner_layer(value: object) -> bool:
            return not any(value is each.value for each in roots) and _is_layer(value)

        def left_out(value: object) -> Container[str] | None:
            names = ignored(value)
            return _WithCaches(value, names) if names is not None and is_inner_layer(value) else names

        self._noted: list[snapshots.Snapshot] = []
        for part in reachable(roots, left_out):
            value = part.value
            if accessors.is_own_generator(value):
                self._noted.append(snapshots.Generator(part))
            elif _has_attributes(value):
                self._noted.append(_Attributes(part, left_out(value), is_layer=is_inner_layer(value)))
            elif isinstance(value, dict | list | set | deque):
                self._noted.append(snapshots.Items(part))
            elif _has_values(value):
                self._noted.append(snapshots.Values(part))
            elif _is_table(value):
                self._noted.append(snapshots.Table(part))
            elif isinstance(value, types.FunctionType | type):
                self._noted.append(snapshots.Variables(part))

    def changes(self) -> list[str]:
        """The names of what has changed, nearest first."""
        return [name for each in self._noted if (name := each.change())]

    def put_back(self) -> list[str]:
        """Undo the changes. Returns the names of those that cannot be undone."""
        changed = [(each, name) for each in self._noted if (name := each.change())]
        return [name for each, name in changed if not each.put_back()]


@dataclass
class _WithCaches:
    """These names, and those of a layer's caches, which it fills in evaluation mode. A list is taken to collect."""

    layer: object
    names: Container[str]

    def __contains__(self, name: Any) -> bool:
        return name in self.names or ("cache" in name and not isinstance(vars(self.layer).get(name), list))


def _is_layer(value: object) -> bool:
    """Unlike a module that only collects, it has weights or buffers."""
    return isinstance(value, nn.Module) and next(itertools.chain(value.parameters(), value.buffers()), None) is not None


def _has_values(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    return variables.is_dense(value) and not isinstance(value, nn.Parameter)


def _is_table(value: object) -> bool:
    """A pandas frame or column, or an array of text or objects. A large one is taken for data."""
    pandas = sys.modules.get("pandas")
    is_table = type(value) is np.ndarray or (pandas is not None and type(value) in (pandas.DataFrame, pandas.Series))
    return is_table and value.size <= _MOST_CELLS  # type: ignore[attr-defined]


class _Attributes(snapshots.Snapshot):
    def __init__(self, part: Part, ignored: Container[str] | None, *, is_layer: bool) -> None:
        super().__init__(part)
        self._ignored = ignored
        self._is_layer = is_layer
        self._before = _attributes(self.value, ignored)

    def change(self) -> str | None:
        now = _attributes(self.value, self._ignored)
        for key in self._before | now:
            # A layer's forward pass may leave an activation, or a weight that it has worked out.
            is_scratch = self._is_layer and torch.is_tensor(now.get(key)) and now[key].ndim > 1
            before = self._before.get(key, _ABSENT)
            if torch.is_tensor(before) and not before.numel():  # it was emptied, ready to collect
                is_scratch = False
            if not is_scratch and not snapshots.is_same(before, now.get(key, _ABSENT)):
                return f"{self.name}.{key}"
        return None

    def put_back(self) -> bool:
        for key in _attributes(self.value, self._ignored).keys() - self._before.keys():
            object.__delattr__(self.value, key)
        for key, each in self._before.items():
            object.__setattr__(self.value, key, each)
        return True
