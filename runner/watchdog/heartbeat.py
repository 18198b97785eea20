"""A worker's signs of life, in memory that it shares with its watchdog."""

import contextlib
import enum
import mmap
import time
from collections.abc import Iterator

from runner.watchdog import signals


class Phase(enum.IntEnum):
    """What a worker is doing. Its text is stored with a run."""

    START_UP = 0
    LOADING_DATA = 1
    STEP = 2
    COLLECTIVE = 3
    VALIDATION = 4
    SAVING = 5
    BETWEEN_STEPS = 6
    FINISHING = 7
    DEBUGGER = 8
    ASKING_THE_SCHEDULER = 9

    def __str__(self) -> str:
        return "start-up" if self is Phase.START_UP else self.name.lower().replace("_", " ")


# The time of a collective counts as theirs, when it is a part of one of these.
_WITH_THEIR_COLLECTIVES = (Phase.START_UP, Phase.VALIDATION, Phase.SAVING, Phase.FINISHING)
_PHASE, _TICKS, _STEP, _COLLECTIVES, _WARM, _FIRST_STEP, _STOP_SIGNALS = range(7)
SIZE = 7 * 8


class Heartbeat:
    """A worker's phase, step and count of progress. Writing it costs no system call, so the loop does so freely."""

    def __init__(self, descriptor: int = -1) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, SIZE)).cast("q")
        self._spent = [0.0] * len(Phase)
        self._since = time.monotonic()
        self._account: int = Phase.START_UP  # the phase that the time goes to

    def seconds(self) -> dict[str, float]:
        """In each phase, as this process has counted them."""
        spent = list(self._spent)
        spent[self._account] += time.monotonic() - self._since
        return {str(each): spent[each] for each in Phase}

    def enter(self, phase: int) -> None:
        now = time.monotonic()
        self._spent[self._account] += now - self._since
        self._since = now
        if phase != Phase.COLLECTIVE or self._account not in _WITH_THEIR_COLLECTIVES:
            self._account = phase
        self._cells[_PHASE] = phase
        self._cells[_TICKS] += 1

    def tick(self) -> None:
        self._cells[_TICKS] += 1

    def enter_collective(self) -> None:
        self._cells[_COLLECTIVES] += 1
        self.enter(Phase.COLLECTIVE)

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before = self._cells[_PHASE]
        if phase is Phase.COLLECTIVE:
            self.enter_collective()
        else:
            self.enter(phase)
        yield
        self.enter(before)

    def reach(self, step: int, *, warm: bool) -> None:
        """`warm` once this attempt has finished a step, which ends the longer start-up limit."""
        self._cells[_STEP] = step
        self._cells[_WARM] = warm
        if not warm:
            self._cells[_FIRST_STEP] = step
        self.note_handlers()

    def note_handlers(self) -> None:
        """The user's code may take a signal over at any time, and a worker that holds its GIL cannot be asked."""
        self._cells[_STOP_SIGNALS] = signals.that_stop()

    def is_stopped_by(self, number: int) -> bool:
        return bool(self._cells[_STOP_SIGNALS] >> number & 1)

    @property
    def phase(self) -> Phase:
        return Phase(self._cells[_PHASE])

    @property
    def ticks(self) -> int:
        return self._cells[_TICKS]

    @property
    def step(self) -> int:
        return self._cells[_STEP]

    @property
    def steps_taken(self) -> int:
        """In this attempt."""
        return self._cells[_STEP] - self._cells[_FIRST_STEP]

    @property
    def collectives(self) -> int:
        return self._cells[_COLLECTIVES]

    @property
    def warm(self) -> bool:
        return bool(self._cells[_WARM])
