"""How many samples go through one forward pass."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from runner.data import batches
from runner.data.batch_source import LocalBatch
from runner.records.attempts import Failure


class MicroBatch(NamedTuple):
    """What goes through one forward and backward pass."""

    batch: Any
    size: int  # in samples. A pass that only keeps a sharded rank in step with the others has none.
    number: int  # from 1
    weight: float  # its part of this rank's batch, or under train.virtual_workers of the global batch
    is_last: bool
    slice: int | None = None  # the virtual worker that it belongs to
    fault: str | None = None  # why that slice is only a stand-in


class MicroBatching:
    """Cuts batches to `train.micro_batch`, or to the size that running out of memory has taught."""

    def __init__(
        self, setting: Callable[[], int | Literal["auto"] | None], failures: list[Failure], world_size: int
    ) -> None:
        """The setting is asked for each time, since Lightning's accumulation takes it from the loader."""
        self._setting = setting
        self._failures = failures
        self._world_size = world_size

    def limit(self, step: int) -> int | None:
        setting = self._setting()
        if setting != "auto":
            return setting
        # A function of the step, so that steps done again after running out of memory keep their bits.
        learned = (each.micro_batch for each in self._failures if (each.step or 0) <= step)
        return min(filter(None, learned), default=None)

    def largest_share(self, local: LocalBatch) -> int:
        return math.ceil(local.total / self._world_size)

    def size(self, local: LocalBatch, step: int) -> int:
        """Of the largest pass on any rank."""
        largest = self.largest_share(local)
        return min(self.limit(step) or largest, largest)

    def cut(self, batch: Any, local: LocalBatch, step: int, *, stacked: bool) -> list[tuple[Any, int]]:
        return batches.split(batch, local.size, self.limit(step), stacked, local.layout)
