"""`init.state: all`: a parent's checkpoint, made into one that a new run can resume from."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import yaml

from runner.checkpoint import files, layout, stock_file, stock_position
from runner.checkpoint.files import Item
from runner.checkpoint.misfit import Forked
from runner.common.clock import Clock
from runner.common.errors import ConfigError
from runner.common.log import say, warn
from runner.common.nested import Key, leaves
from runner.common.periods import Position
from runner.config import identity
from runner.config.config import Config
from runner.data.cursor import PRESENT_RULES, Cursor
from runner.data.forked import ParentData
from runner.lifecycle import forks
from runner.lifecycle.forks import Found
from runner.records import parents
from runner.records.parents import Parent
from runner.training.context import Context

OWN_STATE = "_loop"  # a checkpoint's name for what loop_state.py stores
_SCALERS = {"MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin"}  # as Lightning has named it
_ORDER_KEYS = ("seed:", "train.shuffle:")


@dataclass(frozen=True)
class Fork:
    """A fork that has no checkpoint of its own yet."""

    parent: Parent
    step: int
    workers: int  # the parent's
    changes: list[str]  # of the settings, a line for each
    data: ParentData
    has_other_stage: bool  # the stages have set other values by now than the parent's had

    @property
    def state(self) -> Forked:
        has_other_params = any(each.startswith("params.") for each in self.changes)
        return Forked(self.parent.title, has_other_params, self.data.is_stock)


def is_wanted(context: Context) -> bool:
    job = context.job
    if context.settings.init.state != "all":
        return False
    if job.debug or job.trace:
        say("This trial run has short epochs of its own, so it takes only the weights from init.from.")
        return False
    return True


def begin(context: Context) -> tuple[Fork, dict[str, Item]]:
    """Every rank must call it. Returns the fork, and this rank's part of the parent's state."""
    config, group = context.job.config, context.group
    found = _find(context)
    parent, manifest = found.parent, found.manifest
    if manifest:
        rank = group.rank if manifest.world_size == group.world_size else 0
        items = files.read(found.store, manifest, rank, mesh=group.mesh, lazily=True)
        epoch_steps = None
    else:
        items, epoch_steps = _of_stock_trainer(found, config)
    own = items[OWN_STATE].state
    clock = Clock(**own["clock"])
    _check_length(config, parent, clock.position)
    own["ended"] = None  # what ended the parent early does not end the fork
    has_other_stage = _fit_stages(own, config, parent, clock)

    changes = identity.difference(parent.identity, config.identity, ["init"]) if manifest else []
    reorderings = [each for each in changes if each.startswith(_ORDER_KEYS)]
    data = ParentData(parent.title, not manifest, epoch_steps, reorderings)
    workers = manifest.world_size if manifest else group.world_size
    if context.trains and group.is_main:
        parents.record(context.attempt.run, parent, clock.step)
    return Fork(parent, clock.step, workers, changes, data, has_other_stage), items


def _find(context: Context) -> Found:
    group, source = context.group, str(context.settings.init.source)
    if not context.trains:  # which writes nothing
        return forks.find(source)
    taken = forks.take(context.attempt, source).parent if group.is_main else None
    parent = group.from_main("taking the parent's checkpoint", taken)
    assert parent
    return forks.in_copy(context.attempt.run, parent)


def _of_stock_trainer(found: Found, config: Config) -> tuple[dict[str, Item], int | None]:
    """With the steps in one of its epochs, if they are known."""
    label = found.parent.title
    length = config.train.length
    checkpoint = stock_file.read(found.store, found.parent.name, label)
    clock, epoch_steps = stock_position.settle(checkpoint, label, config.train)
    if checkpoint.keys() & _SCALERS and config.train.precision != "fp16":
        warn(f"{label} was trained in fp16, and has a loss scaler. To go on so, set train.precision=fp16.")
    for name in checkpoint.keys() & _SCALERS:
        checkpoint["MixedPrecision"] = checkpoint.pop(name)
    own = {
        "clock": dataclasses.asdict(clock),
        "length": str(length),
        "cursor": vars(Cursor(lap=clock.epoch, offset=clock.offset, rules=PRESENT_RULES)),
        "batch_size": 0,
        "stage": 0,
        "epoch_stage": 0,
        "reads": [],
        "calls_train": True,
        "module_order": True,
        "guards": {},
        "meter": {},
        "boundary": {"validated": -1, "scores": {}, "latest": {}},
    }
    return layout.of_no_run() | {"lightning": Item("lightning", checkpoint), OWN_STATE: Item("other", own)}, epoch_steps


def _check_length(config: Config, parent: Parent, position: Position) -> None:
    length = config.train.length
    if not length.reached(position):
        return
    where = f"step {position.step} (epoch {float(position.epochs):.4g})"
    text = f"train.length is {length}, which includes the parent's steps, and {parent.title} is forked at {where}."
    if length.count(position) > 1:
        raise ConfigError(f"{text} Raise train.length, or fork from an earlier checkpoint.")
    warn(f"{text} So there is nothing left to train. Raise train.length to go on.")


def _fit_stages(own: dict[str, Any], config: Config, parent: Parent, clock: Clock) -> bool:
    """The checkpoint counts the parent's stages. Returns whether the fork's have set other values by now."""
    theirs = _set_by_stages(yaml.safe_load(parent.staged) or [{}], own["stage"])
    if parent.stages != [str(stage.at) for stage in config.stages]:
        epoch_start = Clock(clock.step - clock.offset, clock.epoch)
        own["stage"] = sum(stage.at.reached(clock.position) for stage in config.stages)
        own["epoch_stage"] = sum(stage.at.reached(epoch_start.position) for stage in config.stages)
    return theirs != _set_by_stages(config.to_record()[1], own["stage"])


def _set_by_stages(staged: list[dict[str, Any]], index: int) -> dict[Key, Any]:
    first = dict(leaves(staged[0]))
    return {key: value for key, value in leaves(staged[index]) if key not in first or first[key] != value}
