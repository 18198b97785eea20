"""This rank's share of each global training batch, from any position."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.core import order
from runner.core.errors import ConfigError
from runner.core.settings import Settings
from runner.worker import loading
from runner.worker.group import Group
from runner.worker.source import Source


@dataclass
class Cursor:
    """The position in the data. A lap is one time through it: an epoch, unless `train.epoch_steps` is set."""

    lap: int = 0
    offset: int = 0  # global batches handed out in this lap
    drawn: list[Any] | None = None  # a custom sampler's lap, which a later draw might not repeat
    state: Any = None  # a stateful iterable's, after the last batch handed out
    sharded: bool | None = None  # whether an iterable gives each rank a stream of its own

    def next_lap(self) -> None:
        self.lap, self.offset, self.drawn = self.lap + 1, 0, None


@dataclass
class Share:
    batch: Any
    size: int
    total: int  # the size of the global batch
    fault: str | None = None


class Feed(ABC):
    steps: int | None = None  # in a lap, where that is known ahead
    spent = False  # the last batch handed out ended a lap

    def __init__(self, source: Source, cursor: Cursor, settings: Settings, group: Group) -> None:
        self.source, self.cursor, self.settings, self.group = source, cursor, settings, group
        self.train = settings.train
        self.batch_size = batch_size(source, settings) or 0

    @abstractmethod
    def take(self) -> Share: ...

    @abstractmethod
    def pause(self) -> None:
        """Drop what was fetched ahead where that is possible, since the data set may be about to change."""

    @abstractmethod
    def close(self) -> None: ...

    def _refuse_small(self, size: int) -> None:
        if size < self.group.world_size:
            hint = "Set train.drop_last=true" if size < self.batch_size else "Raise train.batch_size"
            raise ConfigError(
                f"A batch of {size} cannot give each of {self.group.world_size} workers a sample. "
                f"{hint}, or use fewer workers."
            )


def batch_size(source: Source, settings: Settings) -> int | None:
    """None where the user's batch sampler decides."""
    size = settings.train.batch_size
    if source.batch_sampler is not None:
        if size:
            raise ConfigError(
                f"The batch sampler {type(source.batch_sampler).__name__} forms the global batches, so "
                "train.batch_size cannot be set."
            )
        return None
    if not (size := size or source.batch_size):
        raise ConfigError("Set train.batch_size, or pass a DataLoader to take its batch size.")
    return size


def expected_steps(source: Source, settings: Settings) -> int | None:
    """An epoch's length before any data is read, where that can be known."""
    if settings.train.epoch_steps:
        return settings.train.epoch_steps
    if not (size := batch_size(source, settings)):
        return len(source.batch_sampler) if hasattr(source.batch_sampler, "__len__") else None
    samples = source.dataset if source.sampler is None else source.sampler
    return (
        max(1, order.batch_count(len(samples), size, settings.train.drop_last)) if hasattr(samples, "__len__") else None
    )


class IndexedFeed(Feed):
    """For a data set with a length. It skips by index, so a resume loads no sample that was trained on."""

    def __init__(self, source: Source, cursor: Cursor, settings: Settings, group: Group) -> None:
        super().__init__(source, cursor, settings, group)
        self._loaded: Generator[loading.Loaded, None, None] | None = None
        self._plan()
        if self.steps is not None and cursor.offset >= self.steps:
            self.spent = True

    def take(self) -> Share:
        if self.spent:
            self.pause()
            self.cursor.next_lap()
            self._plan()
        if self._loaded is None:
            tolerant = self.settings.guards.bad_batches > 0
            self._loaded = loading.load(self.source, self._requests(self.cursor.offset), tolerant=tolerant)
        loaded, offset = next(self._loaded), self.cursor.offset
        self.cursor.offset += 1
        self.spent = self.cursor.offset == self.steps
        return Share(loaded.batch, loaded.size, int(self._starts[offset + 1] - self._starts[offset]), loaded.fault)

    def pause(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
            self._loaded = None

    close = pause

    def _plan(self) -> None:
        source, cursor, seed = self.source, self.cursor, self.settings.seed
        if cursor.drawn is None and (source.sampler is not None or source.batch_sampler is not None):
            cursor.drawn = source.draw(cursor.lap, seed, "sampler")
        if source.batch_sampler is not None:
            self._order = np.array([index for batch in cursor.drawn or [] for index in batch])
            self._starts = np.cumsum([0, *map(len, cursor.drawn or [])])
        else:
            own = cursor.drawn is not None
            self._order = (
                np.array(cursor.drawn)
                if own
                else order.sample_order(len(source.dataset), seed, cursor.lap, self.train.shuffle)
            )
            count = order.batch_count(len(self._order), self.batch_size, self.train.drop_last)
            self._starts = np.minimum(np.arange(count + 1) * self.batch_size, len(self._order))
        self.steps = len(self._starts) - 1
        if not self.steps:
            hint = " Lower train.batch_size, or set train.drop_last=false." if len(self._order) else ""
            raise ConfigError(f"The training set has {len(self._order)} samples, too few for one batch.{hint}")
        self._refuse_small(int(np.diff(self._starts).min()))

    def _requests(self, offset: int) -> Iterator[loading.Request]:
        seed = order.derive(self.settings.seed, "sample", self.cursor.lap)
        for start, stop in zip(self._starts[offset:-1].tolist(), self._starts[offset + 1 :].tolist(), strict=True):
            mine = order.share(stop - start, self.group.rank, self.group.world_size)
            yield loading.Request(self._order[start:stop][mine].tolist(), seed, start + mine.start)
