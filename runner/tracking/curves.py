"""A run's history by key, and a curve as a line of text."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from runner.records import history
from runner.storage import Store

_BLOCKS = "▁▂▃▄▅▆▇█"
Series = dict[str, dict[int, Any]]


def by_key(store: Store) -> Series:
    """From each key of numbers to its value at each step."""
    series: Series = defaultdict(dict)
    for row in history.surviving_rows(store):
        step = row.pop("step")
        for key, value in row.items():
            series[key][step] = value
    # `map` is the quick way through a long curve.
    return {key: values for key, values in sorted(series.items()) if dict not in set(map(type, values.values()))}


def sparkline(values: dict[int, Any], width: int = 40) -> str:
    """A stretch with a value that is not finite shows as a cross."""
    numbers = np.array([value for _, value in sorted(values.items())], float)
    with np.errstate(all="ignore"):
        means = np.array([part.mean() for part in np.array_split(numbers, min(width, len(numbers)))])
    good = means[np.isfinite(means)] if np.isfinite(means).any() else np.zeros(1)
    levels = (means - good.min()) / (np.ptp(good) or 1) * (len(_BLOCKS) - 1)
    return "".join(_BLOCKS[round(level)] if math.isfinite(level) else "x" for level in levels)
