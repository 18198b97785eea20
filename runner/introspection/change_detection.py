"""Noticing that a Python value which a function or an object can reach has changed."""

import functools
import operator
import pickle
import random
import types
from collections import deque

import numpy as np
import torch

from runner.introspection import places
from runner.introspection.sameness import Sameness
from runner.introspection.walk import Part, breadth_first

_MOST_PLACES = 50_000


class Snapshot:
    """It follows closures, globals, attributes and containers. A tensor counts by its place, not by its contents.

    It does not see inside a container of more than 256 items, or an object that keeps its state in C.
    """

    def __init__(self, root: object) -> None:
        self._take(root)

    def change(self, root: object) -> str | None:
        """The name of something that differs since the last call, which this one then takes the place of."""
        if _is_same_function(root, self._root) and self._sameness.holds():
            return None
        held = self._root, self._sameness  # so that no new object can have the id of an earlier one
        before = self._meaning
        self._take(root)
        del held
        end = ("", "end")
        for old, new in zip([*before, end], [*self._meaning, end], strict=False):
            if old != new:
                return new[0] or old[0] or "its code"
        return None

    def _take(self, root: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self._root = root
        self._sameness = Sameness()
        self._places = 0
        self._meaning: list[tuple[str, object]] = []
        for part, _ in breadth_first([Part("", root)], self._enter):
            if self._places >= _MOST_PLACES:
                break
            if isinstance(part.value, places.SCALARS):
                self._meaning.append((part.name, repr(part.value)))

    def _enter(self, part: Part) -> list[Part]:
        """Note what the value itself means, and give the parts inside it."""
        name, value, _ = part
        if isinstance(value, places.SCALARS):
            return []
        inside = [Part(label, self._sameness.place(read)) for label, read in places.inside(name, value)]
        self._places += len(inside)
        self._meaning.append((name, (_identity(value, has_parts=bool(inside)), self._measure(value))))
        return inside

    def _measure(self, value: object) -> object:
        """What can change inside one object, such as a list's length."""
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return self._sameness.tensor(value)
        if isinstance(value, dict | list | set | deque):
            return self._sameness.length(value)
        if isinstance(value, np.ndarray) and value.size <= places.MOST_ITEMS:
            return self._sameness.measure(value.tobytes)
        if isinstance(value, random.Random):
            return self._sameness.measure(value.getstate)
        if isinstance(value, np.random.Generator | np.random.RandomState):
            return self._sameness.measure(functools.partial(pickle.dumps, value))
        return None


def _identity(value: object, *, has_parts: bool) -> object:
    """What is made anew at each step means the same if its parts do."""
    if isinstance(value, types.FunctionType):
        return value.__code__
    return type(value) if has_parts else id(value)


def _is_same_function(a: object, b: object) -> bool:
    """A lambda in a loop's body is new at each step, but its cells are not."""
    if isinstance(a, types.FunctionType) and isinstance(b, types.FunctionType) and a is not b:
        plain = not (a.__defaults__ or a.__kwdefaults__)
        return plain and a.__code__ is b.__code__ and all(map(operator.is_, a.__closure__ or (), b.__closure__ or ()))
    return a is b or (isinstance(a, types.MethodType) and a == b)
