"""The seam between training and its data: what every source of batches does, and how large its batches are."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.common import seeds
from runner.common.errors import ConfigError
from runner.common.log import say, say_once
from runner.config.schema import Settings
from runner.data import batches, loader, slices
from runner.data.cursor import Cursor
from runner.data.slices import Slice
from runner.data.source import Source
from runner.distributed.group import Group
from runner.lifecycle.pipelines import is_ray_dataset

_REPORT_SECONDS = 3.0
UNEVEN = (
    "The ranks end each epoch together, when the first has too few samples. The rest are left out. "
    "To use them all, give the ranks equal shares, in whole batches."
)


@dataclass(frozen=True)
class LocalBatch:
    """This rank's share of one global batch."""

    batch: Any
    size: int
    total: int  # the size of the global batch
    fault: str | None = None
    layout: batches.Layout | None = None
    slices: tuple[Slice, ...] = ()  # under train.virtual_workers, in the place of `batch`

    @classmethod
    def of_slices(cls, own: list[Slice], total: int) -> "LocalBatch":
        size = sum(each.size for each in own if each.number is not None)
        fault = next((each.fault for each in own if each.fault), None)
        return cls(None, size, total, fault, slices=tuple(own))


class BatchSource(ABC):
    """Gives this rank its share of each global batch, and keeps the cursor at the batch that is next."""

    steps: int | None = None  # in a lap, where that is known ahead
    spent = False  # the last batch handed out ended a lap
    abandoned = False  # the user left its epoch early

    def __init__(self, source: Source, cursor: Cursor, settings: Settings, group: Group) -> None:
        self.cursor = cursor
        self.group = group
        self._take_options(source, settings)

    def _take_options(self, source: Source, settings: Settings) -> None:
        self.source = source
        self.settings = settings
        self.train = settings.train
        self.batch_size = batch_size(source, settings) or 0
        self.virtual_workers = self.train.virtual_workers
        self.splits = bool(self.train.micro_batch or self.virtual_workers) and not source.batched
        self.is_stacked = source.stacked
        if source.per_rank:
            self._refuse_own_shares()

    @property
    def is_exact(self) -> bool:
        """Whether the global batches are the same at any worker count. It is known once a batch has been taken."""
        return not self.cursor.sharded

    @abstractmethod
    def take(self) -> LocalBatch:
        """The next batch. At the end of a lap, the next lap begins."""

    @abstractmethod
    def state(self) -> Cursor:
        """The cursor, with what a resume needs to check that it has the same data."""

    @abstractmethod
    def pause(self) -> None:
        """Drop what was fetched ahead where that is possible, since the data set may be about to change."""

    @abstractmethod
    def close(self) -> None:
        """End the loader's processes, and let go of the data."""

    def abandon(self) -> None:
        """The user has left the epoch early, so the rest of the lap is never read."""
        self.cursor.state = None
        self.abandoned = True
        self.close()

    def _replayed_offsets(self, doing: str) -> Iterator[int]:
        """The batches before the cursor, with progress for the user and for the watchdog."""
        reported = time.monotonic() - _REPORT_SECONDS
        for offset in range(self.cursor.offset):
            if time.monotonic() - reported >= _REPORT_SECONDS:
                say(f"{doing} to where the run was: batch {offset} of {self.cursor.offset}.")
                reported = time.monotonic()
            yield offset
            self.group.heartbeat.tick()

    def _seed_of_processes(self) -> int:
        lap = 0 if loader.stays(self.source) else self.cursor.lap  # those that stay keep their seeds, as torch's do
        return seeds.derive(self.settings.seed, "processes", lap, self.group.rank)

    def _share(self, loaded: loader.Loaded, total: int) -> LocalBatch:
        if loaded.layout and self.cursor.has_first_rules and _was_cut_otherwise(loaded.layout):
            say_once(
                "The release that began this run cut these batches into micro-batches wrongly. They are now cut "
                "by their samples, so the bits differ from that release's."
            )
        return LocalBatch(loaded.batch, loaded.size, total, loaded.fault, loaded.layout)

    def _share_of_slices(self, loaded: loader.Loaded, total: int) -> LocalBatch:
        """Of a request whose slices were read one by one."""
        assert self.virtual_workers
        parts = zip(slices.plan(self.virtual_workers, total, self.group), loaded.batch, strict=True)
        own = [Slice(number, each.batch, each.size, each.layout, each.fault) for number, each in parts]
        return LocalBatch.of_slices(own, total)

    def _share_of_ready(self, batch: Any, sizes: list[int], sharded: bool, fault: str | None = None) -> LocalBatch:
        """`sizes` are those of each rank's ready batch."""
        total = sum(sizes) if sharded else sizes[0]
        if self.train.batch_size not in (None, total) and not self.cursor.offset:
            say_once(f"{self.source.name} yields ready batches, so train.batch_size does not apply.")
        if sharded:
            return LocalBatch(batch, sizes[self.group.rank], total, fault)
        if self.virtual_workers:
            plan = slices.plan(self.virtual_workers, total, self.group)
            own = [Slice(at, batches.rows(batch, rows, total), rows.stop - rows.start) for at, rows in plan.items()]
            return LocalBatch.of_slices([each._replace(fault=fault) for each in own], total)
        if total < self.group.world_size:
            raise ConfigError(
                f"A ready batch of {total} cannot give each of {self.group.world_size} workers a sample. "
                "Leave short batches out of the data, or use fewer workers."
            )
        mine = seeds.share(total, self.group.rank, self.group.world_size)
        return LocalBatch(batches.rows(batch, mine, total), mine.stop - mine.start, total, fault)

    def _refuse_own_shares(self) -> None:
        if self.virtual_workers:
            raise ConfigError(
                f"train.virtual_workers cannot be used with {self.source.name}, of which each rank has a share of its "
                "own, so that the batches depend on the number of workers. Give every rank the whole data."
            )

    def _refuse_small(self, size: int) -> None:
        if size < self.group.smallest_batch and not self.virtual_workers:
            hint = "Set train.drop_last=true" if size < self.batch_size else "Raise train.batch_size"
            raise ConfigError(
                f"A batch of {size} cannot give each of {self.group.world_size} workers a sample. "
                f"{hint}, or use fewer workers."
            )


def _was_cut_otherwise(layout: batches.Layout) -> bool:
    """The first release took the outermost list for fields, and any other for samples."""
    return any(holds_samples == (depth == 0) for (depth, _), holds_samples in layout.items())


def batch_size(source: Source, settings: Settings) -> int | None:
    """None where the user's batch sampler decides, or the batches are ready."""
    size = settings.train.batch_size
    if source.batched:
        return None
    if source.batch_sampler is not None:
        if size:
            raise ConfigError(
                f"The batch sampler {type(source.batch_sampler).__name__} forms the global batches, so "
                "train.batch_size cannot be set."
            )
        return None
    size = size or source.batch_size
    if not size:
        raise ConfigError("Set train.batch_size, or pass a DataLoader to take its batch size.")
    return size


def expected_steps(source: Source, settings: Settings, group: Group) -> int | None:
    """An epoch's length before any data is read, where that can be known. For per-rank data, all ranks must ask."""
    if settings.train.epoch_steps:
        return settings.train.epoch_steps
    size = batch_size(source, settings)
    steps = length_of(source.samplers[0] if source.samplers else source.dataset)
    if steps is not None and size:
        own_size = _own_size(source, size, group) or 1
        steps = max(1, seeds.batch_count(steps, own_size, settings.train.drop_last))
    if not source.per_rank:
        return steps
    ranks = group.exchange("counting an epoch's steps", steps)
    return None if None in ranks else min(each or 0 for each in ranks)


def length_of(data: Any) -> int | None:
    if is_ray_dataset(data):  # whose __len__ raises an AttributeError
        return None
    try:
        return len(data)
    except (TypeError, NotImplementedError):  # a wrapper has __len__ whether or not what it wraps does
        return None


def _own_size(source: Source, size: int, group: Group) -> int:
    """How many samples of this rank's data one global batch uses up."""
    mine = seeds.share(size, group.rank, group.world_size)
    return mine.stop - mine.start if source.per_rank else size
