"""Running the declared validations and tests, and judging the scores."""

from collections.abc import Callable
from typing import Any

from runner.checkpoint.state import State
from runner.common.errors import ConfigError
from runner.common.format import describe_values, plural
from runner.common.log import say
from runner.training.context import Context
from runner.training.logbook import Logbook
from runner.training.progress import PATIENCE, Progress
from runner.training.resume import Resume
from runner.training.scores import Scoreboard
from runner.watchdog.heartbeat import Phase

Scorer = Callable[[], dict[str, float]]


class Validation:
    """Either trainer declares its scorers here. It is told when to run them."""

    def __init__(self, context: Context, progress: Progress, resume: Resume, state: State, logbook: Logbook) -> None:
        self._context = context
        self._progress = progress
        self._state = state
        self._logbook = logbook
        self.validations: dict[str, Scorer] = {}
        self.tests: dict[str, Scorer] = {}
        self.is_scoring = False
        self.is_unjudged = False  # a validation has been made, and `judge` has not seen it
        saved = resume.saved.get("boundary")
        own_scores = saved["scoreboard"] if saved and not resume.is_inherited else None
        self.scoreboard = Scoreboard.restored(context.settings.validate, own_scores)
        self.scores: dict[str, float] = _saved_scores(saved) if saved else {}  # of the last validation
        self.last_step: int = saved["validated"] if saved and not resume.fork else -1  # that was validated

    @property
    def is_current(self) -> bool:
        """Whether the step that ended last has been validated."""
        return self.last_step == self._progress.clock.step

    def check_name(self, name: str, *, is_test: bool) -> None:
        """Code inside the loop may declare the same one again."""
        own = self.tests if is_test else self.validations
        if name in self.validations | self.tests and not (self._progress.is_started and name in own):
            raise ConfigError(f"There is already a validation or test named '{name}'.")

    def declare(self, name: str, scorer: Scorer, *, is_test: bool) -> None:
        own = self.tests if is_test else self.validations
        own[name] = scorer

    def validate(self) -> None:
        if self.is_current:
            return
        self.last_step = self._progress.clock.step
        self.is_unjudged = True
        self._logbook.await_steps()
        values = self.score(self.validations)
        for key, value in values.items():
            self._logbook.meter.point(key, value, self.last_step)
        if self.validations:
            self.scores = self.scores | self._context.group.from_main("sharing the scores", values)

    def score(self, scorers: dict[str, Scorer]) -> dict[str, float]:
        group, state = self._context.group, self._state
        values: dict[str, float] = {}
        with group.heartbeat.during(Phase.VALIDATION):
            group.exchange(f"about to score {', '.join(scorers) or 'nothing'}", None)
            state.return_to_device()
            group.share_tensors([buffer for module in state.modules.values() for buffer in module.buffers()])
            self.is_scoring = True
            for scorer in scorers.values():
                state.return_to_device()
                values |= scorer()
            self.is_scoring = False
        return values

    def judge(self) -> float | None:
        """Compare the validation just made with the best. Returns its `validate.metric`, if it has one."""
        board, clock = self.scoreboard, self._progress.clock
        self.is_unjudged = False
        self._logbook.flush([board.metric or ""])
        values = self._logbook.values_now()
        score = board.judge(clock.step, values, list(self._logbook.latest))
        if values:
            line = f"step {clock.step}  epoch {float(clock.position.epochs):.4g}  {describe_values(values)}"
            say(f"{line}  (best)" if board.best_step == clock.step else line)
        patience = self._context.settings.guards.patience
        if patience and board.stale >= patience and not self._progress.is_over:
            self._progress.end(f"'{board.metric}' did not improve in {plural(patience, 'validation')} ({PATIENCE})")
            self._logbook.flush()
        if board.metric in values:  # which the loop may have logged itself
            self.scores = self.scores | {board.metric: values[board.metric]}
        return score

    def state_dict(self) -> dict[str, Any]:
        return {"scoreboard": self.scoreboard.state_dict(), "validated": self.last_step, "scores": self.scores}


def _saved_scores(saved: dict[str, Any]) -> dict[str, float]:
    """Format 1 may have only each key's latest value."""
    if "scores" in saved:
        return saved["scores"]
    return {key: value for key, (step, value) in saved["latest"].items() if step == saved["validated"]}
