"""Where a training batch is chosen, for a data set with a length. `iterable.py` does it for a stream."""

import contextlib
from collections.abc import Generator, Iterator

from runner.common import seeds
from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.config.schema import Settings
from runner.data import batches, carried, changes, cuts, loader, slices
from runner.data.batch_source import UNEVEN, BatchSource, LocalBatch
from runner.data.cursor import Cursor
from runner.data.cuts import Cuts, EvenCuts
from runner.data.orders import Order, Orders
from runner.data.source import Source, Tensors
from runner.distributed.group import Group

_NO_ORDER = Order(range(0))  # replaces a lap's, so that its memory is free for the next
_PLANNED = 32  # batches of tensors whose indices are found together


class IndexedBatches(BatchSource):
    """Follows each lap's order, and skips by index, so a resume loads no sample that was trained on."""

    def __init__(
        self, source: Source, cursor: Cursor, settings: Settings, group: Group, orders: Orders | None = None
    ) -> None:
        """`orders` may have the lap's order from an earlier epoch."""
        super().__init__(source, cursor, settings, group)
        self._orders = orders or Orders(settings, group)
        self._shares: Generator[LocalBatch, None, None] | None = None
        self._own = (group.rank,) if source.per_rank and group.world_size > 1 else ()  # a further part of each seed
        self._late = None if cursor.lap or source.workers else carried.LateGenerators(source)
        cursor.sharded = source.per_rank or None
        self._plan()
        if self.steps is not None and cursor.offset >= self.steps:
            self.spent = True

    def take(self) -> LocalBatch:
        if self.spent:
            self.pause()
            self.cursor.next_lap()
            self._plan()
        if self._shares is None:
            self._shares = self._selected() if self._is_plain_selection() else self._read()
        share = next(self._shares)
        self.cursor.offset += 1
        self.spent = self.cursor.offset == self.steps
        return share

    def state(self) -> Cursor:
        changes.before_save(self.source, self.cursor)
        self._orders.before_save(self.cursor)
        return self.cursor

    def pause(self) -> None:
        if self._shares is not None:
            self._shares.close()
            self._shares = None

    def close(self) -> None:
        self.pause()
        self._order = _NO_ORDER

    def _plan(self) -> None:
        """The lap's order of samples, and where it is cut into batches."""
        source = self.source
        self._order = _NO_ORDER
        self._order = self._orders.of_lap(source, self.cursor)
        if self.batch_size:
            self._refuse_small(self.batch_size)
        self._cuts = self._own_cuts()
        self._parts = [self._cuts]  # of a global batch
        if source.per_rank:
            self._parts = self.group.exchange("joining the ranks' batches", self._cuts)
        # The lap ends when the first rank has no batch left.
        self.steps = min(map(len, self._parts))
        may_be_left_out = 1 if self.train.drop_last else 0
        if max(map(len, self._parts)) - self.steps > may_be_left_out:
            warn(UNEVEN)
        if not self.steps:
            length = len(self._order.indices)
            hint = " Lower train.batch_size, or set train.drop_last=false." if length else ""
            raise ConfigError(f"The training set has {length} samples, too few for one batch.{hint}")
        if not source.batched:
            self._refuse_small(cuts.smallest_total(self._parts, self.steps))

    def _own_cuts(self) -> Cuts:
        length = len(self._order.indices)
        if self._order.cuts is not None:
            return self._order.cuts
        if self.source.batch_sampler is not None and length:
            raise ConfigError("This lap began without a batch sampler, and cannot go on with one.")
        if not self.batch_size:  # each index is a ready batch
            return EvenCuts(length, 1, drop_last=False)
        mine = seeds.share(self.batch_size, self.group.rank, self.group.world_size)
        size = mine.stop - mine.start if self.source.per_rank else self.batch_size
        return EvenCuts(length, size, self.train.drop_last)

    def _is_plain_selection(self) -> bool:
        """Whether the batches are rows of tensors, in an order of ours, so that none can fail."""
        is_whole = not (self.source.per_rank or self.virtual_workers)
        return isinstance(self.source.dataset, Tensors) and self.cursor.draw is None and is_whole

    def _selected(self) -> Generator[LocalBatch, None, None]:
        """What `_read` would give. A step leaves the caches cold, so each of its layers would cost microseconds."""
        for first in range(self.cursor.offset, self.steps or 0, _PLANNED):
            plan = []
            for step in range(first, min(first + _PLANNED, self.steps or 0)):
                places = self._cuts.places(step)
                mine = places[seeds.share(len(places), self.group.rank, self.group.world_size)]
                plan.append((self._order.tensor_at(mine), len(mine), len(places)))
            for index, size, total in plan:
                yield LocalBatch(self.source.dataset.select(index), size, total)

    def _read(self) -> Generator[LocalBatch, None, None]:
        with contextlib.closing(self._load()) as stream:
            yield from map(self._share_of, stream)

    def _share_of(self, loaded: loader.Loaded) -> LocalBatch:
        if self._late and not self._late.look():
            self._late = None
        if self.source.batched:
            size = batches.count(loaded.batch)
            sizes = self.group.exchange("counting a ready batch", size) if self.source.per_rank else [size]
            return self._share_of_ready(loaded.batch, sizes, self.source.per_rank, loaded.fault)
        total = cuts.total(self._parts, self.cursor.offset)
        return self._share_of_slices(loaded, total) if self.virtual_workers else self._share(loaded, total)

    def _load(self) -> Generator[loader.Loaded, None, None]:
        cursor = self.cursor
        manner = loader.Manner(
            tolerant=self.settings.guards.bad_batches > 0,
            splits=self.splits,
            seeds_own_generators=not cursor.has_first_rules,
            always_seeds_them=bool(self.virtual_workers),
            indexes_at_once=self.source.batched and self._order.cuts is not None,
        )
        seed = 0 if cursor.has_first_rules else self._seed_of_processes()
        return loader.load(self.source, self._requests(cursor.offset), manner, seed=seed, first=cursor.offset)

    def _requests(self, offset: int) -> Iterator[loader.Request]:
        """This rank's indices in each global batch of the lap, from `offset` on."""
        seed = seeds.derive(self.settings.seed, "sample", self.cursor.lap, *self._own)
        takes_all = self.source.per_rank or self.source.batched
        for step in range(offset, self.steps or 0):
            places = self._cuts.places(step)
            part = slices.part_of(self.group.rank, self.group.world_size, len(places), self.virtual_workers)
            mine, sizes = (slice(0, None), ()) if takes_all else part
            yield loader.Request(self._order.at(places[mine]), seed, places.start + mine.start, sizes)
