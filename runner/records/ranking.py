"""Ordering a sweep's points by their trials' best scores."""

import statistics
from collections.abc import Iterable
from typing import Any

from runner.common.format import mean_and_std

SCORED = ("finished", "pruned")
COMPLETE, PARTIAL, FAILED, UNSCORED = range(4)
Row = dict[str, Any]  # a trial, with at least its name, state and best


def mean(point: list[Row]) -> float | None:
    """Over the repeats that have a score."""
    found = scores(point)
    return statistics.fmean(found) if found else None


def scores(point: list[Row]) -> list[float]:
    return [row["best"]["value"] for row in point if row["best"]]


def spread(values: list[float]) -> dict[str, float | None]:
    """The mean, and the sample's standard deviation, which one value does not have."""
    return {
        "mean": statistics.fmean(values) if values else None,
        "std": statistics.stdev(values) if len(values) > 1 else None,
    }


def score_text(point: list[Row]) -> str:
    """The mean with its deviation. It says so where some repeats have no part in it."""
    found = scores(point)
    if not found:
        return ""
    text = mean_and_std(statistics.fmean(found), spread(found)["std"])
    return text if len(found) == len(point) else f"{text} ({len(found)} of {len(point)})"


def tier(point: list[Row]) -> int:
    """A lucky seed must not win for a point whose other seeds failed or have not run."""
    states = {row["state"] for row in point}
    if mean(point) is None:
        return UNSCORED
    if "failed" in states or any(row["state"] in SCORED and not row["best"] for row in point):
        return FAILED
    return COMPLETE if states <= set(SCORED) else PARTIAL


def key(point: list[Row], mode: str) -> tuple[int, float, int]:
    """Lower is better, and the earlier of two equals wins."""
    return tier(point), (mean(point) or 0) * (1 if mode == "min" else -1), point[0]["point"]


def ranked(points: Iterable[list[Row]], mode: str) -> list[list[Row]]:
    """The best point first, and in each point its best trial first."""
    ordered = sorted(points, key=lambda point: key(point, mode))
    return [sorted(point, key=lambda row: key([row], mode)) for point in ordered]
