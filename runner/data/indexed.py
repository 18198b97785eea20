"""Where a training batch is chosen, for a data set with a length. `iterable.py` does it for a stream."""

from collections.abc import Generator, Iterator

import numpy as np

from runner.common import seeds
from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.config.schema import Settings
from runner.data import batches, carried, changes, loader, sampling, slices
from runner.data.batch_source import UNEVEN, BatchSource, LocalBatch
from runner.data.cursor import Cursor
from runner.data.source import Source
from runner.distributed.group import Group


class IndexedBatches(BatchSource):
    """Computes each lap's order, and skips by index, so a resume loads no sample that was trained on."""

    def __init__(self, source: Source, cursor: Cursor, settings: Settings, group: Group) -> None:
        super().__init__(source, cursor, settings, group)
        self._loaded: Generator[loader.Loaded, None, None] | None = None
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
        if self._loaded is None:
            self._loaded = self._load()
        loaded = next(self._loaded)
        if self._late and not self._late.look():
            self._late = None
        if self.source.batched:
            size = batches.count(loaded.batch)
            sizes = self.group.exchange("counting a ready batch", size) if self.source.per_rank else [size]
            share = self._share_of_ready(loaded.batch, sizes, self.source.per_rank, loaded.fault)
        elif self.virtual_workers:
            total = int(self._totals[self.cursor.offset])
            parts = zip(slices.plan(self.virtual_workers, total, self.group), loaded.batch, strict=True)
            own = [slices.Slice(number, each.batch, each.size, each.layout, each.fault) for number, each in parts]
            share = LocalBatch.of_slices(own, total)
        else:
            share = self._share(loaded, int(self._totals[self.cursor.offset]))
        self.cursor.offset += 1
        self.spent = self.cursor.offset == self.steps
        return share

    def state(self) -> Cursor:
        changes.before_save(self.source, self.cursor)
        return self.cursor

    def pause(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
            self._loaded = None

    def close(self) -> None:
        self.pause()

    def _plan(self) -> None:
        """The lap's order of samples, where each batch starts in it, and the size of each global batch."""
        source = self.source
        cursor = self.cursor
        if cursor.drawn is None and source.samplers:
            # A sampler may shuffle the whole set before it takes its rank's part, so its seed has no rank in it.
            sampling.prepare(source, cursor.lap, self.settings.seed, "sampler")
            cursor.drawn = sampling.draw(source, self.group)
        if source.batch_sampler is not None:
            self._order = np.array([index for batch in cursor.drawn or [] for index in batch])
            self._starts = np.cumsum([0, *map(len, cursor.drawn or [])])
        else:
            self._order = self._computed_order() if cursor.drawn is None else np.array(cursor.drawn)
            if not source.batched:
                self._refuse_small(self.batch_size)
            self._starts = self._even_starts(len(self._order), self.group.rank)
        self._totals = np.diff(self._starts)
        if source.per_rank:
            self._join_plans()
        self.steps = len(self._totals)
        if not self.steps:
            hint = " Lower train.batch_size, or set train.drop_last=false." if len(self._order) else ""
            raise ConfigError(f"The training set has {len(self._order)} samples, too few for one batch.{hint}")
        if not source.batched:
            self._refuse_small(int(self._totals.min()))

    def _computed_order(self) -> np.ndarray:
        seed = seeds.derive(self.settings.seed, *self._own) if self._own else self.settings.seed
        return seeds.sample_order(len(self.source.dataset), seed, self.cursor.lap, self.train.shuffle)

    def _even_starts(self, length: int, rank: int) -> np.ndarray:
        """Where each batch begins in a rank's order, and where the last one ends."""
        if self.source.batched:
            return np.arange(length + 1)
        mine = seeds.share(self.batch_size, rank, self.group.world_size)
        size = mine.stop - mine.start if self.source.per_rank else self.batch_size
        count = seeds.batch_count(length, size, self.train.drop_last)
        return np.minimum(np.arange(count + 1) * size, length)

    def _join_plans(self) -> None:
        """Each rank has planned its own shares. The lap ends when the first has none left."""
        if self.source.batch_sampler is not None:
            sizes = self.group.exchange("joining the ranks' batches", self._totals)
        else:
            lengths = self.group.exchange("joining the ranks' lengths", len(self._order))
            sizes = [np.diff(self._even_starts(length, rank)) for rank, length in enumerate(lengths)]
        steps = min(map(len, sizes))
        may_be_left_out = 1 if self.train.drop_last else 0
        if max(map(len, sizes)) - steps > may_be_left_out:
            warn(UNEVEN)
        self._starts = self._starts[: steps + 1]
        self._totals = np.sum([each[:steps] for each in sizes], axis=0)

    def _load(self) -> Generator[loader.Loaded, None, None]:
        cursor = self.cursor
        manner = loader.Manner(
            tolerant=self.settings.guards.bad_batches > 0,
            splits=self.splits,
            seeds_own_generators=not cursor.has_first_rules,
            always_seeds_them=bool(self.virtual_workers),
        )
        lap = 0 if loader.stays(self.source) else cursor.lap  # processes that stay keep their seeds, as torch's do
        seed = 0 if cursor.has_first_rules else seeds.derive(self.settings.seed, "processes", lap, self.group.rank)
        return loader.load(self.source, self._requests(cursor.offset), manner, seed=seed, first=cursor.offset)

    def _requests(self, offset: int) -> Iterator[loader.Request]:
        """This rank's indices in each global batch of the lap, from `offset` on."""
        seed = seeds.derive(self.settings.seed, "sample", self.cursor.lap, *self._own)
        takes_all = self.source.per_rank or self.source.batched
        for start, stop in zip(self._starts[offset:-1].tolist(), self._starts[offset + 1 :].tolist(), strict=True):
            mine, sizes = (slice(0, None), ()) if takes_all else self._own_part(stop - start)
            yield loader.Request(self._order[start:stop][mine].tolist(), seed, start + mine.start, sizes)

    def _own_part(self, total: int) -> tuple[slice, tuple[int, ...]]:
        """Where this rank's samples lie in a global batch, and the sizes of its slices, if it has any."""
        if not self.virtual_workers:
            return seeds.share(total, self.group.rank, self.group.world_size), ()
        parts = list(slices.plan(self.virtual_workers, total, self.group).values())
        return slice(parts[0].start, parts[-1].stop), tuple(each.stop - each.start for each in parts)
