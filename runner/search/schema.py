"""Every key of a sweep's file, with its type, range and default."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter
from pydantic.dataclasses import dataclass

from runner.config import fields
from runner.config.fields import STRICT, Count, OptionalSize, Size, Text, Texts, TimeOrNever, WorkOrNever

_OPTIONS = {"asha": ("after", "factor"), "median": ("after",), "pbt": ("after", "every", "mutate", "fraction")}


@dataclass(frozen=True, config=STRICT)
class Scheduler:
    """Which trials a sweep prunes, pauses or mutates, and when."""

    kind: Annotated[Literal["asha", "median", "pbt"], BeforeValidator(fields.word)]
    after: WorkOrNever = None
    factor: Annotated[float, Field(gt=1, le=1000)] = 3
    every: WorkOrNever = None
    mutate: Texts = Field(default_factory=list)
    fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.25

    @property
    def options(self) -> tuple[str, ...]:
        return _OPTIONS[self.kind]

    @property
    def identity(self) -> dict[str, Any]:
        """Without the defaults, so that an option added by a later release renames no sweep."""
        values = TypeAdapter(Scheduler).dump_python(self)
        defaults = TypeAdapter(Scheduler).dump_python(Scheduler(self.kind))
        return {"kind": self.kind} | {key: values[key] for key in self.options if values[key] != defaults[key]}


def _scheduler(value: Any) -> Any:
    value = fields.nothing(value)
    return {"kind": value} if isinstance(value, str) else value


def _repeats(value: Any) -> int | dict[str, Any]:
    if isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value):
        return dict(value)
    try:
        return TypeAdapter(Size).validate_python(value)
    except ValueError:
        raise ValueError(
            "expected a number of seeds, from 1 up, or keys with their values, as {params.fold: [0, 1, 2]}"
        ) from None


@dataclass(frozen=True, config=STRICT, kw_only=True)
class SweepSettings:
    """The keys of a sweep's file."""

    config: Text
    overrides: dict[Any, Any] = Field(default_factory=dict)
    name: Annotated[str | None, BeforeValidator(fields.run_name)] = None
    space: dict[Any, Any] = Field(default_factory=dict)
    start: list[dict[Any, Any]] = Field(default_factory=list)
    trials: OptionalSize = None
    search: Annotated[Literal["random", "grid", "optuna"], BeforeValidator(fields.word)] = "random"
    scheduler: Annotated[Scheduler | None, BeforeValidator(_scheduler)] = None
    seed: Count = 0
    repeats: Annotated[int | dict[str, Any], PlainValidator(_repeats)] = 1
    metrics: Texts = Field(default_factory=list)
    concurrency: Annotated[int | Literal["auto"], PlainValidator(lambda value: fields.auto_or(int, 1, value))] = "auto"
    time_budget: TimeOrNever = None
    keep_best: OptionalSize = None
