"""A run's count of steps and epochs."""

import functools
from dataclasses import dataclass
from fractions import Fraction

from runner.common.periods import Position


@dataclass
class Clock:
    """How far a run has come. Checkpoints store these fields by name."""

    step: int = 0
    epoch: int = 0
    offset: int = 0  # steps finished in this epoch
    epoch_steps: int | None = None  # unknown for an iterable data set, until it ends
    in_epoch: bool = False

    @property
    def position(self) -> Position:
        return _position(self.step, self.epoch, self.offset, self.epoch_steps)

    @property
    def epoch_is_spent(self) -> bool:
        return self.epoch_steps is not None and self.offset >= self.epoch_steps

    def counted_up_to(self, step: int) -> tuple[int, float]:
        """A step with the epochs that were done at it: this one, or the epoch's start while its length is unknown."""
        start = self.step - self.offset
        if not self.epoch_steps or step < start:
            return start, self.epoch
        return step, self.epoch + min(1, (step - start) / self.epoch_steps)

    def finish_step(self) -> None:
        self.step += 1
        self.offset += 1

    def finish_epoch(self) -> None:
        self.epoch += 1
        self.offset = 0
        self.in_epoch = False


@functools.lru_cache(2)  # each step asks a dozen times, and fractions are slow
def _position(step: int, epoch: int, offset: int, epoch_steps: int | None) -> Position:
    return Position(step, Fraction(epoch * epoch_steps + offset, epoch_steps) if epoch_steps else Fraction(epoch))
