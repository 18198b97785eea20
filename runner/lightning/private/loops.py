"""Putting Lightning 2.6's loops on the runner's.

Lightning runs its own hooks. These mixins change who decides: where batches come from, when to
validate, and when to stop. They also give the runner the two moments at which Lightning's counters
are at rest, after a batch and after an epoch, so a checkpoint needs none of Lightning's restart logic.
"""

import functools
from collections.abc import Callable
from typing import Any

from runner.data import batches
from runner.device.base import Device
from runner.lightning.loaders import Loaders
from runner.lightning.private import api, results
from runner.lightning.private.mixins import Mixin, mix_in
from runner.lightning.update import Backward
from runner.training.between_steps import BetweenSteps
from runner.training.context import Context
from runner.training.loop import Loop
from runner.training.metrics import mean_of
from runner.training.progress import Progress
from runner.training.resume import Resume
from runner.training.step import Step


def take_over(
    trainer: Any,
    *,
    context: Context,
    loop: Loop,
    progress: Progress,
    resume: Resume,
    between_steps: BetweenSteps,
    loaders: Loaders,
    backward: Backward,
) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    shared = {"context": context, "loop": loop, "progress": progress}
    mix_in(trainer.fit_loop, _FitLoop, **shared, resume=resume, loaders=loaders)
    source = trainer.fit_loop._data_source
    source.dataloader = functools.partial(_requested, source.dataloader, loaders)
    mix_in(epoch_loop, _EpochLoop, **shared, between_steps=between_steps, backward=backward)


def _requested(request: Callable[[], Any], loaders: Loaders) -> Any:
    """Lightning hands its strategy the loaders one by one, which does not tell whether there are several."""
    given = request()
    is_combined = any(kind.__name__ == "CombinedLoader" for kind in type(given).__mro__)
    loaders.expect(several=isinstance(given.iterables if is_combined else given, list | tuple | dict))
    return given


def _note_stop(trainer: Any, progress: Progress) -> None:
    if api.wants_to_stop(trainer):
        progress.end("a callback set trainer.should_stop")


class _FitLoop(Mixin):
    context: Context
    loop: Loop
    progress: Progress
    resume: Resume
    loaders: Loaders
    skip = False

    @property
    def done(self) -> bool:
        return not self.loop.wants_epoch

    def setup_data(self) -> None:
        if self._combined_loader is not None and not self._should_reload_train_dl:
            return
        reloads = bool(self.trainer.reload_dataloaders_every_n_epochs)
        self.context.seed("training loader", self.progress.clock.epoch if reloads else 0)
        with self.loaders.for_training(reloads=reloads):
            super().setup_data()
        combined = self._combined_loader
        self.loaders.combine(combined.flattened, combined._mode, combined._spec)

    def reset(self) -> None:
        epoch_loop = self.epoch_loop
        for each in (
            self,
            epoch_loop,
            epoch_loop.val_loop,
            epoch_loop.automatic_optimization,
            epoch_loop.manual_optimization,
        ):
            each.on_iteration_done()  # forgets that it is restarting
        super().reset()

    def on_run_start(self) -> None:
        super().on_run_start()
        self.loop.start()

    def on_advance_start(self) -> None:
        clock = self.progress.clock
        self.setup_data()
        self.loop.begin_epoch()
        if self.resume.is_replaying:  # this epoch's start hooks run again, and must not count it twice
            for counts in (self.epoch_progress.total, self.epoch_progress.current):
                counts.ready = counts.started = counts.processed = counts.completed = clock.epoch
        super().on_advance_start()
        self.loop.open(self.loaders.training)
        if clock.offset:  # or the next batch would clear the epoch's running sums
            self.trainer._logger_connector._first_loop_iter = False

    def on_advance_end(self) -> None:
        self.loop.leave_step()  # on_train_batch_start may have ended the epoch
        if not self.context.settings.train.virtual_workers:  # or every rank has the whole sums already
            results.join_epoch_sums(self.context.group, self.epoch_loop._results)
        self.context.seed("after the epoch", self.progress.clock.epoch)
        super().on_advance_end()
        _note_stop(self.trainer, self.progress)
        self.loop.end_epoch()


class _OneBatch:
    """In the place of Lightning's data fetcher."""

    def __init__(self, step: Step, index: int, device: Device) -> None:
        self.done = step.ends_epoch
        self.batch = batches.pinned(step.local.batch, device)
        self._index = index

    def __next__(self) -> tuple[Any, int, int]:
        return self.batch, self._index, 0


class _EpochLoop(Mixin):
    context: Context
    loop: Loop
    progress: Progress
    between_steps: BetweenSteps
    backward: Backward

    @property
    def done(self) -> bool:
        return not self.progress.wants_step

    def run(self, data_fetcher: object) -> None:
        if not self.progress.clock.offset:
            self.reset()
        for step in self.loop.steps(after_step=self._after_step):
            self.backward.begin_step(step)
            try:
                self.advance(_OneBatch(step, self.progress.clock.offset, self.context.device))
            except StopIteration:  # on_train_batch_start has returned -1
                break

    def _after_step(self) -> None:
        """Validation comes before Lightning's end of a step, where a plateau scheduler reads its scores."""
        _note_stop(self.trainer, self.progress)
        self.between_steps.validate_if_due()
        _note_stop(self.trainer, self.progress)
        self.on_advance_end(None)

    def _should_check_val_fx(self, data_fetcher: object) -> bool:
        return False

    def _num_ready_batches_reached(self) -> bool:
        return self.batch_progress.is_last_batch

    def _broadcast_sigterm_tensor(self) -> None:
        """It waits for the device at every step, and the runner has its own way to stop."""

    def _get_monitor_value(self, key: str) -> float | None:
        """A plateau scheduler must see one value on all ranks, or their rates would part."""
        value = super()._get_monitor_value(key)
        ranks = self.context.group.exchange(f"reading '{key}'", None if value is None else float(value))
        values = [each for each in ranks if each is not None]
        return mean_of(values) if values else None
