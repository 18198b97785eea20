"""The batches of a `runner.Shards` that is a validation or test set: in order, and the same at any worker count."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from runner.config.schema import Settings
from runner.data import loader, shard_feed
from runner.data.shard_feed import Delivery, Feed
from runner.data.shard_lap import Lap, Position
from runner.data.source import Source
from runner.distributed.group import Group


class ShardScoring:
    """One pass. If it is `divided` the ranks take the batches in turns, and otherwise each reads them all."""

    def __init__(
        self,
        source: Source,
        settings: Settings,
        group: Group,
        *,
        batch_size: int,
        seed: int,
        limit: int | None,
        divided: bool,
        start: Position | None = None,
    ) -> None:
        """`limit` counts the batches of all ranks. `start` lies between two batches."""
        self.position = start or Position.first(source.dataset, shuffles=False)  # after the latest batch's turn
        self._source = source
        self._batch_size = batch_size
        self._seed = seed
        self._limit = limit
        self._rank = group.rank if divided else 0
        self._ranks = group.world_size if divided else 1
        self._depth = shard_feed.agree(source, group)[1] if divided else shard_feed.depth_of(source)
        self._lap = Lap(
            source.dataset,
            self.position,
            group,
            seed=0,
            stride=batch_size * self._ranks,
            patience=shard_feed.patience(settings),
            alone=not divided,
        )
        self._feed = Feed(self._deliveries())

    def has_idle_ranks(self) -> bool:
        """Whether there are fewer batches than ranks."""
        self._feed.fill(self._depth)
        return self._lap.position.samples <= self._batch_size * (self._ranks - 1) and self._ranks > 1

    def __iter__(self) -> Iterator[tuple[int, loader.Loaded]]:
        """This rank's batches, each with its place in the whole set."""
        load = functools.partial(shard_feed.decoded, self._source, manner=loader.Manner(), seed=self._seed)
        self._feed.fill(self._depth)
        while self._feed.ahead:
            delivery, loaded = self._feed.take(load)
            self.position = delivery.after
            yield delivery.request.position // self._batch_size, loaded
            self._feed.fill(self._depth)

    def close(self) -> None:
        self._feed.pause()
        self._lap.close()

    def _deliveries(self) -> Iterator[Delivery]:
        """A turn has a batch for each rank. Only the last can leave a rank without one, and no collective follows."""
        size = self._batch_size
        ranks = self._ranks
        parts = [slice(rank * size, (rank + 1) * size) for rank in range(ranks)]
        for first in itertools.count(self._lap.position.samples // size, ranks):
            batches = ranks if self._limit is None else min(ranks, self._limit - first)
            entries = self._lap.take(size * batches)
            samples: list[Any] = self._lap.deliver(entries, parts) if entries else []
            if samples:
                request = loader.Request(samples, self._seed, (first + self._rank) * size)
                yield Delivery(request, len(entries), self._lap.position)
            if len(entries) < size * ranks:
                return
