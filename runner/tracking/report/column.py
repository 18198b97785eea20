"""One key's values by step, in arrays that grow, and the few of them that are enough to draw."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Points(NamedTuple):
    """In the order of their steps. Each has the mean of the stretch of values that it stands for."""

    steps: np.ndarray
    values: np.ndarray
    means: np.ndarray


class Column:
    """Its steps rise. Adding later ones costs only what they do."""

    def __init__(self) -> None:
        self._data = np.empty((2, 0))
        self.size = 0
        self.revision = 0  # rises whenever values that were there are changed or dropped

    @property
    def steps(self) -> np.ndarray:
        return self._data[0, : self.size]

    @property
    def values(self) -> np.ndarray:
        return self._data[1, : self.size]

    @property
    def last_step(self) -> float:
        return self.steps[-1] if self.size else -1

    def add(self, by_step: dict[int, float]) -> None:
        """A value takes the place of an earlier one for its step."""
        if not by_step:
            return
        first = self.count_up_to(min(by_step) - 1)
        if first < self.size:
            by_step = dict(zip(self.steps[first:].tolist(), self.values[first:].tolist(), strict=True)) | by_step
            self.revision += 1
        steps = sorted(by_step)
        size = first + len(steps)
        if size > self._data.shape[1]:
            grown = np.empty((2, size + size // 4))
            grown[:, :first] = self._data[:, :first]
            self._data = grown
        self._data[:, first:size] = steps, [by_step[step] for step in steps]
        self.size = size

    def drop_after(self, step: int) -> None:
        if (kept := self.count_up_to(step)) < self.size:
            self.size = kept
            self.revision += 1

    def count_up_to(self, step: float) -> int:
        return int(np.searchsorted(self.steps, step, "right"))

    def between(self, span: Sequence[float], most: int) -> Points:
        """With the point on either side, so that a line runs to the edges."""
        first = max(0, self.count_up_to(span[0]) - 1)
        end = self.count_up_to(span[1]) + 1
        steps, values = self.steps[first:end], self.values[first:end]
        return thinned(steps, values, stretch_for(len(steps), most))

    def after(self, count: int, most: int) -> Points:
        """Those after the first `count`, as densely as `most` points draw the whole."""
        return thinned(self.steps[count:], self.values[count:], stretch_for(self.size, most))


def stretch_for(size: int, most: int) -> int:
    """How many values to thin at a time, so that about `most` are left."""
    return 1 if size <= most else math.ceil(2 * size / most)


def thinned(steps: np.ndarray, values: np.ndarray, stretch: int) -> Points:
    """The ends, and of each stretch the lowest, the highest and one that is not finite, so that no spike is lost."""
    size = len(steps)
    if stretch == 1 or size <= 2:
        return Points(steps, values, values)
    stretch = min(stretch, size)
    rows = np.pad(values, (0, -size % stretch), "edge").reshape(-1, stretch)
    finite = np.isfinite(rows)
    starts = np.arange(0, size, stretch)
    lowest = starts + np.where(finite, rows, np.inf).argmin(1)
    highest = starts + np.where(finite, rows, -np.inf).argmax(1)
    broken = (starts + finite.argmin(1))[~finite.all(1)]
    chosen = np.unique(np.concatenate([[0, size - 1], lowest, highest, broken]))
    finite.flat[size:] = False  # the padding has no part in the mean
    with np.errstate(all="ignore"):
        means = np.where(finite, rows, 0).sum(1) / finite.sum(1)
    return Points(steps[chosen], values[chosen], means[chosen // stretch])
