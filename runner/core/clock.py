"""A run's count of steps and epochs."""

from dataclasses import dataclass
from fractions import Fraction

from runner.core.periods import Position


@dataclass
class Clock:
    step: int = 0
    epoch: int = 0
    offset: int = 0  # steps finished in this epoch
    epoch_steps: int | None = None  # unknown for an iterable data set, until it ends
    in_epoch: bool = False

    @property
    def position(self) -> Position:
        part = Fraction(self.offset, self.epoch_steps) if self.epoch_steps else Fraction(0)
        return Position(self.step, self.epoch + part)

    @property
    def epoch_is_spent(self) -> bool:
        return self.epoch_steps is not None and self.offset >= self.epoch_steps

    def finish_step(self) -> None:
        self.step += 1
        self.offset += 1

    def finish_epoch(self) -> None:
        self.epoch += 1
        self.offset = 0
        self.in_epoch = False
