"""The checkpoint that an attempt begins from, and how the user's code is brought back to it.

`main` runs again from its top. State is restored as it is kept, again when set-up ends, and, inside an epoch, once
more after the code at the top of that epoch. Until then the attempt is replaying.
"""

from typing import Any

from runner.checkpoint import files, verification
from runner.checkpoint.files import Item
from runner.checkpoint.pbt import Inheritance
from runner.checkpoint.schedules import Schedules
from runner.checkpoint.state import Beginning, State
from runner.checkpoint.warm_start import WarmStart
from runner.common.periods import Period, Position
from runner.records.manifests import Manifest
from runner.training import modes
from runner.training.context import Context
from runner.training.stages import Stages

OWN_STATE = "_loop"  # a checkpoint's name for what loop_state.py stores


def choose_checkpoint(context: Context) -> Manifest | None:
    if not context.trains:
        return context.job.checkpoint
    return verification.newest_sound(context.attempt.run, context.group)


def read_checkpoint(context: Context, manifest: Manifest) -> dict[str, Item]:
    """This rank's part, or rank 0's where the worker count has changed."""
    group = context.group
    rank = group.rank if manifest.world_size == group.world_size else 0
    return files.read(context.attempt.run, manifest, rank, mesh=group.mesh, lazily=True)


class Resume:
    """A new run has one too, with no manifest and nothing to replay."""

    def __init__(self, context: Context, manifest: Manifest | None, own: Item | None) -> None:
        self.context = context
        self.manifest = manifest
        self.is_inherited = bool(manifest and manifest.donor and context.trains)  # from another trial of a sweep
        self.is_replaying = own is not None  # the code now running already ran before the checkpoint
        self.saved: dict[str, Any] = own.copy(context.device.torch) if own else {}  # until it has caught up

    def beginning(self, items: dict[str, Item]) -> Beginning:
        """What `State` needs of the checkpoint whose other items these are."""
        context, settings = self.context, self.context.settings
        built = self.saved.get("built", {}) if self.saved else None
        inheritance = Inheritance(built, inherited=self.is_inherited)
        schedules = None
        if self.saved and context.trains and not self.is_inherited:
            saved_length = Period.parse(self.saved["length"])
            if saved_length != settings.train.length:
                schedules = Schedules(inheritance.built, saved_length, settings.train.length)
        return Beginning(
            items,
            warm_start=WarmStart(settings.init) if settings.init.source and not self.saved else None,
            inheritance=inheritance,
            schedules=schedules,
            weights_only=context.only_evaluates and settings.train.shard,
            from_cpu=bool(self.saved) and is_from_cpu(context, self.saved),
        )

    def restore_after_set_up(self, state: State, stages: Stages, *, in_epoch: bool) -> None:
        """State is loaded after `on_change` has run, so that a rate that it sets cannot undo a scheduler's."""
        stages.restore_reads(self.saved["reads"])
        stages.enter(self.saved["epoch_stage" if in_epoch else "stage"])
        state.reload(reshape=not in_epoch and self.context.trains)

    def restore_before_batches(self, state: State, stages: Stages) -> None:
        stages.return_to(self.saved["stage"])
        state.reload(reshape=True)

    def catch_up(self, state: State, stages: Stages, position: Position, *, validates: bool) -> None:
        """No more code will run again."""
        if validates and not self.saved.get("calls_train"):
            modes.warn_of_new_bits(state.modules.values())
        self.is_replaying = False
        self.saved = {}
        state.catch_up()
        if self.is_inherited:  # this time after the state, which is the donor's
            stages.enter(stages.index)
        state.follow_schedules(position, self.context.heartbeat.tick)


def is_from_cpu(context: Context, saved: dict[str, Any]) -> bool:
    """Whether state that was saved on a CPU is to go on on a GPU."""
    return context.device.is_gpu and not saved.get("on_gpu")
