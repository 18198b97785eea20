"""The order of one lap through a `runner.Shards`, and which rank reads what. Stored runs depend on this order.

The lap's items are dealt out to lanes, and each lane is read by one rank. The lap comes in blocks. With `shuffle`,
a block has an equal part from each lane that has not ended, and is permuted. The number of lanes then depends only
on the data. Without it the items follow one another, and there is a lane for each rank.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from runner.common import seeds
from runner.data.shard_lane import Lane, watching_generators
from runner.data.shard_samples import Packed
from runner.data.shards import Shards
from runner.distributed.delivery import deliver
from runner.distributed.group import Group

_FEWEST_LANES = 8
_MOST_WANTED_LANES = 64
_SAMPLES_FOR_A_LANE = 1024
_CLOSING_SECONDS = 1.0

Start = tuple[int, int]  # an item's place in the lap, and a sample's in that item
Entry = Packed | int  # a sample, or the other rank that holds it


class Position(NamedTuple):
    """A place in a lap, which is the same on all ranks and at any worker count. Checkpoints store its fields."""

    shuffles_items: bool
    mixed: int  # the size of a block, or 0 where samples are not mixed
    starts: list[Start | None]  # of each lane as the block began, or None after its end. Unmixed, there is one.
    block: int = 0
    skip: int = 0  # the samples of the block that are used
    samples: int = 0  # and those of the lap
    is_of_another_read: bool = False  # `starts` may be, as after an exploit, and so lie beyond an item's end

    @classmethod
    def first(cls, shards: Shards, *, shuffles: bool) -> "Position":
        mixed = shards.shuffle if shuffles and shards.shuffle > 1 else 0
        return cls(shuffles, mixed, [(lane, 0) for lane in range(_lanes_for(len(shards.items), mixed))])


def _lanes_for(items: int, mixed: int) -> int:
    """The count among which the items divide most evenly, so that no few lanes have the lap's end to themselves."""
    wanted = min(max(_FEWEST_LANES, mixed // _SAMPLES_FOR_A_LANE), _MOST_WANTED_LANES)
    most = min(2 * wanted, items, mixed or 1)
    return max(range(min(wanted, most), most + 1), key=lambda lanes: ((items - 1) % lanes + 1) / lanes)


class _Run(NamedTuple):
    """Samples that follow one another in an item."""

    item: int
    first: int
    length: int


class Lap:
    """All ranks call it together, unless each is to read the whole `alone`."""

    def __init__(
        self,
        shards: Shards,
        position: Position,
        group: Group,
        *,
        seed: int,
        stride: int,
        patience: float,
        alone: bool = False,
    ) -> None:
        """`stride` is the size of an unmixed block. A read that stands still is named after `patience` seconds."""
        self._read = shards.read
        self._group = group
        self._seed = seed
        self._stride = stride
        self._patience = patience
        self._rank = 0 if alone else group.rank
        self._ranks = 1 if alone else group.world_size
        self._block = position  # where the block under way began
        self._after = position  # and where the next begins
        self._entries: deque[Entry] = deque()
        self._has_begun = False
        self._used = 0  # of the block
        self._samples = position.samples
        starts = position.starts if position.mixed else _starts_in_turns(position.starts[0], self._ranks)
        self._readers = [lane * self._ranks // len(starts) for lane in range(len(starts))]
        count = len(shards.items)
        order = seeds.permutation(count, seed, "items") if position.shuffles_items else range(count)
        self._lanes: dict[int, Lane] = {}
        for lane, start in enumerate(starts):
            if start is not None and self._readers[lane] == self._rank:
                places = range(start[0], count, len(starts))
                items = _items(shards.items, order, places)
                self._lanes[lane] = Lane(shards.read, items, skip=start[1], lenient=position.is_of_another_read)

    @property
    def position(self) -> Position:
        """Of the next sample."""
        if self._entries:
            return self._block._replace(skip=self._used, samples=self._samples)
        return self._after._replace(samples=self._samples)

    def take(self, count: int) -> list[Entry]:
        """The next samples, which are fewer only at the lap's end."""
        taken: list[Entry] = []
        while len(taken) < count and (self._entries or any(self._after.starts)):
            if not self._entries:
                self._begin_block()
            taken += self._use(count - len(taken))
        self._samples += len(taken)
        return taken

    def deliver(self, entries: list[Entry], parts: list[slice]) -> list[Packed]:
        """Each rank gets its own of the `parts`."""
        if self._ranks == 1:
            return _held(entries[parts[0]])
        received = deliver(self._group, "passing on samples", [_held(entries[part]) for part in parts])
        senders = [iter(each) for each in received]
        return [next(senders[each]) if isinstance(each, int) else each for each in entries[parts[self._rank]]]

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        for lane in self._lanes.values():
            lane.close()
        for lane in self._lanes.values():
            lane.join(deadline)

    def _use(self, most: int) -> list[Entry]:
        used = [self._entries.popleft() for _ in range(min(most, len(self._entries)))]
        self._used += len(used)
        return used

    def _begin_block(self) -> None:
        block = self._after
        entries, starts = self._mixed_block(block) if block.mixed else self._plain_block()
        self._block = block
        self._after = block._replace(starts=starts, block=block.block + 1, skip=max(0, block.skip - len(entries)))
        self._entries = deque(entries)
        self._used = 0
        self._use(block.skip)

    def _mixed_block(self, block: Position) -> tuple[list[Entry], list[Start | None]]:
        live = sum(start is not None for start in block.starts)
        part = -(-block.mixed // live)
        coming = self._look(part + 1, room=part + 1)
        entries: list[Entry] = []
        starts: list[Start | None] = []
        for lane in range(len(block.starts)):
            runs, start = _first(coming.get(lane, []), part)
            entries += self._from_lane(lane, sum(run.length for run in runs))
            starts.append(start)
        order = seeds.permutation(len(entries), self._seed, "block", block.block)
        return [entries[at] for at in order.tolist()], starts

    def _plain_block(self) -> tuple[list[Entry], list[Start | None]]:
        """Any lane might hold the whole block, so each shows that much."""
        coming = self._look(self._stride + 1, room=2 * self._stride + 1)
        runs, start = _first(sorted(itertools.chain(*coming.values())), self._stride)
        entries = [each for run in runs for each in self._from_lane(run.item % self._ranks, run.length)]
        return entries, [start]

    def _look(self, count: int, room: int) -> dict[int, list[_Run]]:
        """What the next `count` samples of every lane are."""
        tick = self._group.heartbeat.tick
        with contextlib.nullcontext() if self._has_begun else watching_generators(self._read):
            for lane in self._lanes.values():
                lane.allow(room)
            own = {number: _runs(lane.peek(count, tick, self._patience)) for number, lane in self._lanes.items()}
        self._has_begun = True
        ranks = self._group.exchange("reading the shards", own) if self._ranks > 1 else [own]
        return {number: [_Run(*run) for run in runs] for each in ranks for number, runs in each.items()}

    def _from_lane(self, lane: int, count: int) -> list[Entry]:
        if lane in self._lanes:
            return list(self._lanes[lane].take(count))
        return [self._readers[lane]] * count


def _items(items: list[Any], order: Any, places: range) -> Iterator[tuple[int, Any]]:
    for place in places:
        yield place, items[order[place]]


def _starts_in_turns(start: Start | None, lanes: int) -> list[Start | None]:
    """Lane k has the items whose place leaves k when it is divided by the number of lanes."""
    if start is None:
        return [None] * lanes
    item, number = start
    places = [item + (lane - item) % lanes for lane in range(lanes)]
    return [(place, number if place == item else 0) for place in places]


def _runs(samples: list[Packed]) -> list[tuple[int, int, int]]:
    """As plain tuples, which make a shorter message."""
    runs = []
    for item, group in itertools.groupby(samples, key=lambda each: each.item):
        of_item = list(group)
        runs.append((item, of_item[0].number, len(of_item)))
    return runs


def _first(runs: list[_Run], count: int) -> tuple[list[_Run], Start | None]:
    """The first `count` samples, and where the one after them is, if there is one."""
    taken: list[_Run] = []
    for run in runs:
        if run.length > count:
            return [*taken, run._replace(length=count)], (run.item, run.first + count)
        taken.append(run)
        count -= run.length
    return taken, None


def _held(entries: list[Entry]) -> list[Packed]:
    return [each for each in entries if not isinstance(each, int)]
