"""Taking a checkpoint of the run as it stands, and choosing the one to test. `Saver` writes the files."""

from runner.checkpoint import verification
from runner.checkpoint.final_weights import FinalWeights
from runner.checkpoint.saver import Saver
from runner.checkpoint.unkept import Unkept
from runner.records import parents
from runner.records.manifests import Manifest
from runner.training.buffers import FiniteCheck
from runner.training.loop_state import LoopState
from runner.training.resume import Resume, read_checkpoint
from runner.watchdog.heartbeat import Phase


class Checkpoints:
    """Nothing is saved before it has been checked, so a diverged run cannot displace a good checkpoint."""

    def __init__(self, loop_state: LoopState, resume: Resume, unkept: Unkept) -> None:
        context = self._context = loop_state.context
        self._loop_state = loop_state
        self._state = loop_state.state
        self._progress = loop_state.progress
        self._validation = loop_state.validation
        self._logbook = loop_state.logbook
        self._guard = loop_state.guard
        self._unkept = unkept
        resumed = resume.manifest if context.trains else None
        self.saver = Saver(context.attempt, context.settings, context.group, context.recorder, resumed)
        # The newest checkpoint is of the finished run.
        self.has_final = bool(resume.saved) and self._progress.is_over and self._validation.is_current
        self.damaged: list[str] = []  # checkpoints that would otherwise be the best
        self._finite_check = FiniteCheck()
        self._final_weights: FinalWeights | None = None
        self._may_hold_parent = context.settings.init.state == "all" and context.group.is_main

    def end_set_up(self) -> None:
        self._state.check_storable()
        if self._context.settings.checkpoint.every:
            self._state.check_copies()
        self._finite_check.mark(self._state.modules)

    def after_restore(self) -> None:
        if self.has_final:
            self._final_weights = FinalWeights(self._state, self._state.snapshot())

    def save(self, *, pinned: bool, last: bool = False) -> None:
        """`last` where no step may follow, so that there is nothing to gain from writing in the background."""
        step = self._progress.clock.step
        self._logbook.flush(())
        self._state.parallelism.before_saving()
        self._finite_check.check(self._state.modules, step)
        is_final = self._progress.is_over
        if is_final:
            self._guard.check_learned()
        self.has_final = is_final
        if not self._context.settings.checkpoint.every:
            return
        with self._context.heartbeat.during(Phase.SAVING):  # a stop must wait for the user's slow `state_dict` too
            self._unkept.look()
            if self._may_hold_parent and self.saver.kept:
                self.saver.wait()
                self._drop_parent()
            items = self._loop_state.snapshot()
        self.saver.save(
            step,
            items,
            self._logbook.values_now() if self._validation.is_current else {},
            pinned=pinned,
            doubtful=self._guard.tally.streak > 0,
            # A scheduler that hands checkpoints on needs each before it hears of it.
            last=last or is_final or self._context.job.saves_reports,
        )
        self._guard.note_checkpoint()
        self._final_weights = FinalWeights(self._state, items) if is_final else None

    def finish(self) -> None:
        self.saver.wait()
        if self._final_weights:
            self._final_weights.check()
        if self._may_hold_parent:
            self._drop_parent()

    def _drop_parent(self) -> None:
        """A fork's copy of its parent's checkpoint is of no use once the fork has one of its own."""
        self._may_hold_parent = False
        parents.drop_copy(self._context.attempt.run)

    def sound_best(self) -> Manifest | None:
        """The checkpoint to test: the best that is not damaged, or else the last. The run's best is then that one."""
        group, board, ranked = self._context.group, self._validation.scoreboard, self.saver.ranked
        is_just_written = not ranked or ranked[0].attempt == self._context.attempt.number
        if is_just_written and not self._validation.tests:
            return None
        group.exchange("waiting for the last checkpoint", None)
        choices = ranked + self.saver.kept[-1:]
        chosen = verification.first_sound(self.saver.store, choices, group)
        damaged = choices[: choices.index(chosen)] if chosen else choices
        self.damaged = [each.name for each in damaged]
        if chosen in ranked and board.best_step in [each.step for each in damaged]:
            assert chosen and board.metric
            board.set_best(chosen.step, chosen.scores[board.metric])
        return chosen

    def go_back_to(self, manifest: Manifest) -> None:
        self._loop_state.go_back_to(read_checkpoint(self._context, manifest))
