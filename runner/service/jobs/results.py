"""TAO's `result` of a job, read from its run directory."""

import math
from datetime import timedelta
from fractions import Fraction
from typing import Any

import numpy as np

from runner.tracking.report.column import stretch_for, thinned
from runner.tracking.report.followed import FollowedRun

_POINTS = 100
_LONGEST_ETA = 1e10


def of_run(run: FollowedRun) -> dict[str, Any]:
    summary = run.summary()
    progress = run.progress
    epochs = float(Fraction(progress.get("epochs", 0)))
    if not epochs:
        return {}
    done = summary["progress"]
    seconds = (summary["time"] or {}).get("seconds", 0)
    series = run.series
    graphical = [
        {"metric": key, "values": by_epoch(series.epochs_at(column.steps), column.values)}
        for key, column in sorted(series.numbers.items())
    ]
    return {
        "epoch": summary["epoch"],
        "max_epoch": math.ceil(round(epochs / done, 6)),
        "eta": eta(seconds * (1 - done) / done),
        "time_per_epoch": str(timedelta(seconds=seconds / epochs)),
        "kpi": [each for each in graphical if each["metric"] == run.goal[0]],
        "graphical": graphical,
    }


def by_epoch(epochs: np.ndarray | None, values: np.ndarray) -> dict[str, float]:
    """TAO's keys are whole epochs, counted from 1. Each has the last finite value that was logged in it."""
    finite = np.isfinite(values)
    if epochs is None or not finite.any():
        return {}
    whole = np.ceil(epochs[finite].round(9))
    is_last = np.append(whole[1:] != whole[:-1], True)
    count = int(is_last.sum())
    points = thinned(whole[is_last], values[finite][is_last], stretch_for(count, _POINTS))
    return {f"{epoch:.0f}": value for epoch, value in zip(points.steps, points.values.tolist(), strict=True)}


def eta(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, _LONGEST_ETA))))


def of_values(values: dict[str, float]) -> dict[str, Any]:
    return {"kpi": [{"metric": key, "values": {"0": value}} for key, value in values.items() if math.isfinite(value)]}
