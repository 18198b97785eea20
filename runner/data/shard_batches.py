"""The training batches of a `runner.Shards`: its laps, each rank's share, and its place on a resume."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

from runner.common import seeds
from runner.common.clock import Clock
from runner.common.errors import ConfigError
from runner.common.log import say, warn
from runner.config.schema import Settings
from runner.data import batches, contents, forked, loader, shard_feed, shard_forks, slices
from runner.data.batch_source import BatchSource, LocalBatch
from runner.data.cursor import Cursor
from runner.data.forked import ParentData
from runner.data.shard_feed import Delivery, Feed
from runner.data.shard_items import Identity
from runner.data.shard_lap import Lap, Position
from runner.data.shard_samples import Packed
from runner.data.shards import Shards
from runner.data.source import Source
from runner.distributed.group import Group
from runner.introspection.change_detection import Snapshot

_ITEMS = "shard items"  # in the cursor's state: their Identity
_POSITION = "shard position"  # and, inside a lap, the fields of a Position


class ShardBatches(BatchSource):
    """The cursor has the position after the batch that was handed out, whatever has been fetched ahead."""

    def __init__(self, source: Source, cursor: Cursor, settings: Settings, group: Group, clock: Clock) -> None:
        shard_feed.refuse_shares(source)
        super().__init__(source, cursor, settings, group)
        self._clock = clock
        self._lap: Lap | None = None
        self._feed = Feed(iter(()))
        self._items, self._depth = shard_feed.agree(source, group)
        self._is_strict = False  # about an item that is too short for the place in it
        self.read = source.dataset.read
        if not source.batched:
            self._refuse_small(self.batch_size)

    def follow(self, earlier: BatchSource | None) -> None:
        """After `find_place`. Where the epoch before has left this lap open, its items need not be opened again."""
        if not isinstance(earlier, ShardBatches) or not self.cursor.offset:
            return
        if earlier.batch_size == self.batch_size and _mean_the_same(earlier.read, self.read):
            self._lap, self._feed = earlier.hand_over()

    def find_place(self, *, resumes: bool, parent: ParentData | None = None) -> None:
        """`resumes` where the items should be those of the checkpoint. Other items begin a lap of their own."""
        cursor = self.cursor
        saved = Identity(*cursor.state[_ITEMS]) if has_place(cursor) else None
        self._is_strict = resumes and self._clock.offset > 0
        if saved == self._items:
            if parent and parent.reorderings:  # the place is now one in other items, which may be shorter
                self._is_strict = False
            return
        if saved and resumes:
            count = self._items.length
            if self._is_strict and (saved.length, saved.names) == (count, self._items.names):
                say("The items of runner.Shards have moved, or the first has changed. They are taken for the same.")
                return
            change = f"The {count} items of runner.Shards are not the {saved.length} that the run was saved with."
            if self._is_strict and parent:
                raise ConfigError(
                    f"The {count} items of runner.Shards are not the {saved.length} of {parent.title}, which was "
                    f"inside an epoch. {forked.REMEDY}"
                )
            if self._is_strict:
                raise ConfigError(
                    f"{change} This epoch would repeat some samples and miss others. Has the data changed? Put the "
                    "earlier list back, in its order, or start a new run from these weights with init.from."
                )
            say(f"{change} Has the data changed? The run goes on with a new lap through them.")
        if cursor.offset:
            cursor.next_lap()
        cursor.sharded = None
        cursor.state = {_ITEMS: list(self._items)}

    def take(self) -> LocalBatch:
        cursor = self.cursor
        if self._lap is None:
            self._open()
        self._feed.fill(self._depth)
        if not self._feed.ahead and cursor.offset and not self._is_strict:  # another `read` has left too little
            self._end_lap()
            return self.take()
        if not self._feed.ahead:
            raise ConfigError(self._too_few())
        delivery, loaded = self._feed.take(self._load)
        share = self._local(delivery, loaded)
        cursor.offset += 1
        cursor.state = {_ITEMS: list(self._items), _POSITION: delivery.after._asdict()}
        self.spent = not self._feed.ahead
        if self.spent:
            self._end_lap()
        return share

    def state(self) -> Cursor:
        return self.cursor

    def pause(self) -> None:
        self._feed.pause()

    def close(self) -> None:
        lap, _ = self.hand_over()
        if lap:
            lap.close()

    def hand_over(self) -> tuple[Lap | None, Feed]:
        self.pause()
        held = self._lap, self._feed
        self._lap = None
        self._feed = Feed(iter(()))
        return held

    def _end_lap(self) -> None:
        self.close()
        self.cursor.state = {_ITEMS: list(self._items)}
        self.cursor.next_lap()

    def _open(self) -> None:
        cursor = self.cursor
        shards = self.source.dataset
        if cursor.offset:
            position = Position(**cursor.state[_POSITION])
            if not self._is_strict:
                position = position._replace(is_of_another_read=True)
        else:
            position = Position.first(shards, shuffles=self.train.shuffle)
        self._lap = Lap(
            shards,
            position,
            self.group,
            seed=seeds.derive(self.settings.seed, "shards", cursor.lap),
            stride=self.batch_size or 1,
            patience=shard_feed.patience(self.settings),
        )
        deliveries = self._deliveries(self._lap, seeds.derive(self.settings.seed, "sample", cursor.lap))
        self._feed = Feed(_with_spares(deliveries) if self.settings.guards.bad_batches else deliveries)

    def _deliveries(self, lap: Lap, seed: int) -> Iterator[Delivery]:
        while True:
            start = lap.position.samples
            entries = lap.take(self.batch_size or 1)
            if not self._is_a_batch(len(entries)):
                return
            parts = [self._part(len(entries), rank) for rank in range(self.group.world_size)]
            samples: list[Any] = lap.deliver(entries, [rows for rows, _ in parts])
            rows, sizes = parts[self.group.rank]
            yield Delivery(loader.Request(samples, seed, start + rows.start, sizes), len(entries), lap.position)

    def _is_a_batch(self, size: int) -> bool:
        if size == (self.batch_size or 1):
            return True
        if not size or self.train.drop_last:
            return False
        if size < self.group.world_size and not self.virtual_workers:
            warn(
                f"A lap's last batch of {size} cannot give each of {self.group.world_size} workers a sample, so it is "
                "left out. With train.virtual_workers it would be trained on."
            )
            return False
        return True

    def _part(self, total: int, rank: int) -> tuple[slice, tuple[int, ...]]:
        if self.source.batched:
            return slice(0, 1), ()
        return slices.part_of(rank, self.group.world_size, total, self.virtual_workers)

    def _load(self, requests: Iterator[loader.Request]) -> Generator[loader.Loaded, None, None]:
        cursor = self.cursor
        if self.train.epoch_steps:  # what is decoded beyond the epoch would be dropped at its end
            requests = itertools.islice(requests, max(1, self.train.epoch_steps - self._clock.offset))
        manner = loader.Manner(tolerant=self.settings.guards.bad_batches > 0, splits=self.splits)
        return shard_feed.decoded(self.source, requests, manner, seed=self._seed_of_processes(), first=cursor.offset)

    def _local(self, delivery: Delivery, loaded: loader.Loaded) -> LocalBatch:
        if self.source.batched:
            return self._share_of_ready(loaded.batch, [batches.count(loaded.batch)], False, loaded.fault)
        if self.virtual_workers:
            return self._share_of_slices(loaded, delivery.total)
        return self._share(loaded, delivery.total)

    def _too_few(self) -> str:
        assert self._lap
        count = self._lap.position.samples
        if self.cursor.offset:
            return (
                f"runner.Shards has too few samples left for batch {self.cursor.offset + 1} of its lap. Has the data "
                "changed? If not, this short last batch needs the earlier number of workers."
            )
        hint = " Lower train.batch_size, or set train.drop_last=false." if count else " Does `read` yield them?"
        return f"The {self._items.length} items of runner.Shards have {count} samples, too few for one batch.{hint}"


def warn_if_wrapped(source: Source) -> None:
    """For a stream of another kind."""
    if any(isinstance(part.value, Shards) for part in contents.parts(source.dataset)):
        warn(
            f"{source.name} iterates a runner.Shards itself, so nothing is shuffled, every rank decodes every sample, "
            "and a resume reads the lap again. Give the Shards to the runner, and do that work in `read` or `decode`."
        )


def has_place(cursor: Cursor) -> bool:
    """Whether the cursor was last moved through a Shards."""
    return isinstance(cursor.state, dict) and _ITEMS in cursor.state


def leave(cursor: Cursor) -> None:
    """Data of another kind follows, to which a place in the shards means nothing."""
    if has_place(cursor):
        cursor.state = None
        if cursor.offset:
            cursor.next_lap()


def _mean_the_same(read: object, other: object) -> bool:
    """A lambda or a partial may be made anew in each epoch."""
    if read == other:
        return True
    with shard_forks.standing_still():
        return Snapshot(read).change(other) is None


def _with_spares(deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
    """Each batch gets a sample of the lap's first, of the batch before and of the batch after."""
    earlier: tuple[Packed, ...] = ()
    for delivery, following in itertools.pairwise(itertools.chain(deliveries, [None])):
        assert delivery
        samples: list[Any] = delivery.request.indices
        later: list[Any] = following.request.indices[-1:] if following else []
        spares = (*earlier, *later)
        request = delivery.request._replace(indices=[each._replace(spares=spares) for each in samples])
        yield delivery._replace(request=request)
        earlier = (*earlier[:1], samples[0])
