"""What happens between two steps: periodic work, validation, logging, saving and stopping."""

from typing import Literal

from runner.common.clock import Clock
from runner.common.errors import Stopped
from runner.common.format import describe_values
from runner.common.log import say, warn
from runner.common.periods import Period, Position
from runner.records.manifests import Manifest
from runner.records.reports import Report, Verdict
from runner.training.checkpoints import Checkpoints
from runner.training.context import Context
from runner.training.logbook import Logbook
from runner.training.observers import Observers
from runner.training.progress import Progress
from runner.training.requests import NOTHING, Requests
from runner.training.validation import Validation
from runner.watchdog.heartbeat import Phase

Mark = tuple[int, int, int, int | None]  # the first fields of a Clock, which are cheaper to note than its position


class BetweenSteps:
    """Decides what is due. Every rank comes to the same decisions, and so makes the same collectives."""

    def __init__(
        self,
        context: Context,
        progress: Progress,
        observers: Observers,
        logbook: Logbook,
        validation: Validation,
        checkpoints: Checkpoints,
    ) -> None:
        self._context = context
        self._settings = context.settings
        self._progress = progress
        self._observers = observers
        self._logbook = logbook
        self._validation = validation
        self._checkpoints = checkpoints
        self._requests = Requests(context.settings, context.group, context.recorder)
        self._last_validation_check = self._last_run = self._mark()
        self._quiet_until = 0.0  # no period ends before this step
        self._quiet_in: tuple[int, int | None] | None = None  # the epoch and its steps, for which that holds
        self.halt: Literal["stopped", "pruned"] | None = None  # once that is agreed and saved

    @property
    def has_run_here(self) -> bool:
        return _position(self._last_run) == self._progress.clock.position

    def run(self) -> None:
        progress, policy = self._progress, self._settings.checkpoint
        asked = self._requests.poll()
        self._checkpoints.saver.poll()
        if asked is NOTHING and self._is_quiet():
            self._last_validation_check = self._last_run = self._mark()
            self.publish()
            return

        self.validate_if_due()
        before, now = _position(self._last_run), progress.clock.position
        self._last_run = self._mark()
        self._look_ahead()
        if progress.is_over or asked.log or _due(self._settings.log.every, before, now):
            self._logbook.flush()
        is_scored = self._validation.is_unjudged
        is_best = is_scored and self._conclude_validation()

        is_pinned = _due(policy.keep_every, before, now)
        is_due = asked.save or asked.stop or _due(policy.every, before, now)
        may_be_handed_on = is_scored and self._context.job.saves_reports
        saves = progress.is_over or is_best or is_pinned or is_due or may_be_handed_on
        if saves:
            self._save(pinned=is_pinned, last=asked.stop)

        verdict = self._ask_the_scheduler() if is_scored else "continue"
        if verdict == "finish":  # a checkpoint that was saved above does not say that the run is over
            self._logbook.flush()
            self._save(pinned=is_pinned, last=True)
        elif verdict != "continue" and not saves:  # paused or pruned
            self._save(pinned=is_pinned, last=True)
        self.publish()
        self._stop_if_told(verdict, asked.stop)

    def validate_if_due(self) -> None:
        """Periodic work comes first. Lightning calls this early, since its epoch-end hooks need the scores."""
        last, self._last_validation_check = self._last_validation_check, self._mark()
        if self._is_quiet():
            return
        before, now = _position(last), self._progress.clock.position
        for observer in self._observers:
            observer.before_validation(before, now)
        every = self._settings.validate.every
        if every and (self._progress.is_over or every.due(before, now)):
            self._validation.validate()

    def before_first_step(self) -> None:
        if self._settings.validate.at_start:
            self._validation.validate()
        is_best = self._validation.is_unjudged and self._conclude_validation()
        if is_best or self._settings.checkpoint.at_start:
            self._save(pinned=self._settings.checkpoint.at_start)

    def after_restore(self, *, is_inherited: bool) -> None:
        """A trial may have died between saving a step and reporting it. The scheduler ignores a repeat."""
        self._checkpoints.after_restore()
        if self._validation.is_current and not is_inherited:
            self._stop_if_told(self._ask_the_scheduler(), stop=False)

    def after_last_step(self) -> None:
        """Once `main` has returned: close a run that the user's `break` ended, then test."""
        board = self._validation.scoreboard
        if not (self._progress.is_over and self._checkpoints.has_final):
            self._progress.end("the loop ended before train.length")
            self.run()
        self._checkpoints.finish()
        self._logbook.flush()
        chosen = self._checkpoints.sound_best()
        if self._validation.tests:
            self._test(chosen)
        self.publish()
        if board.metric and not board.best and self._validation.last_step >= 0:
            warn(f"There is no best checkpoint, because '{board.metric}' was never finite.")

    def publish(self) -> None:
        """For the terminal, and for whoever else follows the run."""
        if not self._context.group.is_main:
            return
        report = self._progress.report()
        report["values"] = self._logbook.values
        report["best"] = self._validation.scoreboard.best
        report["damaged"] = self._checkpoints.damaged
        report["ended"] = self._progress.ended
        report["training"] = self._progress.is_started
        self._context.recorder.publish(report)

    def _mark(self) -> Mark:
        clock = self._progress.clock
        return clock.step, clock.epoch, clock.offset, clock.epoch_steps

    def _look_ahead(self) -> None:
        settings, clock = self._settings, self._progress.clock
        periods = settings.validate.every, settings.log.every, settings.checkpoint.every, settings.checkpoint.keep_every
        self._quiet_until = clock.step + min(map(self._progress.steps_until, periods))
        self._quiet_in = clock.epoch, clock.epoch_steps

    def _is_quiet(self) -> bool:
        """Whether nothing can be due, as after most steps."""
        clock = self._progress.clock
        return (
            clock.step < self._quiet_until
            and self._quiet_in == (clock.epoch, clock.epoch_steps)
            and not (self._observers.are_periodic or self._validation.is_unjudged or self._progress.is_over)
        )

    def _conclude_validation(self) -> bool:
        """Rank the validation just made, and tell the observers. Returns whether it deserves a checkpoint."""
        score = self._validation.judge()
        for observer in self._observers:
            observer.after_validation(self._progress.clock.step, self._validation.scores)
        return score is not None and self._checkpoints.saver.is_among_best(score)

    def _save(self, *, pinned: bool, last: bool = False) -> None:
        self._checkpoints.save(pinned=pinned, last=last)
        self._requests.note_save()

    def _ask_the_scheduler(self) -> Verdict:
        """A sweep's trial reports each validation, and is told whether to go on, pause, finish or be pruned."""
        context, progress, clock = self._context, self._progress, self._progress.clock
        if not context.job.referee or not clock.step:
            return "continue"
        values = self._logbook.values_now()
        metric = self._validation.scoreboard.metric  # a user's own Tuner needs none
        if not values or (metric and metric not in values):
            return "continue"
        verdict: Verdict = "continue"
        if context.group.is_main:
            kept = self._checkpoints.saver.kept
            saved = kept[-1].name if kept and kept[-1].step == clock.step else None
            report = Report(clock.step, float(clock.position.epochs), values, saved, progress.is_over)
            with context.heartbeat.during(Phase.ASKING_THE_SCHEDULER):
                verdict = context.job.referee(context.attempt, report)
        verdict = context.group.from_main("hearing the scheduler", "continue" if progress.is_over else verdict)
        if verdict == "finish":
            progress.end("it reached the scheduler's max_t")
        return verdict

    def _stop_if_told(self, verdict: Verdict, stop: bool) -> None:
        if (stop or verdict != "continue") and not self._progress.is_over:
            self._checkpoints.saver.wait()
            self.halt = "pruned" if verdict == "prune" else "stopped"
            raise Stopped

    def _test(self, chosen: Manifest | None) -> None:
        step = self._progress.clock.step
        if chosen:
            self._checkpoints.go_back_to(chosen)
            step = chosen.step
        which = "last"
        if chosen in self._checkpoints.saver.ranked:
            which = "best" if self._validation.scoreboard.best_step == step else "best kept"
        values = self._validation.score(self._validation.tests)
        self._logbook.record(step, values)  # with the weights that earned them
        say(f"Tested the {which} weights, of step {step}: {describe_values(values)}")


def _position(mark: Mark) -> Position:
    return Clock(*mark).position


def _due(period: Period | None, before: Position, now: Position) -> bool:
    return period is not None and period.due(before, now)
