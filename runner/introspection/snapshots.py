"""A copy of one thing, which can tell whether the thing has changed since, and put it back."""

import copy
import operator
import pickle
from collections import deque
from typing import Any

import numpy as np
import torch

from runner.introspection import accessors, places
from runner.introspection.walk import Part

_MOST_COPIED_BYTES = 2**24
MOST_ITEMS = 20_000  # of a larger container, the items are not entered, and only their lengths are compared


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, places.SCALARS) and bool(a == b))


class Snapshot:
    """`change` gives the name of what has changed, if anything has."""

    def __init__(self, part: Part) -> None:
        self.name = part.name
        self.value = part.value

    def change(self) -> str | None:
        raise NotImplementedError

    def put_back(self) -> bool:
        return False


class Items(Snapshot):
    """A container."""

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self._before = dict(self.value) if isinstance(self.value, dict) else list(self.value)
        self._lengths = self._inner_lengths()

    def _inner_lengths(self) -> list[int]:
        if len(self._before) <= MOST_ITEMS:
            return []
        items = self._before.values() if isinstance(self._before, dict) else self._before
        return [len(each) for each in items if isinstance(each, dict | list | set | deque)]

    def change(self) -> str | None:
        now, before = self.value, self._before
        if len(now) != len(before) or self._inner_lengths() != self._lengths:
            return self.name
        if isinstance(before, dict):
            are_equal = all(map(is_same, now, before)) and all(map(is_same, now.values(), before.values()))
        else:
            are_equal = all(map(operator.is_, now, before)) or all(map(is_same, now, before))
        return None if are_equal else self.name

    def put_back(self) -> bool:
        self.value.clear()
        if isinstance(self._before, dict):
            for key, each in self._before.items():
                self.value[key] = each
        elif isinstance(self.value, set):
            self.value.update(self._before)
        else:
            self.value.extend(self._before)
        return self._inner_lengths() == self._lengths


class Table(Snapshot):
    """A pandas frame or column, or an array of text or objects."""

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self._before = self.value.copy()

    def change(self) -> str | None:
        if isinstance(self.value, np.ndarray):  # an array of objects holds their addresses
            return None if self.value.tobytes() == self._before.tobytes() else self.name
        return None if self.value.equals(self._before) else self.name

    def put_back(self) -> bool:
        if isinstance(self.value, np.ndarray):
            self.value[...] = self._before
        else:
            type(self.value).__init__(self.value, self._before)
        return True


class Values(Snapshot):
    """A tensor or an array. Of a large one only the sum is kept."""

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self._is_copied = self.value.nbytes <= _MOST_COPIED_BYTES
        self._before = self._read()

    def _read(self) -> Any:
        if not self._is_copied:
            return self.value.sum().reshape(1)
        return self.value.detach().clone() if torch.is_tensor(self.value) else self.value.copy()

    def change(self) -> str | None:
        now, before = self._read(), self._before
        if now.shape != before.shape:
            return self.name
        are_both_nan = (now != now) & (before != before)
        return None if ((now == before) | are_both_nan).all() else self.name

    def put_back(self) -> bool:
        if not self._is_copied or self.value.shape != self._before.shape:
            return False
        self.value[...] = self._before
        return True


class Generator(Snapshot):
    """A random generator."""

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self._read, self._write = accessors.required(self.value)
        self._before = copy.deepcopy(self._read())

    def change(self) -> str | None:
        return None if _plain(self._read()) == _plain(self._before) else self.name

    def put_back(self) -> bool:
        self._write(self._before)
        return True


def _plain(state: Any) -> bytes:
    return pickle.dumps(state.tolist() if torch.is_tensor(state) else state)


class Variables(Snapshot):
    """The closure and the globals of a function, or the attributes of a class."""

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self._before = [(label, read, read()) for label, read in places.inside(self.name, self.value)]

    def change(self) -> str | None:
        return next((label for label, read, before in self._before if not is_same(read(), before)), None)
