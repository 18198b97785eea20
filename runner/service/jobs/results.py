"""TAO's `result` of a job, read from its run directory."""

import math
from datetime import timedelta
from fractions import Fraction
from typing import Any

from runner.records.run import RunDir
from runner.tracking import curves

_POINTS = 100
_LONGEST_ETA = 1e10


def of_run(run: RunDir) -> dict[str, Any]:
    summary = run.summary()
    progress = run.progress
    epochs = float(Fraction(progress.get("epochs", 0)))
    if not epochs:
        return {}
    done = summary["progress"]
    seconds = (summary["time"] or {}).get("seconds", 0)
    per_step = epochs / progress["step"]
    graphical = []
    for key, curve in curves.by_key(run.store)[0].items():
        graphical.append({"metric": key, "values": by_epoch(curve, per_step)})
    return {
        "epoch": summary["epoch"],
        "max_epoch": math.ceil(round(epochs / done, 6)),
        "eta": eta(seconds * (1 - done) / done),
        "time_per_epoch": str(timedelta(seconds=seconds / epochs)),
        "kpi": [each for each in graphical if each["metric"] == run.goal[0]],
        "graphical": graphical,
    }


def by_epoch(curve: dict[int, float], per_step: float) -> dict[str, float]:
    """TAO's keys are whole epochs, counted from 1. Each has the last finite value that was logged in it."""
    last = {math.ceil(round(step * per_step, 9)): curve[step] for step in sorted(curve) if math.isfinite(curve[step])}
    return {str(epoch): value for epoch, value in zip(*curves.thinned(last, _POINTS), strict=True)}


def eta(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, _LONGEST_ETA))))


def of_values(values: dict[str, float]) -> dict[str, Any]:
    return {"kpi": [{"metric": key, "values": {"0": value}} for key, value in values.items() if math.isfinite(value)]}
