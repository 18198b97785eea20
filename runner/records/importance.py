"""Which of a sweep's keys mattered to its score, by Optuna's PED-ANOVA, which needs no scikit-learn."""

import json
import warnings
from typing import TYPE_CHECKING, Any

from runner.records import ranking
from runner.records.ranking import Row

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

_POINTS_FOR_EACH_KEY = 2
# The share of the points that count as good. Optuna's own tenth is a single point of a small sweep.
_GOOD = 0.4


def of(points: list[list[Row]], space: dict[str, Any], mode: str) -> dict[str, float] | None:
    """Each key's share, the largest first. None where the points cannot tell."""
    if any(row["lineage"] for point in points for row in point):
        return None  # under population-based training, a score is owed to all the values that led to it
    scored = [point for point in points if ranking.tier(point) == ranking.COMPLETE]
    params = [point[0]["params"] for point in scored]
    scores = [ranking.mean(point) or 0.0 for point in scored]
    keys = dict.fromkeys(key for each in params for key in each)
    values = {key: [each[key] for each in params if key in each] for key in keys}
    varied = {key: found for key, found in values.items() if len(set(map(json.dumps, found))) > 1}
    if len(varied) < 2 or len(scored) < _POINTS_FOR_EACH_KEY * len(varied) or len(set(scores)) < 2:
        return None
    ranges = {key: _distribution(found, space.get(key, {})) for key, found in varied.items()}
    return _evaluate(params, [score if mode == "min" else -score for score in scores], ranges)


def _distribution(values: list[Any], described: dict[str, Any]) -> "BaseDistribution":
    """From the values themselves, since a searcher may have a space of its own."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    kind = next(iter(described), "")
    if kind in ("choice", "grid") or not all(type(value) in (int, float) for value in values):
        return CategoricalDistribution(sorted(set(map(json.dumps, values))))
    return FloatDistribution(min(values), max(values), log="log" in kind and min(values) > 0)


def _good_share(losses: list[float]) -> float:
    """Optuna counts a tie as good, so with many at the worst score, every point would be."""
    worst = max(losses)
    better = sum(loss < worst for loss in losses)
    return min(_GOOD, (better - 0.5) / len(losses))


def _evaluate(
    params: list[dict[str, Any]], losses: list[float], ranges: "dict[str, BaseDistribution]"
) -> dict[str, float] | None:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study()
    finally:
        optuna.logging.set_verbosity(verbosity)
    for point, loss in zip(params, losses, strict=True):
        used = {key: each for key, each in ranges.items() if key in point}
        listed = {key for key, each in used.items() if isinstance(each, optuna.distributions.CategoricalDistribution)}
        encoded = {key: json.dumps(point[key]) if key in listed else point[key] for key in used}
        study.add_trial(optuna.trial.create_trial(params=encoded, distributions=used, value=loss))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_good_share(losses))
        weights = evaluator.evaluate(study, list(ranges))
    total = sum(weights.values())
    if not total > 1e-12:  # the good points are spread as all the points are
        return None
    return {key: float(weight / total) for key, weight in weights.items()}
