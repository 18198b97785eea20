"""The setting that has the effect of each Trainer argument that the runner owns."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from runner.config import calls, scalars, trainer_args

# At these values, and at null, an argument asks for nothing. LightningCLI prints a config with them all.
_DEFAULTS: dict[str, tuple[object, ...]] = {
    "devices": ("auto",),
    "num_nodes": (1,),
    "strategy": ("auto",),
    "accelerator": ("auto",),
    "plugins": ([],),
    "max_epochs": (-1,),
    "max_steps": (-1,),
    trainer_args.ACCUMULATION: (1,),
    "limit_train_batches": (1.0,),
    "overfit_batches": (0, 0.0),
    "use_distributed_sampler": (True,),
    "check_val_every_n_epoch": (1,),
    "val_check_interval": (1.0,),
    "fast_dev_run": (False, 0),
    "barebones": (False,),
}
_PRECISIONS = {"32": "fp32", "32-true": "fp32", "16": "fp16", "16-mixed": "fp16", "bf16": "bf16", "bf16-mixed": "bf16"}
Block = dict[str, Any]


class Equivalent(NamedTuple):
    """A setting, and the argument that it comes from."""

    argument: str
    setting: str
    value: Any


class NoEquivalent(Exception):
    """An argument, and why its value cannot be taken."""

    def __init__(self, argument: str, reason: str) -> None:
        self.argument = argument
        self.reason = reason


def of(trainer: Block) -> list[Equivalent]:
    """Where two arguments give one setting, both are listed."""
    block = {name: as_meant(value) for name, value in trainer.items() if trainer_args.refusal(name)}
    block = {name: value for name, value in block.items() if not _is_default(name, value)}
    _accumulation(block)
    found = []
    for name in block:
        if name not in _RULES:
            raise NoEquivalent(name, f"which has no equivalent. Use {trainer_args.instead(name)}")
        found += [Equivalent(name, setting, value) for setting, value in _RULES[name](block)]
    return found


def as_meant(value: Any) -> Any:
    """A number or a flag from the environment is text. And `1e4` is a count, where `1.0` is a fraction."""
    if isinstance(value, str):
        read = scalars.read(value)
        value = read if isinstance(read, int | float) else value
    return int(value) if isinstance(value, float) and value > 1 and value.is_integer() else value


def cards(devices: object) -> list[str]:
    """Those that `devices` names, if it is a list and no count."""
    if isinstance(devices, str) and "," in devices:
        return [each.strip() for each in devices.split(",") if each.strip()]
    return [str(each) for each in devices] if isinstance(devices, list) else []


def _is_default(name: str, value: object) -> bool:
    """The type counts: 1 is one batch, and 1.0 is all of them."""
    return value is None or any(type(value) is type(each) and value == each for each in _DEFAULTS.get(name, ()))


def _count(block: Block, name: str) -> int:
    value = block.get(name, 1)
    if type(value) is not int or value < 1:
        raise NoEquivalent(name, "and a whole number of at least 1 is expected")
    return value


def _accumulation(block: Block) -> int:
    return _count(block, trainer_args.ACCUMULATION)


def _steps(block: Block, name: str) -> int:
    """Lightning counts these in the loader's batches, and the runner in the optimizer's steps."""
    return math.ceil(_count(block, name) / _accumulation(block))


Settings = Iterator[tuple[str, Any]]


def _nothing(block: Block) -> Settings:
    yield from ()


def _devices(block: Block) -> Settings:
    devices = block["devices"]
    if devices == -1:
        raise NoEquivalent("devices", "for all that a machine has. Give their number")
    on_a_node = len(cards(devices)) or _count(block, "devices")
    yield "workers.count", on_a_node * _count(block, "num_nodes")


def _nodes(block: Block) -> Settings:
    if "devices" not in block:
        raise NoEquivalent("num_nodes", "and 'devices' does not say how many each has. Give that a number")
    yield from ()


def _accelerator(block: Block) -> Settings:
    if block["accelerator"] not in ("cpu", "gpu", "cuda"):
        raise NoEquivalent("accelerator", "and the runner trains on a cpu or an NVIDIA gpu")
    yield "workers.gpus", 0 if block["accelerator"] == "cpu" else 1


def _strategy(block: Block) -> Settings:
    name = str(calls.name_of(block["strategy"]) or block["strategy"]).rpartition(".")[2]
    if name in ("fsdp", "FSDPStrategy"):
        yield "train.shard", True
    elif not name.startswith("ddp") and name not in ("DDPStrategy", "single_device", "SingleDeviceStrategy"):
        raise NoEquivalent("strategy", "and the runner has ddp and fsdp. Use workers.count and train.shard")


def _precision(block: Block) -> Settings:
    if str(block["precision"]) not in _PRECISIONS:
        raise NoEquivalent("precision", "and train.precision has 32-true, 16-mixed and bf16-mixed")
    yield "train.precision", _PRECISIONS[str(block["precision"])]


def _epochs(block: Block) -> Settings:
    yield "train.length", f"{_count(block, 'max_epochs')}ep"


def _max_steps(block: Block) -> Settings:
    yield "train.length", f"{_count(block, 'max_steps')}steps"


def _limit(block: Block) -> Settings:
    if isinstance(block["limit_train_batches"], float):
        raise NoEquivalent("limit_train_batches", "a fraction. Give a number of batches, or use train.epoch_steps")
    yield "train.epoch_steps", _steps(block, "limit_train_batches")


def _every_epochs(block: Block) -> Settings:
    if "val_check_interval" in block:
        raise NoEquivalent("check_val_every_n_epoch", "beside 'val_check_interval', and validate.every is one period")
    yield "validate.every", f"{_count(block, 'check_val_every_n_epoch')}ep"


def _interval(block: Block) -> Settings:
    interval = block["val_check_interval"]
    if isinstance(interval, float) and 0 < interval < 1:
        yield "validate.every", f"{interval}ep"
    elif isinstance(interval, int):
        yield "validate.every", f"{_steps(block, 'val_check_interval')}steps"
    else:
        raise NoEquivalent("val_check_interval", "and validate.every takes steps or epochs")


def _logging(block: Block) -> Settings:
    yield "log.every", "never" if block["log_every_n_steps"] == 0 else f"{_count(block, 'log_every_n_steps')}steps"


def _deterministic(block: Block) -> Settings:
    yield "train.deterministic", bool(block["deterministic"])


_RULES: dict[str, Callable[[Block], Settings]] = {
    "devices": _devices,
    "num_nodes": _nodes,
    "accelerator": _accelerator,
    "strategy": _strategy,
    "precision": _precision,
    "max_epochs": _epochs,
    "max_steps": _max_steps,
    trainer_args.ACCUMULATION: _nothing,  # a worker applies it, once it has the loader
    "limit_train_batches": _limit,
    "check_val_every_n_epoch": _every_epochs,
    "val_check_interval": _interval,
    "log_every_n_steps": _logging,
    "deterministic": _deterministic,
}
