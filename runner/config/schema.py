"""Every setting of a config, with its type, range, default and meaning. scripts/reference.py makes the manual of it."""

import dataclasses
import re
import types
import typing
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from runner.common.periods import Period
from runner.config.fields import (
    STRICT,
    Amount,
    AnyOrNever,
    Count,
    GpuShare,
    MicroBatch,
    Moment,
    OptionalAmount,
    OptionalSize,
    Size,
    Text,
    Texts,
    TimeOrNever,
    Work,
    WorkerCount,
    WorkOrNever,
    listed,
    run_name,
    switch,
    word,
)
from runner.config.placement import Accelerator, CustomResources, Labels, Memory

_DIRECTIONS = {
    "min": {"loss", "err", "error", "perplexity", "ppl", "mse", "rmse", "mae", "nll", "ce", "bce", "wer", "cer", "fid"},
    "max": {"acc", "accuracy", "iou", "miou", "dice", "f1", "auc", "auroc", "psnr", "ssim", "bleu"},
}
# These tell only at the start of a name: a Brier score and a disparity map's error are better when lower.
_HIGHER_IF_FIRST = re.compile(r"(.*/)?((val|valid|validation|test|eval)[_ .-])?(score|map)(?![a-z])[^/]*")


def direction(metric: str) -> str | None:
    """Which way a metric is better, where one of the words in its name tells."""
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"([a-z]{2})([A-Z])", r"\1 \2", metric).lower()))
    for mode, known in _DIRECTIONS.items():
        if words & known:
            return mode
    return "max" if _HIGHER_IF_FIRST.fullmatch(metric.lower()) else None


@dataclass(frozen=True, config=STRICT)
class Train:
    """How long to train, on what batches, and with what arithmetic."""

    length: Work
    """Steps or epochs"""
    batch_size: OptionalSize = None
    """The global batch. Default: the DataLoader's."""
    micro_batch: MicroBatch = None
    """The most samples in one forward pass on one worker, or `auto`. Default: no splitting."""
    epoch_steps: OptionalSize = None
    """A fixed number of steps in an epoch. Default: one lap of the data."""
    shuffle: bool = True
    """Shuffle each lap through the data."""
    drop_last: bool = True
    """Leave out a lap's last, short batch."""
    precision: Annotated[Literal["fp32", "bf16", "fp16"], BeforeValidator(word)] = "fp32"
    """`bf16` or `fp16`, through autocast"""
    clip: OptionalAmount = None
    """The largest gradient norm"""
    deterministic: bool = True
    """Use deterministic kernels, which [can cost speed](gpus.md#determinism). If an operation has none, the run warns,
    restarts and allows it. Resume is then no longer exact."""
    tf32: bool | None = None
    """TensorFloat-32 for matrix products and convolutions on a GPU. Default: torch's own, which is for convolutions
    only."""
    compile: bool = False
    """[Compile](performance.md#traincompile) kept modules."""
    graph: bool = False
    """Replay `run.update`, or Lightning's `training_step` with its backward pass, as a [CUDA graph](performance.md#traingraph)."""
    shard: bool = False
    """Split kept modules, or the LightningModule, among the workers, with [FSDP2](large-models.md)"""
    shard_layers: Texts = Field(default_factory=list)
    """Under `train.shard`, the layers whose weights are gathered together: class names, or patterns such as
    `net.blocks.*`. Default: the members of each outermost list of layers."""
    virtual_workers: OptionalSize = None
    """Cut each global batch into this many slices, so that the run has [the same bits](virtual-workers.md) on any
    number of workers up to it. Default: one slice for each worker."""


@dataclass(frozen=True, config=STRICT)
class Stage:
    """A change of `params` at a point in the run."""

    at: Moment
    params: dict[Any, Any]


@dataclass(frozen=True, config=STRICT)
class Init:
    """The weights, or the whole state, that a new run starts from."""

    source: Text | None = Field(default=None, alias="from")
    """Starting weights, used only when there is nothing to resume: `RUN[@best|@last|@STEP]`, or a `.safetensors`,
    `.pt` or `.ckpt` file. `hf://OWNER/MODEL/FILE` downloads one, and needs `huggingface_hub`."""
    state: Annotated[Literal["weights", "all"], BeforeValidator(word)] = "weights"
    """`all` makes a [fork](forks.md): it takes the optimizers, the other kept state, the step and the place in the
    data too, from a run or from a stock Lightning `.ckpt`."""
    into: Text | None = None
    """The part that the source's tensors belong to, such as `net.backbone`, where their names lack it"""
    match: Annotated[Literal["shape", "exact"], BeforeValidator(word)] = "shape"
    """Take the tensors whose name and shape match, and report the rest. `exact` refuses any mismatch."""
    skip: Texts = Field(default_factory=list)
    """Patterns to leave fresh, such as `net.head.*`. Names start with the kept name, except a LightningModule's."""


@dataclass(frozen=True, config=STRICT)
class Validate:
    """When to validate, and which score is the best."""

    every: WorkOrNever = Period.parse("1ep")
    """Steps, epochs or `never`"""
    at_start: bool = False
    """Also validate before the first step."""
    metric: Text | None = None
    """The logged key that decides the best checkpoint"""
    mode: Annotated[Literal["min", "max"] | None, BeforeValidator(word)] = None
    """`min` for such as loss, error or rmse, and `max` for such as acc, iou or psnr. Any other name is `max`, with
    a warning. Default: by the words in the metric's name."""
    batch_size: OptionalSize = None
    """Samples in a validation batch on one worker. Default: [see validation](experiments.md#validation)."""
    divide: bool = False
    """Under Lightning, [divide](lightning.md#divided-validation) validation and test batches among the workers. A
    loop's own `run.validate` always does."""

    def __post_init__(self) -> None:
        if self.mode is None and self.metric:
            object.__setattr__(self, "mode", direction(self.metric) or "max")


@dataclass(frozen=True, config=STRICT)
class Checkpoint:
    """When to save, and which checkpoints to keep."""

    every: AnyOrNever = Period.parse("10min", time=True)
    """Any period. A run also saves at a new best, a stop and its end. `never` saves nothing at all."""
    keep_last: Size = 2
    """How many of the latest to keep"""
    keep_best: Count = 1
    """How many of the best to keep"""
    keep_every: WorkOrNever = None
    """Also save at this period of steps or epochs, and keep those for good."""
    at_start: bool = False
    """Save step 0, and keep it."""
    frozen: Annotated[Literal["always", "once"], BeforeValidator(word)] = "always"
    """`once` stores [frozen weights](run-directory.md#frozen-weights) once for the run, and not in each checkpoint."""


@dataclass(frozen=True, config=STRICT)
class Guards:
    """The limits beyond which a run restarts, fails or ends early."""

    hang: TimeOrNever = Period.parse("5min", time=True)
    """The longest that a rank may make no progress, or `never`"""
    startup: TimeOrNever = Period.parse("30min", time=True)
    """The same before an attempt's first step and after its loop, and the longest wait for workers"""
    nonfinite: Count = 10
    """How many steps in a row may be skipped for a non-finite or gradient-free loss"""
    bad_batches: Count = 0
    """How many batches in an epoch may raise an error in loading or in the loss"""
    patience: OptionalSize = None
    """Finish after this many validations with no better `validate.metric`."""
    max_loss: OptionalAmount = None
    """Fail when a logged key with "loss" in its name is above this."""
    paths: bool = True
    """On Ray, [check](clusters.md#checks-before-training) that each node has the data paths in `params`."""


@dataclass(frozen=True, config=STRICT)
class Workers:
    """The training processes, what each one reserves, and on which nodes."""

    count: WorkerCount = 1
    """A number, or `[fewest, most]` for an elastic run"""
    gpus: GpuShare = "auto"
    """Each worker's share of a GPU, from 0 to 1. `auto` is one each if there are any; local workers share when
    there are too few. `CUDA_VISIBLE_DEVICES` chooses among local GPUs."""
    cpus: Amount = 1
    """CPUs reserved for each worker, and torch's thread count. It is not taken from the machine, because it
    changes the bits."""
    accelerator: Accelerator = None
    """On a cluster, the GPU model that each worker [is placed](clusters.md#placement) on, such as `A10G`"""
    memory: Memory = None
    """On a cluster, the memory reserved for each worker: bytes, or a size such as `16GiB` or `16GB`"""
    resources: CustomResources = Field(default_factory=dict)
    """On a cluster, the custom resources reserved for each worker, such as `{scratch_disk: 1}`"""
    labels: Labels = Field(default_factory=dict)
    """On a cluster, the labels that each worker's node must have. A value may be `spot`, `'!spot'`, `'in(a,b)'` or
    `'!in(a,b)'`."""
    restarts: Count = 3
    """Restarts allowed with no new checkpoint"""
    launcher: Annotated[Literal["auto", "ray"], BeforeValidator(word)] = "auto"
    """`ray` uses Ray Train even for one local worker."""

    @property
    def fewest(self) -> int:
        return self.count[0] if isinstance(self.count, tuple) else self.count

    @property
    def most(self) -> int:
        return self.count[1] if isinstance(self.count, tuple) else self.count

    @property
    def placed_by(self) -> list[str]:
        """The keys that are set, of those that only a cluster applies."""
        return [f"workers.{name}" for name in ("accelerator", "memory", "resources", "labels") if getattr(self, name)]


@dataclass(frozen=True, config=STRICT)
class Wandb:
    """Where the run appears in Weights & Biases."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    """W&B's project. Default: `WANDB_PROJECT`, or `runner`."""
    entity: Text | None = None
    """W&B's team or user. Default: W&B's default."""
    group: Text | None = None
    """W&B's group. Default: a trial's sweep."""
    tags: Annotated[list[Annotated[str, Field(min_length=1, max_length=64)]], BeforeValidator(listed)] = Field(
        default_factory=list
    )
    """W&B's tags"""
    mode: Annotated[Literal["online", "offline"] | None, BeforeValidator(word)] = None
    """`offline` writes to the run directory. Default: `WANDB_MODE`, or `online`."""
    artifact: bool = False
    """Upload a finished run's best checkpoint."""


@dataclass(frozen=True, config=STRICT)
class Profile:
    """Which steps the profiler records."""

    after: Size = 10
    """The steps of this start that pass before it"""
    steps: Size = 5
    """The steps that it records"""


@dataclass(frozen=True, config=STRICT)
class Log:
    """What is recorded, how often, and in which trackers."""

    every: AnyOrNever = Period.parse("20steps")
    """Any period, for a row of the history"""
    wandb: Annotated[Wandb | None, BeforeValidator(switch)] = None
    """`true`, or any key below, turns on the [W&B tracker](tracking.md#wb)."""
    tensorboard: bool = False
    """Write event files to the run directory."""
    watch: WorkOrNever = None
    """Log histograms of each parameter and its gradient, at this period of steps or epochs."""
    profile: Annotated[Profile | None, BeforeValidator(switch)] = None
    """`true`, `--profile` or either key below records a [profile](tracking.md#time)."""


@dataclass(frozen=True, config=STRICT, kw_only=True)
class Settings:
    """The top level of a config."""

    main: Text
    """`file.py:function`, relative to the config that names it, or `module:function`, importable from there or
    from the launch folder"""
    name: Annotated[str | None, BeforeValidator(run_name)] = None
    """The run is `storage/name`. Default: the file's stem and a hash of the [identity](#identity)."""
    storage: Text = "runs"
    """A folder or a URI"""
    seed: Count = 0
    """Of every generator, and of the order of the samples"""
    params: dict[Any, Any] = Field(default_factory=dict)
    """Your own values, given to `main` as `cfg`. Relative paths mean what they do in the launch folder, on every
    worker."""
    stages: list[Stage] = Field(default_factory=list)
    """A list of `{at: 5ep, params: {...}}`, in order. They are cumulative, and values derived with `${...}` follow
    them."""
    per_machine: Texts = Field(default_factory=list)
    """Keys to leave out of the identity, such as `[params.data]`"""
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
        inner = typing.get_args(kind)
        if origin is Annotated:
            inner = inner[:1]
        choices = [each for each in inner if each is not type(None)]
        wraps = origin in (Annotated, list, typing.Union, types.UnionType) and len(choices) == 1
        return outline(choices[0]) if wraps else None
    fields = getattr(kind, "__pydantic_fields__", None)
    if fields is not None:
        return {field.alias or name: outline(field.annotation) for name, field in fields.items()}
    if dataclasses.is_dataclass(kind) and kind is not Period:
        hints = typing.get_type_hints(kind)
        return {field.name: outline(hints[field.name]) for field in dataclasses.fields(kind)}
    return None
