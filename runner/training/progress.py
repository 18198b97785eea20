"""How far a run has come, and whether it is over."""

import dataclasses
import enum
import math
from typing import Any

from runner.common.clock import Clock
from runner.common.errors import ConfigError
from runner.common.periods import Period
from runner.config.schema import Settings

PATIENCE = "guards.patience"  # a stored reason that names it is taken back when the patience is raised


class Place(enum.Enum):
    """Where the user's code is."""

    SET_UP = enum.auto()
    BETWEEN_EPOCHS = enum.auto()
    TOP_OF_EPOCH = enum.auto()  # it has yet to ask for this epoch's batches
    BATCHES = enum.auto()


class Progress:
    """The only thing that moves the clock. An epoch goes TOP_OF_EPOCH, BATCHES, BETWEEN_EPOCHS."""

    def __init__(self, settings: Settings, saved: dict[str, Any]) -> None:
        self.length = settings.train.length
        self._counts_steps = self.length.unit == "steps"
        self._amount = self.length.amount.as_integer_ratio()
        self.place = Place.SET_UP
        self.clock = Clock(**saved.get("clock", {}))
        self.attempted_step = self.clock.step  # the one that an error is reported at
        self.ended = _still_ended(settings, saved)  # why the run finishes short of its length
        # As the epoch began. After a resume, the code at its top must see them again.
        self.epoch_stage: int = saved.get("epoch_stage", 0)
        self.epoch_scores: dict[str, float] = saved.get("epoch_scores", {})

    @property
    def is_started(self) -> bool:
        return self.place is not Place.SET_UP

    @property
    def is_over(self) -> bool:
        done, whole = self._done()
        return self.ended is not None or done >= whole

    @property
    def wants_step(self) -> bool:
        return not self.is_over and not self.clock.epoch_is_spent

    def report(self) -> dict[str, Any]:
        """Where the run is, as those who follow it read it."""
        done, whole = self._done()
        above, below = self._epochs()
        common = math.gcd(above, below)
        return {
            "step": self.clock.step,
            "epoch": self.clock.epoch,
            "epochs": str(above // common) if common == below else f"{above // common}/{below // common}",
            "progress": min(1.0, done / whole),
        }

    def steps_until(self, period: Period | None) -> float:
        """How many more steps make it due, if this epoch goes on for so long."""
        clock = self.clock
        if period is None or period.is_time:
            return math.inf
        above, below = period.amount.as_integer_ratio()
        if period.unit == "steps":
            return above - clock.step % above
        if not clock.epoch_steps:
            return math.inf
        done, per_epoch = self._epochs()
        length = above * per_epoch  # of the period, in steps times `below`
        return -((done * below % length - length) // below)

    def _epochs(self) -> tuple[int, int]:
        """`clock.position.epochs` as a ratio. Each step asks, and after a step's work a Fraction takes microseconds."""
        clock = self.clock
        if not clock.epoch_steps:
            return clock.epoch, 1
        return clock.epoch * clock.epoch_steps + clock.offset, clock.epoch_steps

    def _done(self) -> tuple[int, int]:
        """The finished part of the length, as a ratio."""
        above, below = (self.clock.step, 1) if self._counts_steps else self._epochs()
        return above * self._amount[1], below * self._amount[0]

    def start(self) -> None:
        if self.is_started:
            raise ConfigError(
                "A run has one stream of training batches, and this is a second. For code between epochs, "
                "write `for epoch in run.epochs():` around `for batch in run.batches(data):`."
            )
        self.place = Place.BETWEEN_EPOCHS

    def return_to_last_epoch(self) -> None:
        """An evaluation belongs to the epoch that made its weights."""
        if not self.clock.in_epoch:
            self.clock.epoch = max(0, self.clock.epoch - 1)

    def begin_epoch(self, stage: int, scores: dict[str, float]) -> None:
        if not self.clock.in_epoch:
            self.epoch_stage = stage
            self.epoch_scores = scores
        self.clock.in_epoch = True
        self.place = Place.TOP_OF_EPOCH

    def begin_batches(self) -> None:
        if self.place is not Place.TOP_OF_EPOCH:
            raise ConfigError(
                "An epoch has one stream of training batches, and this is a second. Join the data sets instead."
            )
        self.place = Place.BATCHES

    def count_epoch(self, steps: int | None) -> None:
        self.clock.epoch_steps = steps

    def begin_step(self) -> int:
        self.attempted_step = self.clock.step + 1
        return self.attempted_step

    def finish_step(self, *, ends_epoch: bool) -> None:
        self.clock.finish_step()
        if ends_epoch:
            self.clock.epoch_steps = self.clock.offset

    def end_batches(self) -> None:
        if self.place is not Place.BATCHES:
            raise ConfigError(
                f"Epoch {self.clock.epoch} asked for no batches. Loop over run.batches(data) in every epoch."
            )
        self.place = Place.BETWEEN_EPOCHS

    def finish_epoch(self) -> None:
        self.clock.finish_epoch()

    def leave_epoch_unfinished(self) -> None:
        self.clock.in_epoch = False

    def end(self, reason: str) -> None:
        """Finish short of the length, unless the run is over already."""
        if not self.is_over:
            self.ended = reason

    def state_dict(self) -> dict[str, Any]:
        return {
            "clock": dataclasses.asdict(self.clock),
            "epoch_stage": self.epoch_stage,
            "epoch_scores": self.epoch_scores,
            "length": str(self.length),
            "ended": self.ended,
        }


def _still_ended(settings: Settings, saved: dict[str, Any]) -> str | None:
    """A run that ended early goes on if it is given another length, or more patience."""
    if not saved or saved["length"] != str(settings.train.length):
        return None
    if saved["ended"] and PATIENCE in saved["ended"]:
        patience = settings.guards.patience
        if not patience or patience > saved["boundary"]["scoreboard"]["stale"]:
            return None
    return saved["ended"]
