"""The stream of epochs and steps that both trainers pull from."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from runner.checkpoint.state import State
from runner.checkpoint.unkept import Unkept
from runner.common.errors import ConfigError
from runner.config import imports
from runner.data.micro_batching import MicroBatching
from runner.data.training_data import TrainingData
from runner.training import gpu_notes
from runner.training.between_steps import BetweenSteps
from runner.training.callbacks.unkept import WatchForUnkept
from runner.training.checkpoints import Checkpoints
from runner.training.context import Context
from runner.training.guards import StepGuard
from runner.training.logbook import Logbook
from runner.training.observers import Observers
from runner.training.progress import Progress
from runner.training.resume import Resume
from runner.training.stages import Stages
from runner.training.step import Step
from runner.training.validation import Validation
from runner.watchdog.heartbeat import Phase


class FirstBatch(BaseException):
    """Ends `main` once it is set up, for `runner eval` and `runner check --build`."""


class Loop:
    """Calls the parts of an attempt in their order. A trainer drives it so:

    start()
    while wants_epoch:
        begin_epoch()
        open(data)
        for step in steps(): ...  # after a `break`, leave_step()
        end_epoch()

    `finish` follows once `main` has returned. A resume restores in `start` and in `open`; see resume.py.
    """

    def __init__(
        self,
        *,
        context: Context,
        progress: Progress,
        resume: Resume,
        state: State,
        stages: Stages,
        data: TrainingData,
        micro_batching: MicroBatching,
        guard: StepGuard,
        unkept: Unkept,
        logbook: Logbook,
        validation: Validation,
        checkpoints: Checkpoints,
        between_steps: BetweenSteps,
        observers: Observers,
    ) -> None:
        self._context = context
        self._progress = progress
        self._resume = resume
        self._state = state
        self._stages = stages
        self._data = data
        self._micro_batching = micro_batching
        self._guard = guard
        self._unkept = unkept
        self._logbook = logbook
        self._validation = validation
        self._checkpoints = checkpoints
        self._between_steps = between_steps
        self._observers = observers
        self.step: Step | None = None
        self._left_micro_size = 0  # of a step that was left, perhaps by an out-of-memory error that is on its way out

    @property
    def wants_epoch(self) -> bool:
        return self._progress.clock.in_epoch or not self._progress.is_over or not self._context.trains

    @property
    def micro_size(self) -> int:
        """The samples of a forward pass that an error may have come from, or zero."""
        return self.step.micro_size if self.step else self._left_micro_size

    def start(self) -> None:
        """Set-up has ended."""
        context, in_epoch = self._context, self._progress.clock.in_epoch
        self._progress.start()
        self._data.end_set_up()
        for observer in self._observers:
            observer.after_set_up()
        self._stages.end_set_up()
        self._state.end_set_up()
        if context.trains:
            self._checkpoints.end_set_up()
            gpu_notes.check_benchmark(context.settings.train, context.device)
            self._between_steps.publish()
            if context.group.is_main:
                imports.record(context.job.config, context.attempt.store)
        if self._resume.is_replaying:
            self._resume.restore_after_set_up(self._state, self._stages, in_epoch=in_epoch)
            if context.trains and not in_epoch:
                self._catch_up()

    def begin_epoch(self) -> None:
        if self._context.only_evaluates:
            self._progress.return_to_last_epoch()
        if not self._progress.clock.in_epoch:
            self._data.begin_epoch()
        self._progress.begin_epoch(self._stages.index, self._validation.scores)
        self._context.seed("epoch", self._progress.clock.epoch)

    def open(self, data: Any) -> None:
        """The code at the top of the epoch has run, and this is the epoch's data."""
        self._progress.begin_batches()
        if self._resume.is_replaying:
            self._resume.restore_before_batches(self._state, self._stages)
        self._state.end_fork()
        self._progress.count_epoch(self._data.connect(data))
        if not self._context.trains:
            raise FirstBatch
        self._guard.watch(self._state.modules.values())
        if self._resume.is_replaying:
            self._catch_up()
        elif self._progress.clock.step == 0:
            self._watch_for_unkept_state()
            if any(each in self._context.older_parameters for each in self._state.parameters.values()):
                self._guard.wait_for_a_checkpoint()
            self._between_steps.before_first_step()
        self._state.check_before_batches()

    def steps(self, after_step: Callable[[], None] | None = None) -> Iterator[Step]:
        """The life of a step. `after_step` is the trainer's own work once the clock has moved, before any save."""
        context, progress, data = self._context, self._progress, self._data
        clock = progress.clock
        while progress.wants_step:
            number = progress.begin_step()
            context.heartbeat.enter(Phase.LOADING_DATA)
            local = data.take()
            step = Step(number, local, self._micro_batching, ends_epoch=data.ends_epoch, stacked=data.is_stacked)

            self.step = step
            context.group.weigh(local.size, local.total)
            context.recorder.count_samples(local.size)
            self._guard.begin_step(number, clock.epoch, local.fault)
            context.heartbeat.enter(Phase.STEP)
            context.seed("step", clock.step, data.group.rank)  # by the steps before this one

            yield step  # forward, backward and the optimizer's step: Update.run, or Lightning's own loop

            if self.step is not step:
                raise ConfigError("These batches belong to an epoch that has ended. Call run.batches in each epoch.")
            self._left_micro_size = 0
            self._finish_step(step)
            if after_step:
                after_step()
            # The last step of an epoch waits for `end_epoch`, so that code after the inner loop runs first.
            if not clock.epoch_is_spent:
                self._between_steps.run()
                self._advance_stage()

    def leave_step(self) -> None:
        """The trainer has left its batch. The step counts if an optimizer has trained on it."""
        if self.step is None:
            return
        self._left_micro_size = self.step.micro_size
        if self.step.is_trained_on:
            self._finish_step(self.step)
        self.step = None

    def end_epoch(self) -> None:
        progress, clock = self._progress, self._progress.clock
        progress.end_batches()
        self.leave_step()
        self._data.pause()
        if progress.is_over and not clock.epoch_is_spent and self._between_steps.has_run_here:
            # The length ended inside this epoch, and its checkpoint says so, ready for a longer length.
            progress.leave_epoch_unfinished()
            return
        if clock.offset == 0 and not progress.is_over:
            raise ConfigError(f"Epoch {clock.epoch} ended before its first step.")
        self._data.end_epoch()
        progress.finish_epoch()
        self._between_steps.run()
        self._advance_stage()
        self._stages.forewarn()

    def finish(self) -> None:
        """`main` has returned."""
        self._context.heartbeat.enter(Phase.FINISHING)
        self.leave_step()
        self._between_steps.after_last_step()

    def log(self, values: Mapping[str, Any]) -> None:
        self._logbook.log(values, self.step)

    def _finish_step(self, step: Step) -> None:
        self._guard.end_step()
        self.step = None
        self._progress.finish_step(ends_epoch=step.ends_epoch)
        self._context.heartbeat.reach(step.number, warm=True)
        self._context.heartbeat.enter(Phase.BETWEEN_STEPS)
        for observer in self._observers:
            observer.after_step()

    def _catch_up(self) -> None:
        position = self._progress.clock.position
        self._resume.catch_up(self._state, self._stages, position, validates=bool(self._validation.validations))
        self._watch_for_unkept_state()
        self._between_steps.after_restore(is_inherited=self._resume.is_inherited)
        self._advance_stage()

    def _watch_for_unkept_state(self) -> None:
        if self._context.settings.checkpoint.every and not self._observers.count(WatchForUnkept):
            self._unkept.look()
            self._observers.add(WatchForUnkept(self._unkept))

    def _advance_stage(self) -> None:
        if self._stages.has_any and not self._progress.is_over and self._stages.advance(self._progress.clock.position):
            self._data.forget_copies()
