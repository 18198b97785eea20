"""The Tune scheduler that judges a sweep's trials, set to count our steps."""

import copy
from dataclasses import dataclass

from ray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
    TrialScheduler,
)

from runner.common.errors import ConfigError, nearest
from runner.common.log import say, warn
from runner.search import private
from runner.search.dimension import LISTS, Dimension, Point
from runner.search.plan import Plan
from runner.search.schema import Scheduler

_COUNTS = {"steps": "step", "ep": "epoch"}
_RUNGS = 30  # more than any run reaches
_TUNES_MAX_T = 100
_HYPERBANDS_MAX_T = 81
_UNSUPPORTED = {
    "ResourceChangingScheduler": "all trials have the resources that `workers` gives them",
    "PopulationBasedTrainingReplay": "write the schedule as the `stages` of one run instead",
}


def build(plan: Plan) -> TrialScheduler | None:
    if plan.spec.scheduler:
        scheduler = _adopt(plan.spec.scheduler, plan)
    elif plan.settings.scheduler:
        scheduler = _from_settings(plan.settings.scheduler, plan)
    else:
        return None
    if isinstance(scheduler, PopulationBasedTraining):
        _check_population(scheduler, plan)
    elif type(scheduler) is not FIFOScheduler:
        _warn_of_unlike_repeats(plan)
    return scheduler


def exploits(scheduler: TrialScheduler | None) -> bool:
    return isinstance(scheduler, PopulationBasedTraining)


def only_stops(scheduler: TrialScheduler | None) -> bool:
    """Whether it leaves the choice of the next trial to us. Any other needs to know of trials before they start."""
    if type(scheduler) is MedianStoppingRule:
        return private.stops_for_good(scheduler)
    return scheduler is None or type(scheduler) is ASHAScheduler


def _warn_of_unlike_repeats(plan: Plan) -> None:
    keys = [key for key, values in plan.repeats.values.items() if key != "seed" and len(values) > 1]
    if keys:
        warn(
            f"The scheduler compares each trial with all the others, whatever its '{keys[0]}'. Where one value "
            "scores worse, its repeats are pruned even in the best point. For whole means, leave 'scheduler' out."
        )


def _from_settings(settings: Scheduler, plan: Plan) -> TrialScheduler:
    if settings.kind == "pbt":
        period = settings.every or plan.example.validate.every
        if settings.after and settings.after.unit != period.unit:
            plan.refuse(("scheduler", "after"), f"'scheduler.after' must count in the unit of every {period}.")
    else:
        period = settings.every or settings.after or plan.example.validate.every
    if not plan.length_varies:
        _check_that_it_acts(settings, plan)
    amount = float(period.amount)
    common = (_COUNTS[period.unit], plan.metric, plan.mode)
    if settings.kind == "asha":
        return _endless_asha(*common, amount, settings.factor)
    if settings.kind == "median":
        return MedianStoppingRule(*common, grace_period=amount)
    mutated = _mutated(settings, plan)
    # In step with each other, the trials exploit alike however many run at once.
    return PopulationBasedTraining(
        *common,
        perturbation_interval=amount,
        burn_in_period=float(settings.after.amount) if settings.after else 0,
        hyperparam_mutations={each.key: each.values if each.kind in LISTS else each.domain() for each in mutated},
        quantile_fraction=settings.fraction,
        custom_explore_fn=_WithinBounds(mutated),
        log_config=False,
        synch=True,
    )


def _check_that_it_acts(settings: Scheduler, plan: Plan) -> None:
    length = plan.example.train.length
    for key, at in (("after", settings.after), ("every", settings.every)):
        if at and at.unit == length.unit and at.amount >= length.amount:
            text = f"'scheduler.{key}' is {at} and train.length is {length}, so it would never act."
            plan.refuse(("scheduler", key), text)


def _endless_asha(
    counted: str, metric: str, mode: str | None, first: float, factor: float, brackets: int = 1
) -> TrialScheduler:
    """train.length ends a trial, so its max_t is out of reach."""
    limit = first * factor**_RUNGS
    return ASHAScheduler(counted, metric, mode, limit, first, factor, brackets, stop_last_trials=False)  # type: ignore[arg-type]


def _mutated(settings: Scheduler, plan: Plan) -> list[Dimension]:
    known = plan.space.dimensions
    at = ("scheduler", "mutate")
    # Whole numbers and choices often shape the network, and a donor's weights would then not fit.
    keys = settings.mutate or [each.key for each in plan.space if each.kind.endswith("uniform") and not each.when]
    if not keys:
        plan.refuse(at, "pbt has nothing to mutate. Add a range of real numbers, or name keys in scheduler.mutate.")
    for key in keys:
        if key not in known:
            plan.refuse(at, f"'scheduler.mutate' has '{key}', which the space lacks.{nearest(key, known)}")
        if known[key].when or known[key].kind == "custom" or any(key in each.when for each in plan.space):
            plan.refuse(at, f"pbt cannot mutate '{key}', which is part of a condition.")
    return [known[key] for key in keys]


@dataclass
class _WithinBounds:
    """Tune multiplies a value whatever its range."""

    dimensions: list[Dimension]

    def __call__(self, point: Point) -> Point:
        for each in self.dimensions:
            if each.kind not in LISTS and each.extremes:
                low, high = (end.value for end in each.extremes)
                value = point[each.key]
                if each.step:
                    value = round(value / each.step) * each.step
                value = min(max(value, low), high)
                point[each.key] = int(value) if each.is_integer else float(value)
        return point


def _adopt(given: object, plan: Plan) -> TrialScheduler | None:
    name = type(given).__name__
    if not isinstance(given, TrialScheduler):
        raise ConfigError(f"runner.sweep(scheduler=...): expected asha, median, pbt or a Tune scheduler, not a {name}.")
    if name in _UNSUPPORTED:
        raise ConfigError(f"{name} is not supported: {_UNSUPPORTED[name]}.")
    if type(given) is FIFOScheduler:
        return None
    scheduler = copy.deepcopy(given)
    metric = scheduler.metric
    mode = private.mode_of(scheduler)
    if (metric or plan.metric) == plan.metric and (mode or plan.mode) != plan.mode:
        raise ConfigError(f"{name} has mode={mode!r} for '{plan.metric}', but validate.mode is {plan.mode}.")
    scheduler.set_search_properties(None if metric else plan.metric, None if mode else plan.mode)
    counted = private.time_attr_of(scheduler) or "step"
    if counted in ("training_iteration", "time_total_s"):
        scheduler = _counting_steps(scheduler)
    elif counted not in _COUNTS.values():
        raise ConfigError(f"{name} has time_attr={counted!r}. Use 'step' or 'epoch'.")
    if isinstance(scheduler, PopulationBasedTraining):
        private.write_no_policy_files(scheduler)  # the journal has the lineage
        private.set_mutations(scheduler, dict(plan.space.walk(private.mutations_of(scheduler))))
    return scheduler


def _counting_steps(scheduler: TrialScheduler) -> TrialScheduler:
    """Tune's default max_t is meant for reports, and as a number of steps would end every trial early."""
    name = type(scheduler).__name__
    say(f"{name} counts training steps. For epochs, give it time_attr='epoch'.")
    private.set_time_attr(scheduler, "step")
    if type(scheduler) is ASHAScheduler and private.max_t_of(scheduler) == _TUNES_MAX_T:
        say(f"Its max_t of {_TUNES_MAX_T}, Tune's default, is lifted: train.length ends a trial.")
        return _endless_asha("step", scheduler.metric, private.mode_of(scheduler), *private.rungs_of(scheduler))
    if isinstance(scheduler, HyperBandScheduler) and private.max_t_of(scheduler) == _HYPERBANDS_MAX_T:
        raise ConfigError(f"{name} would end every trial after 81 steps. Give it a time_attr and a max_t.")
    return scheduler


def _check_population(scheduler: PopulationBasedTraining, plan: Plan) -> None:
    settings = plan.settings
    at = ("scheduler",)
    if settings.search == "optuna" or type(plan.spec.searcher).__name__ not in ("NoneType", "BasicVariantGenerator"):
        plan.refuse(at, "population-based training does its own search. Leave 'search' at random or grid.")
    if plan.repeats.count > 1:
        plan.refuse(("repeats",), "population-based training mixes its trials, so they cannot be 'repeats' of a point.")
    if (plan.trials or 0) < 2:
        plan.refuse(("trials",), "population-based training needs 'trials', the size of its population, of at least 2.")
    if not plan.example.checkpoint.every:
        plan.refuse(at, "population-based training passes checkpoints on, so checkpoint.every cannot be never.")
    for key in plan.staged_keys & private.mutations_of(scheduler).keys():
        plan.refuse(at, f"a stage sets '{key}', which would undo its mutation.")
    for key in private.mutations_of(scheduler).keys() - plan.space.dimensions.keys():
        plan.trial_draft({key: None}, 0)  # refuses a key that the config lacks
