"""What training data carries from one lap to the next without a `state_dict`: generators, and plain attributes.

A checkpoint between two epochs holds them as the last epoch left them. That is right only for an object that
outlives its epoch, so one that the epoch's own code has built or seeded is left alone.
"""

import contextlib
import copy
import gc
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.core.messages import warn
from runner.worker import contents, own_generators, serial
from runner.worker.cursor import Cursor
from runner.worker.source import Source, has_state

_PLAIN = (type(None), int, float, str, list, tuple, dict, np.generic, np.ndarray, torch.Tensor)
_MOST_STORED = 1 << 16  # items of one of a stream's attributes


def begin_epoch(source: Source, cursor: Cursor) -> None:
    """Notes where each generator starts, and whether it starts there in every epoch."""
    for name, part in source.generators.items():
        now = own_generators.checksum(part.value)
        if name in cursor.generators:
            cursor.generators[name]["restarts"] = now == cursor.generators[name]["first"]
        else:
            cursor.generators[name] = {"first": now, "restarts": False}


def note_generators(source: Source, cursor: Cursor, is_kept: Callable[[Any], bool]) -> None:
    records = {}
    for name, part in source.generators.items():
        if name in cursor.generators and not is_kept(part.value):
            owner = None if part.owner is None else type(part.owner).__qualname__
            records[name] = cursor.generators[name] | {"state": own_generators.state(part.value), "owner": owner}
    cursor.generators = records


def forget_what_epochs_build(cursor: Cursor) -> None:
    """At the end of set-up, on a resume between two epochs."""
    tables = cursor.generators, cursor.sampler_changes, cursor.stream_changes
    if any(record.get("owner") for table in tables for record in table.values()):
        gc.collect()  # an earlier attempt in this process may have left some
        built = {type(each).__qualname__ for each in gc.get_objects()} | {None}
        for table in tables:
            for name in [name for name, record in table.items() if record.get("owner") not in built]:
                del table[name]


def restore(source: Source, cursor: Cursor, *, mid_epoch: bool) -> None:
    for name, record in cursor.generators.items():
        if name in source.generators and "state" in record:
            generator = source.generators[name].value
            untouched = own_generators.checksum(generator) == record["first"] and not record["restarts"]
            if mid_epoch or untouched:
                own_generators.put(generator, record["state"])
    for key, (sampler, name) in _places(source).items():
        record = cursor.sampler_changes.get(key)
        if record and record["owner"] == type(sampler).__qualname__:
            setattr(sampler, name, copy.deepcopy(record["value"]))
    for name, record in cursor.stream_changes.items():
        if record["owner"] == type(source.dataset).__qualname__:
            setattr(source.dataset, name, copy.deepcopy(record["value"]))


class StreamLap:
    """Notes the attributes that a lap has changed in a stream with no `state_dict`, such as a count of its laps."""

    def __init__(self, source: Source, cursor: Cursor) -> None:
        self.source, self.cursor = source, cursor
        self._before = {name: (id(value), contents.fingerprint(value)) for name, value in self._attributes().items()}

    def end(self) -> None:
        changes = self.cursor.stream_changes
        for name, value in self._attributes().items():
            identity, before = self._before.get(name, (None, None))
            if before in (None, contents.fingerprint(value)) and name not in changes:
                continue
            if _is_small(value):
                changes[name] = {"owner": type(self.source.dataset).__qualname__, "value": copy.deepcopy(value)}
            elif self.cursor.lap and identity == id(value):  # otherwise it is a cache, or is made anew for each lap
                warn(
                    f"{self.source.name}.{name} changes from lap to lap, and a resume will lose that. Give the data "
                    "set state_dict and load_state_dict, or leave the attribute as it is and work on a copy."
                )

    def _attributes(self) -> dict[str, Any]:
        if self.source.stateful:
            return {}
        attributes = getattr(self.source.dataset, "__dict__", {})
        # A counter may begin as an attribute of the class.
        defaults = {name: value for name, value in vars(type(self.source.dataset)).items() if type(value) is int}
        return {name: value for name, value in (defaults | attributes).items() if isinstance(value, _PLAIN)}


def _is_small(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return math.prod(value.shape) <= _MOST_STORED and value.dtype != object
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_STORED and all(isinstance(each, int | float | str | Path) for each in value)
    return not isinstance(value, dict)


class LateGenerators:
    """Looks, after each of two batches, for a generator that the data set made while it was read, and goes on using."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.made: dict[str, contents.Part] | None = None

    def look(self) -> bool:
        """Returns whether to look again."""
        found = own_generators.find(self.source.contents)
        if self.made is None:
            self.made = {name: part for name, part in found.items() if name not in self.source.generators}
            return bool(self.made)
        if any(name in found and found[name].value is part.value for name, part in self.made.items()):
            warn(
                f"{self.source.name} makes a random generator while it is read, so a resume cannot restore it and "
                "will not be exact. Make the generator in __init__."
            )
        return False


class Samplers:
    """Follows the plain attributes of samplers that have no `state_dict`."""

    def __init__(self, source: Source, cursor: Cursor) -> None:
        self.source, self.cursor = source, cursor
        self._since_draw = self._sums()

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        before = self._sums()
        yield
        for key, total in self._sums().items():
            # One that drawing has made is a cache, which the next draw will make again.
            if before.get(key, total) != total:
                self.cursor.sampler_changes.setdefault(key, {"owner": None})
        self._since_draw = self._sums()

    def note(self) -> None:
        records = {}
        for key, (sampler, name) in _places(self.source).items():
            if key in self.cursor.sampler_changes:
                with contextlib.suppress(serial.Unstorable):
                    serial.encode(vars(sampler)[name], name)
                    records[key] = {"owner": type(sampler).__qualname__, "value": vars(sampler)[name]}
        self.cursor.sampler_changes = records

    def changed_from_outside(self) -> list[tuple[Any, str]]:
        """By the training code since the last draw, and so lost on a resume."""
        now, changed = self._sums(), []
        for key, (sampler, name) in _places(self.source).items():
            # The runner calls set_epoch again before it draws.
            is_epoch = "epoch" in name and hasattr(sampler, "set_epoch")
            if now[key] != self._since_draw.get(key) and key not in self.cursor.sampler_changes and not is_epoch:
                changed.append((sampler, name))
        return changed

    def _sums(self) -> dict[str, int]:
        return {key: contents.fingerprint(vars(sampler)[name]) for key, (sampler, name) in _places(self.source).items()}


def _places(source: Source) -> dict[str, tuple[Any, str]]:
    if any(map(has_state, source.samplers)):
        return {}
    return {
        f"{at}.{name}": (sampler, name)
        for at, sampler in enumerate(source.samplers)
        for name, value in getattr(sampler, "__dict__", {}).items()
        if isinstance(value, _PLAIN) and value is not source.dataset
    }
