"""Logged values on their way to the history: left on the device until they are due, then joined across ranks."""

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from runner.common.errors import ConfigError
from runner.distributed.group import Group

_WORTH_STACKING = 4  # tensors of one kind, which are then copied with one kernel

# A step, a value and a weight, which may be a count on the device. A plain tuple, since a step may make thousands.
Entry = tuple[int, Any, Any]
Entries = dict[str, list[Entry]]  # by key
Rows = dict[int, dict[str, Any]]
Repeat = Callable[[int], None]  # logs a value again, at the step that it is given
_step, _weight = operator.itemgetter(0), operator.itemgetter(2)


class _Share(NamedTuple):
    """What one rank has logged, as numbers."""

    windows: Entries
    points: Entries
    last_only: list[str]  # the windows of which only the latest step on any rank counts


class Meter:
    """Holds this rank's values until they are flushed."""

    def __init__(self, group: Group, *, reads_freely: bool, outlasts_resizing: bool) -> None:
        """With `outlasts_resizing`, rows do not depend on which rank logged a value, and each rank saves them all."""
        self.group = group
        self._reads_freely = reads_freely
        self._outlasts_resizing = outlasts_resizing
        self.windows: dict[str, list[Entry]] = defaultdict(list)  # logged during steps: one row a period
        self.points: dict[str, list[Entry]] = defaultdict(list)  # logged between steps: one row each
        self._parts: dict[str, int] = {}  # the micro-batch that last logged each key
        self._diverted: list[Repeat] | None = None

    def average(self, values: Mapping[str, Any], step: int, weight: int, counts: Mapping[str, Any]) -> None:
        """The period's row gets each key's mean over its steps. A key in `counts` has that for its weight."""
        values = self._scalars(values)
        if self._diverted is not None:
            self._diverted.append(functools.partial(self.average, values, weight=weight, counts=counts))
            return
        windows = self.windows
        for key, value in values.items():
            windows[key].append((step, value, weight))
        for key, count in counts.items():
            windows[key][-1] = step, values[key], count.clone() if torch.is_tensor(count) else count

    def average_number(self, key: str, value: float, step: int, weight: int) -> None:
        """As `average`, for one value that has been read already."""
        self.windows[key].append((step, value if type(value) is float else scalar(key, value), weight))

    def latest(self, values: Mapping[str, Any], step: int, weight: float, part: int = 0) -> None:
        """The period's row gets the last value, or the mean of the last from each micro-batch. Those count from 1."""
        values = self._scalars(values)
        if self._diverted is not None:
            self._diverted.append(functools.partial(self.latest, values, weight=weight, part=part))
            return
        windows, parts = self.windows, self._parts
        for key, value in values.items():
            window = windows[key]
            if not (part and window and window[-1][0] == step and 0 < parts.get(key, 0) <= part):
                window.clear()
            elif parts[key] == part:
                window.pop()
            parts[key] = part
            window.append((step, value, weight))

    def point(self, key: str, value: Any, step: int) -> None:
        """`value` is a checked scalar, or the record of some media."""
        entries = self.points[key]
        if entries and entries[-1][0] == step:
            entries.pop()
        entries.append((step, value, 1.0))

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
        own = self._own({key: self.windows.pop(key) for key in names}, self.points)
        self.points.clear()
        return self.group.decide("logging", own, _rows)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call."""
        own = self._own(self.windows, {})
        windows = self.group.decide("logging", own, _joined_windows) if self._outlasts_resizing else own.windows
        return {key: list(entries) for key, entries in windows.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._outlasts_resizing and not self.group.is_main:
            return
        self.windows = defaultdict(list, {key: list(map(tuple, entries)) for key, entries in state.items()})

    def _own(self, windows: Entries, points: Entries) -> _Share:
        last_only = [key for key in windows if key in self._parts] if self._outlasts_resizing else []
        return _Share(_read_back(windows), _read_back(points), last_only)

    def _scalars(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """As `scalar` of each, without a kernel for each tensor."""
        _check_keys(values)
        checked = dict(values)
        alike: dict[object, list[str]] = defaultdict(list)
        for key, value in values.items():
            if type(value) is float:
                continue
            if type(value) is not torch.Tensor or value.numel() != 1:
                checked[key] = scalar(key, value)
            elif self._reads_freely:
                number = value.item()
                checked[key] = number if type(number) is float else scalar(key, number)
            else:
                alike[value.device, value.dtype, value.ndim].append(key)
        for keys in alike.values():
            if len(keys) < _WORTH_STACKING:
                checked.update({key: scalar(key, values[key]) for key in keys})
            else:
                with torch.no_grad():
                    stacked = torch.stack([values[key] for key in keys])
                checked.update(zip(keys, stacked.view(-1).unbind(), strict=True))
        return checked


def _rows(ranks: list[_Share]) -> Rows:
    rows: Rows = defaultdict(dict)
    for key, entries in _joined_windows(ranks).items():
        if len(entries) == 1:  # as most are, where there are many
            step, value, weight = entries[0]
            if weight:
                rows[step][key] = value
        elif counted := list(filter(_weight, entries)):
            rows[max(map(_step, entries))][key] = mean(counted, skip_nonfinite=True)
    for key, entries in _joined([each.points for each in ranks]).items():
        by_step = defaultdict(list)
        for entry in entries:
            by_step[_step(entry)].append(entry)
        for step, same in by_step.items():
            rows[step][key] = mean(same)
    return dict(sorted(rows.items()))


def _joined_windows(ranks: list[_Share]) -> Entries:
    windows = _joined([each.windows for each in ranks])
    for key in {key for each in ranks for key in each.last_only}:  # one rank may have last logged it at an earlier step
        last = max(map(_step, windows[key]))
        windows[key] = [entry for entry in windows[key] if _step(entry) == last]
    return windows


def _check_keys(keys: Container[str]) -> None:
    if "step" in keys:
        raise ConfigError("'step' cannot be logged: the history adds it to every row.")


def scalar(key: str, value: Any) -> torch.Tensor | float:
    _check_keys((key,))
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
    if not _has_tensors(values):
        return values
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
    steps, values, weights = zip(*entries, strict=True)
    if isinstance(values[0], dict):
        return values[0]
    if not all(map(math.isfinite, values)):
        # A skipped step has its own row, and should not wipe out the rest of its period.
        bad_steps = {step for step, value in zip(steps, values, strict=True) if not math.isfinite(value)}
        good = [entry for entry in entries if _step(entry) not in bad_steps]
        return mean(good) if skip_nonfinite and good else sum(values)
    if values.count(values[0]) == len(values):
        return values[0]
    return math.fsum(map(operator.mul, values, weights)) / math.fsum(weights)


def mean_of(values: Iterable[float]) -> float:
    return mean([(0, each, 1) for each in values])


def _read_back(entries: Entries) -> Entries:
    parts = list(itertools.chain.from_iterable(itertools.chain.from_iterable(entries.values())))
    if not _has_tensors(parts):
        return dict(entries)
    read = iter(to_numbers(parts))
    return {key: [(next(read), next(read), next(read)) for _ in each] for key, each in entries.items()}


def _has_tensors(values: list[Any]) -> bool:
    """By their types, since asking each value is slow."""
    return any(issubclass(kind, torch.Tensor) for kind in set(map(type, values)))


def _joined(ranks: list[Entries]) -> Entries:
    if len(ranks) == 1:
        return ranks[0]
    joined: Entries = defaultdict(list)
    for entries in ranks:
        for key, each in entries.items():
            joined[key] += each
    return joined
