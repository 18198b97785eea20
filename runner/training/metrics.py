"""Logged values on their way to the history: left on the device until they are due, then joined across ranks."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from runner.common.errors import ConfigError
from runner.distributed.group import Group


class Entry(NamedTuple):
    """One logged value."""

    step: int
    value: Any
    weight: Any  # a count of tokens stays on the device, as the value does


Entries = dict[str, list[Entry]]  # by key
Rows = dict[int, dict[str, Any]]
Repeat = Callable[[int], None]  # logs a value again, at the step that it is given


class Meter:
    """Holds this rank's values until they are flushed."""

    def __init__(self, group: Group, *, outlasts_resizing: bool = False) -> None:
        """With `outlasts_resizing`, rows do not depend on which rank logged a value, and each rank saves them all."""
        self.group = group
        self._outlasts_resizing = outlasts_resizing
        self.windows: dict[str, list[Entry]] = defaultdict(list)  # logged during steps: one row a period
        self.points: dict[str, list[Entry]] = defaultdict(list)  # logged between steps: one row each
        self._parts: dict[str, int] = {}  # the micro-batch that last logged each key
        self._diverted: list[Repeat] | None = None

    def average(self, key: str, value: Any, step: int, weight: Any) -> None:
        """The period's row gets the mean over its steps."""
        if self._diverted is not None:
            self._diverted.append(functools.partial(self.average, key, scalar(key, value), weight=weight))
            return
        self.windows[key].append(Entry(step, scalar(key, value), weight.clone() if torch.is_tensor(weight) else weight))

    def latest(self, key: str, value: Any, step: int, weight: float, part: int = 0) -> None:
        """The period's row gets the last value, or the mean of the last from each micro-batch. Those count from 1."""
        if self._diverted is not None:
            self._diverted.append(functools.partial(self.latest, key, scalar(key, value), weight=weight, part=part))
            return
        window = self.windows[key]
        before = self._parts.get(key, 0)
        if window and (window[-1].step != step or not 0 < before <= part):
            window.clear()
        elif window and before == part:
            window.pop()
        self._parts[key] = part
        window.append(Entry(step, scalar(key, value), weight))

    def point(self, key: str, value: Any, step: int) -> None:
        """`value` is a checked scalar, or the record of some media."""
        entries = self.points[key]
        if entries and entries[-1].step == step:
            entries.pop()
        entries.append(Entry(step, value, 1.0))

    @contextlib.contextmanager
    def diverted(self) -> Iterator[list[Repeat]]:
        """What a step logs meanwhile is only listed, to be logged at each step that repeats it."""
        self._diverted = []
        try:
            yield self._diverted
        finally:
            self._diverted = None

    def flush(self, windows: Iterable[str] | None) -> Rows:
        """Rows for all points, and for the named windows; None names them all."""
        names = list(self.windows) if windows is None else [key for key in windows if key in self.windows]
        own_windows = _read_back({key: self.windows.pop(key) for key in names})
        own_points = _read_back(self.points)
        self.points.clear()
        windows_of_all, points_of_all = self._of_all_ranks(own_windows, own_points)
        rows: Rows = defaultdict(dict)
        for key, entries in windows_of_all.items():
            if counted := [entry for entry in entries if entry.weight]:
                rows[max(entry.step for entry in entries)][key] = mean(counted, skip_nonfinite=True)
        for key, entries in points_of_all.items():
            by_step = defaultdict(list)
            for entry in entries:
                by_step[entry.step].append(entry)
            for step, same in by_step.items():
                rows[step][key] = mean(same)
        return dict(sorted(rows.items()))

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call."""
        windows = _read_back(self.windows)
        if self._outlasts_resizing:
            windows, _ = self._of_all_ranks(windows, {})
        return {key: list(map(tuple, entries)) for key, entries in windows.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._outlasts_resizing and not self.group.is_main:
            return
        self.windows = defaultdict(list, {key: [Entry(*each) for each in entries] for key, entries in state.items()})

    def _of_all_ranks(self, windows: Entries, points: Entries) -> tuple[Entries, Entries]:
        last_only = [key for key in windows if key in self._parts] if self._outlasts_resizing else []
        ranks = self.group.exchange("logging", (windows, points, last_only))
        windows = _joined(each[0] for each in ranks)
        for key in {key for each in ranks for key in each[2]}:  # one rank may have last logged it at an earlier step
            last = max(entry.step for entry in windows[key])
            windows[key] = [entry for entry in windows[key] if entry.step == last]
        return windows, _joined(each[1] for each in ranks)


def scalar(key: str, value: Any) -> torch.Tensor | float:
    if key == "step":
        raise ConfigError("'step' cannot be logged: the history adds it to every row.")
    if type(value) is float:
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().reshape(()).clone()  # the user may go on changing theirs in place
    if getattr(value, "size", None) == 1 and hasattr(value, "item"):
        value = value.item()
    if not isinstance(value, numbers.Real):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise ConfigError(
            f"Cannot log '{key}', a {type(value).__name__}{shape}. "
            "Log one number, or a runner.Image, Video or Histogram."
        )
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def pair(value: Any) -> tuple[Any, Any] | None:
    """The sum and the count, if the value is such a pair."""
    return (value[0], value[1]) if isinstance(value, tuple | list) and len(value) == 2 else None


def scores_in(output: Mapping[str, Any]) -> dict[str, Any]:
    """A model's own output record, as transformers has, also holds logits and caches that nobody means to log."""
    if not dataclasses.is_dataclass(output):
        return dict(output)
    return {key: each for key, each in output.items() if key == "loss" or getattr(each, "ndim", None) == 0}


def to_numbers(values: list[Any]) -> list[Any]:
    """Tensors become numbers, with one wait for each device and type."""
    values = list(values)
    alike = defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            alike[value.device, value.dtype].append(index)
    for indices in alike.values():
        for index, number in zip(indices, torch.stack([values[index] for index in indices]).tolist(), strict=True):
            values[index] = int(number) if isinstance(number, bool) else number
    return values


def mean(entries: list[Entry], *, skip_nonfinite: bool = False) -> Any:
    """Exact where all agree, and independent of the entries' order."""
    if isinstance(entries[0].value, dict):
        return entries[0].value
    bad_steps = {entry.step for entry in entries if not math.isfinite(entry.value)}
    if bad_steps:
        # A skipped step has its own row, and should not wipe out the rest of its period.
        good = [entry for entry in entries if entry.step not in bad_steps]
        if not (skip_nonfinite and good):
            return sum(entry.value for entry in entries)
        entries = good
    if all(entry.value == entries[0].value for entry in entries):
        return entries[0].value
    return math.fsum(entry.value * entry.weight for entry in entries) / math.fsum(entry.weight for entry in entries)


def mean_of(values: Iterable[float]) -> float:
    return mean([Entry(0, each, 1) for each in values])


def _read_back(entries: Entries) -> Entries:
    read = iter(to_numbers([part for each in entries.values() for entry in each for part in entry[1:]]))
    return {key: [Entry(entry.step, next(read), next(read)) for entry in each] for key, each in entries.items() if each}


def _joined(ranks: Iterable[Entries]) -> Entries:
    joined: Entries = defaultdict(list)
    for entries in ranks:
        for key, each in entries.items():
            joined[key] += each
    return joined
