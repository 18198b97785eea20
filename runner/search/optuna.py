"""`search: optuna`: Tune's Optuna searcher, on a space that may have conditions and any kind of choice."""

import json
import warnings
from typing import TYPE_CHECKING, Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.search.optuna import OptunaSearch

from runner.search.space import LISTS, Dimension, Point, Space

if TYPE_CHECKING:
    from runner.search.plan import Plan


def optuna_search(plan: "Plan") -> OptunaSearch:
    return _Search(plan.space, plan.metric, plan.mode, plan.start, plan.settings.seed)


class _Search(OptunaSearch):
    def __init__(self, space: Space, metric: str, mode: str, start: list[Point], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.space = space
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            # The liar keeps trials that run at the same time from getting the same point.
            sampler = optuna.samplers.TPESampler(seed=seed % 2**32, constant_liar=True)
        super().__init__(self._draw, metric, mode, list(map(self._encode, start)), sampler)

    def add_evaluated_point(self, parameters: Point, value: float, *args: Any, **kwargs: Any) -> None:
        assert self._ot_study
        ranges = {key: _distribution(self.space.dimensions[key]) for key in parameters}
        trial = optuna.trial.create_trial(params=self._encode(parameters), distributions=ranges, value=value)
        self._ot_study.add_trial(trial)

    def _draw(self, trial: Any) -> Point:
        point: Point = {}
        for each in (each for each in self.space if each.applies(point)):
            match _distribution(each):
                case CategoricalDistribution(choices=choices):
                    point[each.key] = json.loads(trial.suggest_categorical(each.key, choices))
                case IntDistribution() | FloatDistribution() as span:
                    suggest = trial.suggest_int if each.is_integer else trial.suggest_float
                    point[each.key] = suggest(each.key, span.low, span.high, step=span.step, log=span.log)
        return point

    def _encode(self, point: Point) -> Point:
        """Optuna's choices must be scalars, so each is its JSON text."""
        known = self.space.dimensions
        return {
            key: json.dumps(known[key].values[known[key].values.index(value)]) if known[key].kind in LISTS else value
            for key, value in point.items()
        }


def _distribution(each: Dimension) -> Any:
    if each.kind in LISTS:
        return CategoricalDistribution([json.dumps(value) for value in each.values])
    (low, high), steps, log = (end.value for end in each.extremes), each.values[2:], "log" in each.kind
    if each.is_integer:
        return IntDistribution(low, high, log, *steps)
    return FloatDistribution(low, high, log, *steps)
