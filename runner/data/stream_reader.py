"""Reading a stream one global batch at a time, and finding out meanwhile how it is divided among the ranks."""

import copy
import dataclasses
import itertools
from collections.abc import Generator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from runner.common import seeds
from runner.common.log import say_once, warn
from runner.config.schema import Settings
from runner.data import batches, contents, division, loader, private
from runner.data.batch_source import UNEVEN
from runner.data.cursor import Cursor
from runner.data.division import Verdict
from runner.data.source import Source
from runner.data.stream_processes import Position, StatefulProcesses
from runner.device.rng import seed_cpu
from runner.distributed.group import Group

# Ranks that are taken to read the same compare the first batches of their first lap, and then a few.
_ALWAYS_COMPARED = 64
_THEN_EVERY = 16
_MOST_LEFT_OUT = 64  # short ready batches in a row. With more, all may be short.


class Ahead(NamedTuple):
    """What has been read for one global batch."""

    items: list[Any]  # all that this rank read: samples, or one ready batch
    counts: list[int]  # the samples that each rank read


class StreamReader:
    """All ranks call it together. It notes in the cursor how the stream is divided, and never moves the cursor."""

    def __init__(self, source: Source, cursor: Cursor, settings: Settings, group: Group) -> None:
        self.source = source
        self.cursor = cursor
        self.settings = settings
        self.group = group
        self._samples: Generator[Any, None, None] | None = None
        self._processes: StatefulProcesses | None = None
        self._overlap: division.Overlap | None = None
        self._follows_main = False  # ranks that have the whole in different orders all train on rank 0's
        self._has_lapped = False
        self._description = 0

    @property
    def has_started(self) -> bool:
        return self._samples is not None

    def adopt(self, source: Source, settings: Settings) -> None:
        """Another loader's options for the same stream. Loader processes that have started stay as they are."""
        self.source = source
        self.settings = settings

    def examine(self) -> None:
        """Before a lap is read, since reading may leave traces that differ between ranks."""
        source = self.source
        cursor = self.cursor
        if source.stated:
            cursor.sharded = source.per_rank
            if source.per_rank and self.group.world_size > 1 and cursor.own_seeds is None:
                cursor.own_seeds = division.may_have_own_seeds(source, self.group)
                self._overlap = None if cursor.own_seeds else division.Overlap(source, self.group)
        elif cursor.sharded is None and self.group.world_size > 1:
            self._description = contents.description(source.dataset)
            division.check_shuffle_seeds(source, self.group)

    def start(self, position: Position | None = None) -> None:
        """Iterate the data set anew. `position` is for one whose state is in its loader processes."""
        self.close()
        cursor = self.cursor
        source = self.source
        if cursor.processes not in (None, source.workers):
            options = DataLoader(source.dataset) if source.loader is None else source.loader
            source = dataclasses.replace(source, loader=options, workers=cursor.processes or 0)
        seed = seeds.derive(self.settings.seed, cursor.lap, *self._own())
        size = cursor.size_at(0) or 1  # the processes take turns with so many samples, all through the lap
        if position:
            self._processes = StatefulProcesses(source, position, seed=seed, size=size, lap=cursor.lap)
            self._samples = self._processes.samples()
        else:
            self._processes = None
            self._samples = loader.stream(source, seed, size, lap=0 if cursor.has_first_rules else cursor.lap)
            if source.stateful and cursor.offset:
                self._samples = private.using_states_once(source.dataset, self._samples)

    def state(self) -> Any:
        """Of a stream that has one, after what has been read."""
        return self._processes.position() if self._processes else copy.deepcopy(self.source.dataset.state_dict())

    def fingerprint(self, ahead: Ahead) -> int:
        """Of what comes next, where `ahead` is the last that was read."""
        crc = contents.fingerprint(ahead.items)
        return contents.fingerprint(self._processes.upcoming(), crc) if self._processes else crc

    def end_lap(self) -> None:
        self._has_lapped = True

    def close(self) -> None:
        if self._samples is not None:
            self._samples.close()

    def read(self, offset: int) -> Ahead | None:
        """None on all ranks when any has run out."""
        for _ in range(_MOST_LEFT_OUT):
            ahead = self._read(offset)
            if ahead is None or not self._is_too_short(ahead):
                break
            warn(
                f"{self.source.name} has ready batches with fewer samples than there are workers. They are left out. "
                "Make the stream drop its short batches, or yield samples."
            )
        return ahead

    def _is_too_short(self, ahead: Ahead) -> bool:
        """As the last batch of a shard or of a loader process may be."""
        is_cut = self.source.batched and not self.cursor.sharded and not self.settings.train.virtual_workers
        return is_cut and ahead.counts[0] < self.group.world_size

    def _read(self, offset: int) -> Ahead | None:
        source = self.source
        group = self.group
        cursor = self.cursor
        items = self._read_items(offset)
        count = len(items)
        if source.batched and items:
            items = [source.collate(items)]
            count = batches.count(items[0])
        ranks = group.exchange("reading the next batch", (count, self._mark(items, offset)))
        counts = [count for count, _ in ranks]
        if not cursor.sharded and len(set(ranks)) > 1:
            if source.stated:
                say_once(f"{source.name} comes in another order on each rank, so all ranks train on rank 0's.")
                self._follows_main = True
            else:
                division.warn_of_parting(source)
        if self._follows_main:
            items = group.from_main("sharing a batch", items)
            counts = counts[:1]
        total = sum(counts) if cursor.sharded else min(counts)
        ended = total < self._smallest_batch(offset) or not min(counts)
        if ended and max(counts) and (not self.settings.train.drop_last or max(counts) - min(counts) > 1):
            warn(UNEVEN)
        self._watch(items, offset, ended)
        return None if ended else Ahead(items, counts)

    def _smallest_batch(self, offset: int) -> int:
        if self.source.batched:
            return 1
        if self.settings.train.drop_last:
            return self.cursor.size_at(offset)
        return 1 if self.settings.train.virtual_workers else self.group.world_size

    def _read_items(self, offset: int) -> list[Any]:
        assert self._samples is not None
        group = self.group
        cursor = self.cursor
        seed_cpu(self.settings.seed, "stream", cursor.lap, offset, *self._own())
        size = cursor.size_at(offset)
        # No rank needs fewer, however the stream turns out to be divided.
        fewest = 1 if self.source.batched else size // group.world_size
        items = list(itertools.islice(self._samples, fewest))
        if cursor.sharded is None:
            self._decide(items)
        if self.source.batched:
            return items
        mine = seeds.share(size, group.rank, group.world_size)
        wanted = mine.stop - mine.start if cursor.sharded else size
        return items + list(itertools.islice(self._samples, wanted - len(items)))

    def _decide(self, first_items: list[Any]) -> None:
        source = self.source
        cursor = self.cursor
        verdict = Verdict.WHOLE
        if self.group.world_size > 1:
            verdict = division.judge(source, self.group, first_items, self._description)
        cursor.sharded = verdict is not Verdict.WHOLE
        if verdict is Verdict.DOUBT:
            division.warn_of_doubt(source)
        elif verdict is Verdict.SHARES:
            self._overlap = division.Overlap(source, self.group)

    def _mark(self, items: list[Any], offset: int) -> int | None:
        """What ranks that read the same stream have in common."""
        if self.cursor.sharded or self.group.world_size == 1 or self._follows_main:
            return None
        compared_whole = 1 if self._has_lapped else _ALWAYS_COMPARED
        if offset < compared_whole:
            return contents.fingerprint(items)
        return contents.fingerprint(items[-1:]) if offset % _THEN_EVERY == 0 else None

    def _watch(self, items: list[Any], offset: int, ended: bool) -> None:
        if self._overlap:
            self._overlap.add(items)
            if ended or (offset + 1).bit_count() == 1:  # after 1, 2, 4 batches and so on
                self._overlap.check()
            if ended or self._overlap.full:
                self._overlap = None

    def _own(self) -> tuple[int, ...]:
        """A further part of each seed."""
        return (self.group.rank,) if self.cursor.own_seeds else ()
