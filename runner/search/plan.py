"""A sweep that has passed every check that needs no training, and the config of each of its trials."""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from runner.common import job_folder
from runner.common.errors import ConfigError, nearest
from runner.common.log import warn
from runner.common.nested import Key, dotted, leaves
from runner.config import identity, targets
from runner.config.load import Config, Draft
from runner.config.yaml_file import Document, Origin, Replacement
from runner.search.dimension import LISTS, Point
from runner.search.load import SweepSpec
from runner.search.repeats import Repeats
from runner.search.space import Space
from runner.storage import Store, is_uri, open_store

_SHARED_VALUES = ("storage", "workers", "validate.metric", "validate.mode", "per_machine")  # even through a ${...}
_FIXED = ("name", *_SHARED_VALUES, "log.wandb", "log.tensorboard")
_MOST_CHECKED_CHOICES = 50


class Plan:
    """A sweep's settings, space and config, checked against each other."""

    def __init__(self, spec: SweepSpec) -> None:
        self.spec = spec
        self.settings = spec.settings
        self.draft = spec.draft
        self.space = Space(spec.document.part(("space",)) if self.settings.space else Document({}))
        self.repeats = Repeats(self.settings.repeats, spec.document)
        self._check_search()
        self._check_repeated_keys()
        for name, layer in spec.typed:
            if name.lstrip("+") in self.space.dimensions:
                raise ConfigError(
                    f"{layer.place(())}: the space sweeps '{name}'. To fix it, write space.{name}=null too."
                )
            if name.lstrip("+") in self.repeats.values:
                raise ConfigError(f"{layer.place(())}: 'repeats' sets '{name}', so this would have no effect.")
        self.grid = self.space.grid(LISTS if self.settings.search == "grid" else ("grid",))
        self.start = [self._starting_point(index) for index in range(len(self.settings.start))]
        self.length_varies = False
        self.trials = self._count()
        self.example = self._check_against_config()
        self._check_config()

    @property
    def metric(self) -> str:
        return self.example.validate.metric

    @property
    def mode(self) -> str:
        return self.example.validate.mode

    @property
    def identity(self) -> dict[str, Any]:
        """What may not change under one name, or the trials could not be compared."""
        settings = self.settings
        example = self.example
        scheduler = settings.scheduler.identity if settings.scheduler else None
        own = {
            "train.length": str(example.train.length),
            "validate.metric": self.metric,
            "validate.mode": self.mode,
            "search": type(self.spec.searcher).__name__ if self.spec.searcher else settings.search,
            "scheduler": type(self.spec.scheduler).__name__ if self.spec.scheduler else scheduler,
            "validate.every": str(example.validate.every),
            "sweep seed": settings.seed,
            "repeats": self.repeats.identity,
            "start": self.start,
        }
        swept = [key.lstrip("+") for key in [*self.space.dimensions, *self.repeats.values]]
        described = {f"space.{key}": each for key, each in self.space.describe().items()}
        return identity.without(example.identity | own, swept) | described

    @property
    def description(self) -> dict[str, Any]:
        """What the sweep's record tells its readers."""
        return {
            "metric": self.metric,
            "mode": self.mode,
            "metrics": self.settings.metrics,
            "space": self.space.describe(),
            "trials": self.trials,
            "repeats": self.repeats.count,
            "repeated": self.repeats.all(self.example.seed),
        }

    @property
    def store(self) -> Store:
        name = self.settings.name or identity.derived_name(self.spec.stem, self.identity)
        return open_store(self.example.storage_location).child(name)

    def fix_time(self, now: datetime) -> None:
        self.draft = dataclasses.replace(self.draft, now=now)

    def config(self, point: Point, repeat: int, name: str, store: Store) -> Config:
        return self.trial_draft(point, repeat).under(_layers({"name": name, "storage": store.location}, name)).build()

    def trial_draft(self, point: Point, repeat: int) -> Draft:
        for key in point:
            self._check_key(key, "the search")
        layers = []
        for key, value in point.items():
            if key in self.space.dimensions:
                layers.append((key, self.space.dimensions[key].layer(value)))
            else:
                layers += _layers({key: value}, "the search")
        if self.repeats.values:
            layers += self._repeat_layers(self.repeats.all(self.example.seed)[repeat])
        elif repeat:
            layers += _layers({"seed": self.example.seed + repeat}, "repeats")
        return self.draft.under(layers)

    def best_config(self, point: Point, repeat: int, name: str, store: Store) -> dict[str, Any]:
        """The changes to the config's file that make one trial. Derived values stay derived."""
        draft = self.trial_draft(point, repeat)
        written = {} if draft.in_python else Draft.read(draft.file).document.value
        apart = is_uri(store.location) or job_folder.root(draft.file)
        folder = draft.launch if apart else Path(store.location)
        base = os.path.relpath(draft.file, folder)
        changes: dict[Any, Any] = {"extends": [str(base)]} | _changes(written, draft.document.value) | {"name": name}
        if draft.in_python:  # there is no file to extend
            del changes["extends"]
        if "main" in changes:
            changes["main"] = targets.relative_main(changes["main"], draft.home, folder)
        return changes

    def refuse(self, key: Key, text: str) -> NoReturn:
        raise ConfigError(f"{self.spec.document.place(key)}: {text}")

    def _check_search(self) -> None:
        settings = self.settings
        if not self.space.dimensions and not (self.spec.searcher or self.spec.scheduler):
            self.refuse(("space",), "a sweep needs a 'space', such as {params.lr: {loguniform: [1e-5, 1e-2]}}.")
        for each in self.space:
            self._check_key(each.key, each.source.place(()))
            if any(_overlap(each.key, key) for key in self.repeats.keys):
                each.refuse("is in the space, and 'repeats' changes it too. Keep one.")
            if settings.search == "grid" and each.kind not in LISTS:
                each.refuse(
                    f"is {each.kind}, which has no grid. List its values with grid: [...], or use search: random."
                )
            if settings.search == "optuna" and each.kind == "grid":
                each.refuse("is a grid, which Optuna cannot search. Write choice instead, or use search: grid.")
            if settings.search == "optuna" and each.kind in ("custom", "randn", "qloguniform", "qlograndint"):
                each.refuse(f"is {each.kind}, which Optuna cannot search. Use a plain range, or search: random.")

    def _check_repeated_keys(self) -> None:
        for key in self.repeats.values:
            self._check_key(key, self.spec.document.place(("repeats", key)))

    def _repeat_layers(self, values: Point) -> list[tuple[str, Document]]:
        place = self.spec.document.place
        return [layer for key, value in values.items() for layer in _layers({key: value}, place(("repeats", key)))]

    def _check_key(self, key: str, place: str) -> None:
        if any(f"{key.lstrip('+')}.".startswith(f"{name}.") for name in _FIXED):
            raise ConfigError(f"{place}: '{key}' cannot be swept: all the trials of a sweep share it.")

    def _starting_point(self, index: int) -> Point:
        known = self.space.dimensions
        at = ("start", index)
        point = self.space.point(self.settings.start[index])
        for key, value in point.items():
            if key not in known:
                self.refuse(at, f"a starting point has '{key}', which the space lacks.{nearest(key, known)}")
            if self.settings.search == "optuna" and not known[key].holds(value):
                self.refuse(at, f"a starting point has {key}={value!r}, and Optuna takes only values within the space.")
            if known[key].kind in LISTS and value not in known[key].values:
                self.refuse(at, f"a starting point has {key}={value!r}, which is not among its choices.")
        if dropped := [key for key in self.settings.start[index] if key in known and key not in point]:
            self.refuse(at, f"a starting point has '{dropped[0]}', but not the values that its 'when' asks for.")
        agreeing = (each for each in self.grid if all(each.get(key, value) == value for key, value in point.items()))
        reals = {key: float(value) for key, value in point.items() if known[key].is_real and type(value) is int}
        return self.space.point(next(agreeing, {}) | point | reals)

    def _count(self) -> int | None:
        settings = self.settings
        kinds = {each.kind for each in self.space}
        whole = len(self.start) + len([point for point in self.grid if point not in self.start])
        constants = all(each.kind == "grid" or (each.kind == "choice" and len(each.values) == 1) for each in self.space)
        if settings.search == "grid" or ("grid" in kinds and constants):
            return min(settings.trials or whole, whole)
        if settings.trials or (settings.time_budget and "grid" not in kinds):
            return settings.trials
        if "grid" not in kinds:
            self.refuse(("trials",), "'trials' is required, unless there is a grid or a 'time_budget'.")
        return whole

    def _check_against_config(self) -> Config:
        """Build a config with each end of each range, and with each choice. Returns the first."""
        known = self.space.dimensions
        extremes = {each.key: each.extremes[:_MOST_CHECKED_CHOICES] for each in self.space}
        if not all(extremes.values()):
            from runner.search.sampling import sample

            drawn = sample(self.space, 0, {})
            extremes = {key: values or [known[key].layer(drawn[key])] for key, values in extremes.items()}
        first = {key: values[0] for key, values in extremes.items()}
        example = self._build(first)
        for key, values in extremes.items():
            needed = {name: known[name].layer(choices[0]) for name, choices in known[key].when.items()}
            untried = values if needed else values[1:]
            for value in untried:
                self._compare(known[key].refuse, example, self._build(first | needed | {key: value}))
        for key, choices in self.repeats.values.items():
            for choice in choices[1:_MOST_CHECKED_CHOICES]:
                refuse = functools.partial(self._refuse_repeats, key)
                self._compare(refuse, example, self._build(first, {key: choice}))
        for point in self.start:
            self._build(first | {key: known[key].layer(value) for key, value in point.items()})
        return example

    def _refuse_repeats(self, key: str, text: str) -> NoReturn:
        self.refuse(("repeats", key), f"'{key}' {text}")

    def _compare(self, refuse: Callable[[str], NoReturn], one: Config, other: Config) -> None:
        self.length_varies |= one.train.length != other.train.length
        for name in _SHARED_VALUES:
            if operator.attrgetter(name)(one) != operator.attrgetter(name)(other):
                refuse(f"changes '{name}', which all the trials of a sweep share.")

    def _build(self, values: dict[str, Document], repeat: Point | None = None) -> Config:
        """Of the first repeat, apart from the keys in `repeat`."""
        point = self.space.point({key: layer.value for key, layer in values.items()})
        first = {key: choices[0] for key, choices in self.repeats.values.items()}
        layers = [(key, layer) for key, layer in values.items() if key in point]
        return self.draft.under([*layers, *self._repeat_layers(first | (repeat or {}))]).build()

    def _check_config(self) -> None:
        config = self.example
        place = config.document.place
        if not config.validate.metric:
            raise ConfigError(
                f"{place(('validate',))}: a sweep needs 'validate.metric', the score that ranks its trials."
            )
        if not config.validate.every:
            raise ConfigError(f"{place(('validate', 'every'))}: a sweep cannot rank trials that never validate.")

        if not config.checkpoint.every:
            warn(
                f"{place(('checkpoint', 'every'))}: no trial will have a checkpoint, "
                "and an interrupted one starts again."
            )
        elif not config.checkpoint.keep_best:
            raise ConfigError(
                f"{place(('checkpoint', 'keep_best'))}: a sweep needs each trial's best checkpoint. "
                "To keep fewer, set the sweep's keep_best."
            )

    @property
    def staged_keys(self) -> set[str]:
        return {dotted(key) for stage in self.example.stages for key, _ in leaves(stage.params, ("params",))}


def _overlap(one: str, other: str) -> bool:
    """Whether two dotted keys are the same, or one lies within the other."""
    shorter, longer = sorted((f"{one.lstrip('+')}.", f"{other.lstrip('+')}."), key=len)
    return longer.startswith(shorter)


def _changes(old: dict[Any, Any], new: dict[Any, Any], key: Key = ()) -> dict[Any, Any]:
    """What a file must hold to turn `old` into `new`, when it is merged over it."""
    if key[:1] == ("params",) and (old.keys() - new.keys() or old.get("_target_") != new.get("_target_")):
        return Replacement(new)
    changes = {}
    for name, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(name), dict):
            inner = _changes(old[name], value, (*key, name))
            if inner or isinstance(inner, Replacement):
                changes[name] = inner
        elif name not in old or old[name] != value:
            changes[name] = value
    return changes


def _layers(values: dict[str, Any], place: str) -> list[tuple[str, Document]]:
    return [(key, Document(value, {(): Origin(place)})) for key, value in values.items()]
