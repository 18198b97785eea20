"""Copies of objects that refuse to be changed."""

import copy
from typing import Any, TypeVar

T = TypeVar("T")


def copy_with(thing: T, **changes: Any) -> T:
    """A shallow copy with other attributes, made past its constructor's checks and its `__setattr__`."""
    changed = copy.copy(thing)
    vars(changed).update(changes)
    return changed
