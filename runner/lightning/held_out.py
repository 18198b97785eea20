"""What Lightning is given in place of a validation or test loader."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import DataLoader

from runner.common import seeds
from runner.data import private
from runner.data.held_out import HeldOut
from runner.data.loader import Loaded
from runner.data.scoring import Batches
from runner.data.shards import Shards
from runner.data.source import Source
from runner.data.stream import Stream
from runner.data.training_data import TrainingData
from runner.introspection.accessors import has_state
from runner.lightning.stand_in import StandIn


def replace(loader: Any, training: TrainingData) -> Any:
    return WholeSet(loader, training) if _can_be_read_by_us(loader) else loader


def _can_be_read_by_us(loader: Any) -> bool:
    if isinstance(loader, DataLoader):
        data = loader.dataset
        is_known = isinstance(data, Stream | Shards) or has_state(data) or private.is_batched_pipeline(data)
        return loader.batch_sampler is not None or is_known
    return isinstance(loader, Stream | Shards) or private.is_batched_pipeline(loader)


class WholeSet(StandIn):
    """Every sample of a validation or test loader, with the same randomness each time."""

    def __init__(self, loader: Any, training: TrainingData) -> None:
        self._settings = training.settings
        self._held_out = HeldOut(Source.of(loader), training)
        self._seed = seeds.derive(training.settings.seed, "evaluation")
        self._batches = Batches(self._held_out, self._batch_size(), self._seed, divide=False)
        self.is_read_aside = False  # through `batches`, while Lightning gets one placeholder for the whole set
        self._open: list[Generator[Loaded, None, None]] = []
        self.sizes: deque[int] = deque()  # of the batches that Lightning has fetched and not yet begun
        super().__init__(loader, self._batches.length, training)

    def __iter__(self) -> Iterator[Any]:
        self.close()
        if self.is_read_aside:
            return iter([None])
        batches = iter(self._batches)
        self._open.append(batches)
        return self._noting_sizes(batches)

    def renew(self) -> None:
        """As a pass begins. `__iter__` would not do, since a hook may look at a batch on one rank alone."""
        self._batches.renew(self._batch_size())

    def batches(self, most: float, *, divide: bool) -> Batches:
        """The first `most` of the set. Lightning gives an infinite number for all of a stream."""
        limit = int(most) if most < (self._batches.length or math.inf) else None
        return Batches(self._held_out, self._batch_size(), self._seed, divide=divide, tallied=True, limit=limit)

    def _batch_size(self) -> int:
        settings = self._settings
        return settings.validate.batch_size or self._held_out.source.batch_size or settings.train.batch_size or 1

    def _noting_sizes(self, batches: Iterator[Loaded]) -> Iterator[Any]:
        for loaded in batches:
            self.sizes.append(loaded.size)
            yield loaded.batch

    def close(self) -> None:
        """Lightning stops at the length, so it never runs an iterator to its end."""
        while self._open:
            self._open.pop().close()
        self.sizes.clear()
