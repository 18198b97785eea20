"""The step, the epoch and the scores, as the user's code sees them."""

from runner.common.clock import Clock
from runner.common.periods import Position
from runner.training.context import Context
from runner.training.progress import Progress
from runner.training.resume import Resume
from runner.training.validation import Validation


class UserView:
    """The top of an epoch that runs again after a resume sees what it saw the first time."""

    def __init__(self, context: Context, progress: Progress, resume: Resume, validation: Validation) -> None:
        self._context = context
        self._progress = progress
        self._resume = resume
        self._validation = validation
        self._reads: set[str] = set()

    @property
    def position(self) -> Position:
        self._reads.add("step")
        clock = self._progress.clock
        if self._is_replaying_an_epoch:
            return Clock(clock.step - clock.offset, clock.epoch).position
        return clock.position

    @property
    def step(self) -> int:
        self._reads.add("step")
        clock = self._progress.clock
        return clock.step - clock.offset if self._is_replaying_an_epoch else clock.step

    @property
    def step_in_epoch(self) -> int:
        clock = self._progress.clock
        return clock.offset - (clock.step - self.step)

    @property
    def epoch(self) -> int:
        self._reads.add("epoch")
        return self._progress.clock.epoch

    @property
    def scores(self) -> dict[str, float]:
        self._reads.add("scores")
        return self._progress.epoch_scores if self._is_replaying_an_epoch else self._validation.scores

    def take_reads(self) -> set[str]:
        """Which of step, epoch and scores have been read since the last call. A CUDA graph would freeze them."""
        reads, self._reads = self._reads, set()
        return reads

    @property
    def _is_replaying_an_epoch(self) -> bool:
        return self._resume.is_replaying and self._progress.is_started and self._context.trains
