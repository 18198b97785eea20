"""What training data carries from one lap to the next without a `state_dict`: generators, and a sampler's counters.

A checkpoint between two epochs holds them as the last epoch left them. That is right only for an object that
outlives its epoch, so one that the epoch's own code has built or seeded is left alone.
"""

import contextlib
import copy
import gc
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from runner.core.messages import warn
from runner.worker import contents, own_generators, serial
from runner.worker.cursor import Cursor
from runner.worker.source import Source, has_state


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
    owners = {record.get("owner") for record in [*cursor.generators.values(), *cursor.sampler_changes.values()]}
    if owners - {None}:
        gc.collect()  # an earlier attempt in this process may have left some
        built = {type(each).__qualname__ for each in gc.get_objects()} | {None}
        cursor.generators = {name: each for name, each in cursor.generators.items() if each.get("owner") in built}
        cursor.sampler_changes = {name: each for name, each in cursor.sampler_changes.items() if each["owner"] in built}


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
        self._since_draw = self._sums(contents.fingerprint)

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        before = self._sums(_exact_sum)
        yield
        for key, total in self._sums(_exact_sum).items():
            # One that drawing has made is a cache, which the next draw will make again.
            if before.get(key, total) != total:
                self.cursor.sampler_changes.setdefault(key, {"owner": None})
        self._since_draw = self._sums(contents.fingerprint)

    def note(self) -> None:
        records = {}
        for key, (sampler, name) in _places(self.source).items():
            if key in self.cursor.sampler_changes:
                with contextlib.suppress(serial.Unstorable):
                    serial.encode(vars(sampler)[name], name)
                    records[key] = {"owner": type(sampler).__qualname__, "value": vars(sampler)[name]}
        self.cursor.sampler_changes = records

    def changed_from_outside(self) -> dict[str, Any]:
        """By the training code since the last draw, and so lost on a resume."""
        now, changed = self._sums(contents.fingerprint), {}
        for key, (sampler, name) in _places(self.source).items():
            # The runner calls set_epoch again before it draws.
            is_epoch = "epoch" in name and hasattr(sampler, "set_epoch")
            if now[key] != self._since_draw.get(key) and key not in self.cursor.sampler_changes and not is_epoch:
                changed[f"{type(sampler).__name__}.{name}"] = vars(sampler)[name]
        return changed

    def _sums(self, total: Callable[[Any], int]) -> dict[str, int]:
        return {key: total(vars(sampler)[name]) for key, (sampler, name) in _places(self.source).items()}


def _places(source: Source) -> dict[str, tuple[Any, str]]:
    if any(map(has_state, source.samplers)):
        return {}
    plain = (type(None), int, float, str, list, tuple, dict, np.generic, np.ndarray, torch.Tensor)
    return {
        f"{at}.{name}": (sampler, name)
        for at, sampler in enumerate(source.samplers)
        for name, value in getattr(sampler, "__dict__", {}).items()
        if isinstance(value, plain) and value is not source.dataset
    }


def _exact_sum(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return serial.checksum(value)
    try:
        return zlib.crc32(pickle.dumps(value))
    except (pickle.PicklingError, TypeError, AttributeError):
        return 0
