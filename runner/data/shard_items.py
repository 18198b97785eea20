"""Whether two lists of a `runner.Shards` are the same: on two ranks, in two epochs, or before and after a resume."""

import os
import weakref
import zlib
from typing import Any, NamedTuple

from runner.data import contents
from runner.data.shards import without_query
from runner.device.private import pytree

_HEAD_BYTES = 1 << 16
_first_marks: dict[int, int] = {}  # by the id of an object, for as long as it lives


class Identity(NamedTuple):
    """Checkpoints store it as a list."""

    length: int
    names: int  # a checksum that leaves out the folders, since the same data may lie elsewhere on another machine
    origin: int  # tells apart lists that differ only in their folder


def identify(items: list[Any]) -> Identity:
    return Identity(len(items), _names(items), _origin(items[0]))


def _names(items: list[Any]) -> int:
    crc = 0
    if not all(isinstance(item, str | os.PathLike) for item in items):
        for part in pytree.tree_leaves(items):
            crc = contents.fingerprint(_first_mark(part), crc)
        return crc
    names = [without_query(str(item)) for item in items]
    folder = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (a URI is no path)
    for name in names:
        crc = zlib.crc32(os.fsencode(name[folder:]) + b"\0", crc)
    return crc


def _first_mark(part: Any) -> int:
    """Its fingerprint from before it was ever read, since reading may fill an object's caches."""
    if id(part) in _first_marks:
        return _first_marks[id(part)]
    mark = contents.fingerprint(part, folders=False)
    if type(part).__weakrefoffset__:
        weakref.finalize(part, _first_marks.pop, id(part), None)
        _first_marks[id(part)] = mark
    return mark


def _origin(item: Any) -> int:
    """A local file counts by its beginning, and any other name by its whole text."""
    crc = 0
    for name in pytree.tree_leaves(item):
        if not isinstance(name, str | os.PathLike):
            continue
        if os.path.isfile(name) and os.access(name, os.R_OK):
            with open(name, "rb") as file:
                crc = contents.fingerprint([file.read(_HEAD_BYTES), os.path.getsize(name)], crc)
        else:
            crc = contents.fingerprint(without_query(str(name)), crc)
    return crc
