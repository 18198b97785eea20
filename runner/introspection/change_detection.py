"""Noticing that a Python value which a function or an object can reach has changed."""

import array
import functools
import operator
import pickle
import random
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from runner.introspection import places, step_places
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
        inside = [Part(label, self._sameness.place(read)) for label, read in self._inside(name, value)]
        self._places += len(inside)
        self._meaning.append((name, (_identity(value, has_parts=bool(inside)), self._measure(value))))
        return inside

    def _inside(self, name: str, value: Any) -> Iterable[places.Place]:
        return places.inside(name, value)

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


class StepSnapshot(Snapshot):
    """Of what a training step can read. It looks further, since a change that it misses would train wrongly."""

    def _take(self, root: object) -> None:
        self._named = step_places.NamedPlaces()
        super()._take(root)

    def _inside(self, name: str, value: Any) -> Iterable[places.Place]:
        yield from step_places.inside_a_step(name, value)
        yield from self._named.through(name, value)
        if value is self._root:
            yield from step_places.around_any_step()

    def _measure(self, value: object) -> object:
        self._watch_for_new_places(value)
        if isinstance(value, torch.Tensor):
            return super()._measure(value), self._sameness.form(value)
        if isinstance(value, bytearray | array.array) and len(value) <= places.MOST_ITEMS:
            return self._sameness.measure(functools.partial(bytes, value))
        return super()._measure(value)

    def _watch_for_new_places(self, value: object) -> None:
        """These only prompt another walk, which then tells whether anything that matters has changed."""
        table = step_places.attribute_table(value)
        if table is not None:
            self._sameness.length(table)
            self._sameness.kind(value)
        if isinstance(value, types.MappingProxyType):
            self._sameness.length(value)
        elif isinstance(value, dict | set) and 0 < len(value) <= places.MOST_ITEMS:
            self._sameness.members(value)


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
