"""Telling a step that takes far longer than usual from one that is merely slow."""

from dataclasses import dataclass, field

from runner.common.format import duration, three_digits
from runner.watchdog.heartbeat import Phase

_WATCHED = (Phase.LOADING_DATA, Phase.STEP)
_OF_A_STEP = (*_WATCHED, Phase.COLLECTIVE, Phase.BETWEEN_STEPS)
_NEVER_CUT_SHORT = (Phase.SAVING, Phase.DEBUGGER, Phase.ASKING_THE_SCHEDULER)
_FIRST_STEPS = 5  # which compile and fill caches, and are too few to tell what is usual
_LEAST_SECONDS = 5.0
_AMPLE_SECONDS = 30.0
_TIMES_THE_USUAL = 10
_TIMES_THE_LONGEST = 3
_HABIT = 3  # so many stalls that all ended by themselves are how this program works


@dataclass
class Pace:
    """What a watchdog has seen of its worker's steps. A pause is the time between two signs of life."""

    pause: float = 0.0
    idle: float = 0.0  # the longest stretch of this pause in which the worker did nothing
    seconds: float = 0.0  # of the steps after the first, without this pause and without stalls
    longest: dict[str, float] = field(default_factory=dict)  # pause in each phase
    longest_idle: dict[str, float] = field(default_factory=dict)  # in each phase, of pauses that ended by themselves
    stalls: int = 0
    is_named: bool = False  # this pause has been reported
    excused: float = 0.0  # how long this pause was when it was last found to have a reason

    def wait(self, seconds: float) -> None:
        self.pause += seconds

    def note_idle(self, seconds: float) -> None:
        self.idle = max(self.idle, seconds)

    def end_pause(self, phase: Phase, *, warm: bool) -> None:
        """`phase` and `warm` are as they were during the pause."""
        self.longest_idle[phase.name] = max(self.idle, self.longest_idle.get(phase.name, 0.0))
        self.idle = 0.0
        if warm and phase in _OF_A_STEP and not self.is_named:
            self.seconds += self.pause
        # The wait for the first batch comes again with each epoch, but the first step's compilation does not.
        recurs = warm or phase is Phase.LOADING_DATA
        if recurs and (not self.is_named or self.stalls >= _HABIT):
            self.longest[phase.name] = max(self.pause, self.longest.get(phase.name, 0.0))
        self.pause = 0.0
        self.excused = 0.0
        self.is_named = False

    def is_stalled(self, phase: Phase, steps: int, hang: float | None) -> bool:
        """`steps` are those that this attempt has finished, and `hang` is the limit at which it is restarted."""
        if self.is_named or phase not in _WATCHED or steps < _FIRST_STEPS:
            return False
        least = _least(hang)
        patience = max(
            least,
            _TIMES_THE_USUAL * self._usual(steps),
            _TIMES_THE_LONGEST * self.longest.get(phase.name, 0.0),
            self.excused + least,
        )
        # So close to the restart, its own message says more.
        return self.pause > patience and (hang is None or patience <= 0.75 * hang)

    def patience_of_a_stop(self, phase: Phase, steps: int, limit: float | None) -> float | None:
        """For how long a worker that does nothing is waited for. None means until `limit`, which is this phase's."""
        if phase in _NEVER_CUT_SHORT:
            return None
        has_a_usual_pace = phase in _OF_A_STEP and steps >= _FIRST_STEPS
        return max(
            _least(limit) if has_a_usual_pace else 2 * _least(limit),
            _TIMES_THE_USUAL * self._usual(steps),
            _TIMES_THE_LONGEST * self.longest_idle.get(phase.name, 0.0),
        )

    def excuse(self) -> None:
        """Look again later."""
        self.excused = self.pause

    def name(self, rank: int, phase: Phase, step: int, steps: int, place: str | None, hang: float | None) -> str:
        """The line that reports this pause, which is then reported no more."""
        self.is_named = True
        self.stalls += 1
        usual = self._usual(steps)
        pace = f"{three_digits(usual)} s" if usual >= 0.1 else "under 0.1 s"
        activity = "loading data for" if phase is Phase.LOADING_DATA else "in"
        where = f", at {place}" if place else ""
        text = (
            f"Rank {rank} has been {activity} step {step} for {self.pause:.0f} s{where}. A step usually takes {pace}."
        )
        if hang is not None:
            text += f" guards.hang restarts it after {duration(hang)}."
        return text

    def _usual(self, steps: int) -> float:
        return self.seconds / max(1, steps - 1)


def _least(limit: float | None) -> float:
    return _AMPLE_SECONDS if limit is None else min(max(limit / 4, _LEAST_SECONDS), _AMPLE_SECONDS)
