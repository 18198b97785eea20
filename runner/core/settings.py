"""Every setting of a config, with its type, range and default."""

import dataclasses
import re
import types
import typing
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator
from pydantic.dataclasses import dataclass

from runner.core.periods import Period

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, validate_default=True)
_DIRECTIONS = {
    "min": {"loss", "err", "error", "perplexity", "ppl", "mse", "rmse", "mae", "nll", "ce", "bce", "wer", "cer", "fid"},
    "max": {"acc", "accuracy", "score", "iou", "miou", "dice", "f1", "map", "auc", "auroc", "psnr", "ssim", "bleu"},
}


def direction(metric: str) -> str | None:
    """Which way a metric is better, where one of the words in its name tells."""
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"([a-z]{2})([A-Z])", r"\1 \2", metric).lower()))
    return next((mode for mode, known in _DIRECTIONS.items() if words & known), None)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def nothing(value: Any) -> Any:
    return None if word(value) == "none" else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _period_or_never(value: Any, **units: bool) -> Period | None:
    return None if word(value) in (None, "never", "none") else Period.parse(value, **units)


def auto_or(kind: type, least: float, value: Any) -> Any:
    if word(value) == "auto":
        return "auto"
    try:
        number = float(_number(value))
        if number >= least and (kind is float or number.is_integer()) and number < float("inf"):
            return kind(number)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"expected auto or a {'whole ' * (kind is int)}number of at least {least}")


def _gpus(value: Any) -> Any:
    gpus = auto_or(float, 0, value)
    if gpus != "auto" and gpus > 1:
        raise ValueError("this is each worker's share of a GPU, from 0 to 1; for more, raise workers.count")
    return gpus


def _worker_count(value: Any) -> int | tuple[int, int]:
    try:
        counts = [auto_or(int, 1, n) for n in (value if isinstance(value, list | tuple) else [value] * 2)]
        least, most = map(int, counts)
        if least <= most:
            return least if least == most else (least, most)
    except ValueError:
        pass
    raise ValueError("expected a whole number of at least 1, or [fewest, most] for an elastic run")


def run_name(value: Any) -> Any:
    if value is not None and not re.fullmatch(r"(?!\.)[^/\\@?#\x00-\x1f]{1,120}", str(value)):
        raise ValueError("expected a folder name of at most 120 characters, with no / \\ @ ? # or leading dot")
    return value


_AS_TEXT = PlainSerializer(lambda period: "never" if period is None else str(period))
Count = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Size = Annotated[int, Field(ge=1), BeforeValidator(_number)]
OptionalSize = Annotated[Size | None, BeforeValidator(nothing)]
OptionalAmount = Annotated[Annotated[float, Field(gt=0), BeforeValidator(_number)] | None, BeforeValidator(nothing)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[str], BeforeValidator(_listed)]
Work = Annotated[Period, PlainValidator(Period.parse), _AS_TEXT]
Moment = Annotated[Period, PlainValidator(partial(Period.parse, zero=True)), _AS_TEXT]
WorkOrNever = Annotated[Period | None, PlainValidator(_period_or_never), _AS_TEXT]
AnyOrNever = Annotated[Period | None, PlainValidator(partial(_period_or_never, time=True)), _AS_TEXT]
TimeOrNever = Annotated[Period | None, PlainValidator(partial(_period_or_never, work=False, time=True)), _AS_TEXT]
_AS_IS = PlainSerializer(lambda value: list(value) if isinstance(value, tuple) else value)


@dataclass(frozen=True, config=STRICT)
class Train:
    length: Work
    batch_size: OptionalSize = None
    micro_batch: Annotated[
        int | Literal["auto"] | None,
        PlainValidator(lambda value: None if nothing(value) is None else auto_or(int, 1, value)),
        _AS_IS,
    ] = None
    epoch_steps: OptionalSize = None
    shuffle: bool = True
    drop_last: bool = True
    precision: Annotated[Literal["fp32", "bf16", "fp16"], BeforeValidator(word)] = "fp32"
    clip: OptionalAmount = None
    deterministic: bool = True
    compile: bool = False
    graph: bool = False
    shard: bool = False


@dataclass(frozen=True, config=STRICT)
class Stage:
    at: Moment
    params: dict[Any, Any]


@dataclass(frozen=True, config=STRICT)
class Init:
    source: Text | None = Field(default=None, alias="from")
    into: Text | None = None
    match: Annotated[Literal["shape", "exact"], BeforeValidator(word)] = "shape"
    skip: Texts = Field(default_factory=list)


@dataclass(frozen=True, config=STRICT)
class Validate:
    every: WorkOrNever = Period.parse("1ep")
    at_start: bool = False
    metric: Text | None = None
    mode: Annotated[Literal["min", "max"] | None, BeforeValidator(word)] = None
    batch_size: OptionalSize = None

    def __post_init__(self) -> None:
        if self.mode is None and self.metric:
            object.__setattr__(self, "mode", direction(self.metric) or "max")


@dataclass(frozen=True, config=STRICT)
class Checkpoint:
    every: AnyOrNever = Period.parse("10min", time=True)
    keep_last: Size = 2
    keep_best: Count = 1
    keep_every: WorkOrNever = None
    at_start: bool = False


@dataclass(frozen=True, config=STRICT)
class Guards:
    hang: TimeOrNever = Period.parse("5min", time=True)
    startup: TimeOrNever = Period.parse("30min", time=True)
    nonfinite: Count = 10
    bad_batches: Count = 0
    patience: OptionalSize = None
    max_loss: OptionalAmount = None
    paths: bool = True


@dataclass(frozen=True, config=STRICT)
class Workers:
    count: Annotated[int | tuple[int, int], PlainValidator(_worker_count), _AS_IS] = 1
    gpus: Annotated[float | Literal["auto"], PlainValidator(_gpus), _AS_IS] = "auto"
    cpus: Annotated[float, Field(gt=0), BeforeValidator(_number)] = 1
    restarts: Count = 3
    launcher: Annotated[Literal["auto", "ray"], BeforeValidator(word)] = "auto"

    @property
    def fewest(self) -> int:
        return self.count[0] if isinstance(self.count, tuple) else self.count

    @property
    def most(self) -> int:
        return self.count[1] if isinstance(self.count, tuple) else self.count


def _switch(value: Any) -> Any:
    return {} if value is True else None if value is False else nothing(value)


@dataclass(frozen=True, config=STRICT)
class Wandb:
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    entity: Text | None = None
    group: Text | None = None
    tags: Annotated[list[Annotated[str, Field(min_length=1, max_length=64)]], BeforeValidator(_listed)] = Field(
        default_factory=list
    )
    mode: Annotated[Literal["online", "offline"] | None, BeforeValidator(word)] = None
    artifact: bool = False


@dataclass(frozen=True, config=STRICT)
class Profile:
    after: Size = 10
    steps: Size = 5


@dataclass(frozen=True, config=STRICT)
class Log:
    every: AnyOrNever = Period.parse("20steps")
    wandb: Annotated[Wandb | None, BeforeValidator(_switch)] = None
    tensorboard: bool = False
    watch: WorkOrNever = None
    profile: Annotated[Profile | None, BeforeValidator(_switch)] = None


@dataclass(frozen=True, config=STRICT, kw_only=True)
class Settings:
    main: Text
    name: Annotated[str | None, BeforeValidator(run_name)] = None
    storage: Text = "runs"
    seed: Count = 0
    params: dict[Any, Any] = Field(default_factory=dict)
    stages: list[Stage] = Field(default_factory=list)
    per_machine: Texts = Field(default_factory=list)
    train: Train
    init: Init = Field(default_factory=Init)
    validate: Validate = Field(default_factory=Validate)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    guards: Guards = Field(default_factory=Guards)
    workers: Workers = Field(default_factory=Workers)
    log: Log = Field(default_factory=Log)


def outline(kind: Any = Settings) -> dict[str, Any] | None:
    """The keys of a dataclass or pydantic model, nested. None stands for a value that has no fixed keys."""
    origin = typing.get_origin(kind)
    if origin is not None:
        inner = typing.get_args(kind)[: 1 if origin is Annotated else None]
        choices = [each for each in inner if each is not type(None)]
        wraps = origin in (Annotated, list, typing.Union, types.UnionType) and len(choices) == 1
        return outline(choices[0]) if wraps else None
    if (fields := getattr(kind, "__pydantic_fields__", None)) is not None:
        return {field.alias or name: outline(field.annotation) for name, field in fields.items()}
    if dataclasses.is_dataclass(kind) and kind is not Period:
        hints = typing.get_type_hints(kind)
        return {field.name: outline(hints[field.name]) for field in dataclasses.fields(kind)}
    return None
