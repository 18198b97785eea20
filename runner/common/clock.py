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

    def epochs_at(self, step: int) -> float | None:
        """The epochs that were done at a step of this one. None for an earlier step, or while its length is unknown."""
        offset = self.offset - (self.step - step)
        if not self.epoch_steps or offset < 0:
            return None
        return self.epoch + min(1, offset / self.epoch_steps)  # a stream's epoch may be longer than its last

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
