"""A run's history by key, and a curve as a line of text."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from runner.records import history
from runner.storage import Store

_BLOCKS = "▁▂▃▄▅▆▇█"
Series = dict[str, dict[int, Any]]


def by_key(store: Store) -> tuple[Series, Series]:
    """The numbers and the media, each from a key to its value at each step."""
    series: Series = defaultdict(dict)
    for row in history.surviving_rows(store):
        step = row.pop("step")
        for key, value in row.items():
            series[key][step] = value
    media: Series = {}
    for key, values in series.items():
        if dict in set(map(type, values.values())):  # the quick way through a long curve
            media[key] = {step: each for step, each in values.items() if isinstance(each, dict)}
    return {key: values for key, values in sorted(series.items()) if key not in media}, dict(sorted(media.items()))


def thinned(values: dict[int, Any], most: int) -> tuple[list[int], list[float]]:
    """The finite points in order. Of each stretch only the lowest and the highest stay, so that no spike is lost."""
    steps = np.fromiter(values, int, len(values))
    numbers = np.fromiter(values.values(), float, len(values))
    order = np.argsort(steps)
    order = order[np.isfinite(numbers[order])]
    if len(order) > most:
        parts = np.array_split(order, most // 2)
        ends = {part[pick(numbers[part])] for part in parts for pick in (np.argmin, np.argmax)}
        order = np.array(sorted(ends | {order[0], order[-1]}, key=steps.__getitem__))
    return steps[order].tolist(), numbers[order].tolist()


def nonfinite(values: dict[int, Any], most: int) -> list[int]:
    """Steps to mark, evenly chosen from the first."""
    steps = sorted(step for step, value in values.items() if not math.isfinite(value))
    stride = max(1, math.ceil(len(steps) / most))
    return steps[::stride]


def sparkline(values: dict[int, Any], width: int = 40) -> str:
    """A stretch with a value that is not finite shows as a cross."""
    numbers = np.array([value for _, value in sorted(values.items())], float)
    with np.errstate(all="ignore"):
        means = np.array([part.mean() for part in np.array_split(numbers, min(width, len(numbers)))])
    good = means[np.isfinite(means)] if np.isfinite(means).any() else np.zeros(1)
    levels = (means - good.min()) / (np.ptp(good) or 1) * (len(_BLOCKS) - 1)
    return "".join(_BLOCKS[round(level)] if math.isfinite(level) else "x" for level in levels)
