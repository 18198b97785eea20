"""The step that is under way."""

import contextlib
from collections.abc import Iterator
from typing import Any

from runner.data import batches
from runner.data.batch_source import LocalBatch
from runner.data.micro_batching import MicroBatch, MicroBatching
from runner.data.slices import Slice


class Step:
    """One global batch, from when it is taken until the clock moves on. Between steps there is none."""

    def __init__(
        self, number: int, local: LocalBatch, micro_batching: MicroBatching, *, ends_epoch: bool, stacked: bool
    ) -> None:
        """`stacked` says that torch's default collation made the batch."""
        self.number = number  # from 1
        self.local = local
        self.ends_epoch = ends_epoch
        self.is_trained_on = False  # by any optimizer. A step that the user's loop leaves counts only then.
        self.micro_size = 0  # of the largest pass on any rank, once the batch has been cut
        self.is_split = False  # on any rank
        self.part: MicroBatch | None = None  # inside `accumulate`
        self._micro_batching = micro_batching
        self.is_stacked = stacked

    @property
    def samples(self) -> int:
        """This rank's, in the pass under way or else in the step. They are the weight of a logged value."""
        return self.part.size if self.part else self.local.size

    @property
    def micro_limit(self) -> int | None:
        return self._micro_batching.limit(self.number)

    def note_training(self) -> None:
        self.is_trained_on = True

    def cut(self, batch: Any) -> list[tuple[Any, int]]:
        """Micro-batches with their sizes. `batch` is this step's, as the trainer has moved or changed it."""
        largest = self._micro_batching.largest_share(self.local)
        if self.micro_limit is None:
            self.micro_size = largest
            return [(batch, self.local.size)]
        self.micro_size = self._micro_batching.size(self.local, self.number)
        self.is_split = self.micro_size < largest
        return self._micro_batching.cut(batch, self.local, self.number, stacked=self.is_stacked)

    def cut_slice(self, piece: Slice) -> list[tuple[Any, int]]:
        """Micro-batches with their sizes."""
        self.micro_size = self._micro_batching.size(self.local, self.number)
        return batches.split(piece.batch, piece.size, self.micro_limit, self.is_stacked, piece.layout)

    @contextlib.contextmanager
    def passing(self, part: MicroBatch) -> Iterator[None]:
        self.part = part
        try:
            yield
        finally:
            self.part = None

    def accumulate(self, parts: list[tuple[Any, int]]) -> Iterator[MicroBatch]:
        """Each of `cut`'s parts in turn. Both trainers make a forward and a backward pass for each."""
        for number, (batch, size) in enumerate(parts, 1):
            self.part = MicroBatch(batch, size, number, size / self.local.size, number == len(parts))
            yield self.part
        self.part = None
