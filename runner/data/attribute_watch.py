"""The plain attributes that use changes in a sampler or a stream with no `state_dict`."""

import copy
import io
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from runner.data import contents
from runner.device import serialization
from runner.introspection import variables
from runner.introspection.accessors import GENERATORS

_NUMBERS = (int, float, np.generic)
_CONTAINERS = (list, tuple, dict, set, np.ndarray, torch.Tensor)
_MOST_ITEMS = 1 << 20  # of one attribute


class Watch:
    """Notices which attributes of one object change, and takes and puts back their values."""

    def __init__(self, holder: object, names: Iterable[str] = ()) -> None:
        self.holder = holder
        self.names = set(names)  # of those that have changed, and are carried
        self._blocked_in: int | None = None  # the last lap whose changes could not be carried
        self.begin()

    def carry(self, names: Iterable[str]) -> None:
        self.names.update(names)

    def begin(self) -> None:
        self._before = {name: (value, _summary(value)) for name, value in attributes(self.holder).items()}

    def settle(self) -> str | None:
        """Adds what has changed since `begin`. Returns the name of one that cannot be carried, if that keeps back any.

        It is all or none, since a flag or a key must not be restored without the file or the cache that it stands for.
        """
        changed = set()
        blocker = None
        for name, value in attributes(self.holder).items():
            earlier, summary = self._before.get(name, (None, _summary(None)))
            if _summary(value) == summary or isinstance(value, GENERATORS):
                continue
            is_cache = earlier is None and not isinstance(value, _NUMBERS)
            can_be_carried = not is_cache and _can_be_stored(value)
            if not can_be_carried:
                blocker = name
            if can_be_carried or (value is earlier and isinstance(value, _CONTAINERS)):
                changed.add(name)
        if blocker is None:
            self.names |= changed
        return blocker if changed - self.names else None

    def note_blocked(self, lap: int) -> bool:
        """Returns whether changes could not be carried in an earlier lap either."""
        is_repeated = self._blocked_in not in (None, lap)
        self._blocked_in = lap
        return is_repeated

    def held_iterator(self) -> str | None:
        """One that has outlasted a lap, and so says where the next begins. A file is taken to be rewound."""
        for name, value in attributes(self.holder).items():
            is_same = name in self._before and self._before[name][0] is value
            is_iterator = issubclass(type(value), Iterator) and not isinstance(value, io.IOBase)
            if is_same and is_iterator and not variables.is_users_object(value):  # which has a watch of its own
                return name
        return None

    def values(self, identities: dict[str, int] | None = None) -> dict[str, tuple[Any, bool]]:
        """Each with whether it is still the object that it was, which others may hold too."""
        if identities is None:
            identities = {name: id(value) for name, (value, _) in self._before.items()}
        now = attributes(self.holder)
        return {
            name: (copy.deepcopy(now[name]), identities.get(name) == id(now[name]))
            for name in sorted(self.names & now.keys())
            if _can_be_stored(now[name])
        }

    def put(self, values: dict[str, tuple[Any, bool]]) -> None:
        self.names |= values.keys()
        for name, (value, in_place) in values.items():
            current = attributes(self.holder).get(name)
            if not (in_place and _refill(current, copy.deepcopy(value))):
                object.__setattr__(self.holder, name, copy.deepcopy(value))


def attributes(holder: object) -> dict[str, Any]:
    # A counter may begin as an attribute of the class.
    defaults = {name: value for name, value in vars(type(holder)).items() if type(value) is int}
    return defaults | variables.own_attributes(holder)


def _summary(value: object) -> object:
    is_plain = issubclass(type(value), (type(None), str, *_NUMBERS, *_CONTAINERS))
    return (type(value), contents.fingerprint(value), _every_element(value)) if is_plain else id(value)


def _every_element(value: object) -> int | None:
    """A checksum of an array that could be carried. A fingerprint would miss a change to a few of many weights."""
    if type(value) is np.ndarray and value.size <= _MOST_ITEMS and value.dtype != object:
        return zlib.crc32(value.tobytes())
    if type(value) is not torch.Tensor or value.is_meta or value.is_quantized or value.is_nested:
        return None
    return serialization.checksum(value) if value.numel() <= _MOST_ITEMS else None


def _can_be_stored(value: object) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor) and math.prod(value.shape) > _MOST_ITEMS:
        return False
    if isinstance(value, list | tuple | dict | set) and len(value) > _MOST_ITEMS:
        return False
    try:
        serialization.encode(value, "an attribute")
    except serialization.Unstorable:
        return False
    return True


def _refill(current: object, value: Any) -> bool:
    """Gives `current` the contents of `value`, and returns whether that could be done."""
    if isinstance(current, list) and isinstance(value, list):
        current[:] = value
    elif isinstance(current, dict | set) and isinstance(value, dict | set):
        current.clear()
        current.update(value)
    elif isinstance(current, np.ndarray) and current.shape == np.shape(value) and current.flags.writeable:
        current[...] = value
    elif isinstance(current, torch.Tensor) and current.shape == getattr(value, "shape", None):
        current.detach().copy_(value)
    else:
        return False
    return True
