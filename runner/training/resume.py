"""The checkpoint that an attempt begins from, and how the user's code is brought back to it.

`main` runs again from its top. State is restored as it is kept, again when set-up ends, and, inside an epoch, once
more after the code at the top of that epoch. Until then the attempt is replaying.
"""

from typing import Any

from runner.checkpoint import files, verification
from runner.checkpoint.files import Item
from runner.checkpoint.forked_settings import ForkedSettings
from runner.checkpoint.pbt import Inheritance
from runner.checkpoint.schedules import Schedules
from runner.checkpoint.state import Beginning, State
from runner.checkpoint.warm_start import WarmStart
from runner.common.periods import Period, Position
from runner.data.training_data import DataOptions
from runner.records import manifests, parents
from runner.records.manifests import Manifest
from runner.training import fork, modes
from runner.training.announcements import announce, announce_fork
from runner.training.context import Context
from runner.training.fork import OWN_STATE, Fork
from runner.training.stages import Stages


def begin(context: Context) -> tuple["Resume", dict[str, Item]]:
    """Choose and read what this attempt begins from. The items are those of `State`."""
    manifest = choose_checkpoint(context)
    forks = not manifest and fork.is_wanted(context)
    if context.trains and context.group.is_main:
        context.recorder.begin_history(manifest.step if manifest else None)
        announce(context, manifest, forks=forks)
        manifests.clear_partial(context.attempt.run, context.attempt.number)
        if not manifest and not forks and context.attempt.number > 1:
            parents.forget(context.attempt.run)
    if not forks:
        items = read_checkpoint(context, manifest) if manifest else {}
        return Resume(context, manifest, items.pop(OWN_STATE, None)), items
    forked, items = fork.begin(context)
    announce_fork(context, forked)
    return Resume(context, None, items.pop(OWN_STATE), forked), items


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

    def __init__(
        self, context: Context, manifest: Manifest | None, own: Item | None, forked: Fork | None = None
    ) -> None:
        self.context = context
        self.manifest = manifest  # one of this run's own
        self.fork = forked
        self._is_from_donor = bool(manifest and manifest.donor and context.trains)  # another trial of a sweep
        self.is_inherited = self._is_from_donor or forked is not None
        self.is_replaying = own is not None  # the code now running already ran before the checkpoint
        self.saved: dict[str, Any] = own.copy(context.device.torch) if own else {}  # until it has caught up

    def data_options(self) -> DataOptions:
        context = self.context
        workers = self.manifest.world_size if self.manifest else None
        if self.fork:
            workers = self.fork.workers
        parent = self.fork.data if self.fork else None
        return DataOptions(context.trains, context.job.debug, workers, self._is_from_donor, context.attempt.run, parent)

    def beginning(self, items: dict[str, Item]) -> Beginning:
        """What `State` needs of the checkpoint whose other items these are."""
        context, settings = self.context, self.context.settings
        built = self.saved.get("built", {}) if self.saved else None
        saved_length = Period.parse(self.saved["length"]) if self.saved else settings.train.length
        reschedules = context.trains and not self._is_from_donor and saved_length != settings.train.length
        forked = self.fork.state if self.fork else None
        inheritance = Inheritance(built, inherited=self.is_inherited)
        if forked:
            inheritance = ForkedSettings(built, forked, reschedules=reschedules)
        schedules = Schedules(inheritance, saved_length, settings.train.length) if reschedules else None
        return Beginning(
            items,
            warm_start=WarmStart(settings.init) if settings.init.source and not self.saved else None,
            inheritance=inheritance,
            forked=forked,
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
        if self._is_from_donor or (self.fork and self.fork.has_other_stage):  # this time after the other's state
            stages.enter(stages.index)
        state.follow_schedules(position, self.context.heartbeat.tick)


def is_from_cpu(context: Context, saved: dict[str, Any]) -> bool:
    """Whether state that was saved on a CPU is to go on on a GPU."""
    return context.device.is_gpu and not saved.get("on_gpu")
