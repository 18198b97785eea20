"""The batches of a set to predict on: in the data's order, the same at any worker count, and from any batch on."""

import contextlib
import itertools
import json
import math
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from runner.common.errors import ConfigError
from runner.data import contents, division, loader, ray_batches, shard_items
from runner.data.held_out import HeldOut
from runner.data.loader import Loaded
from runner.data.scoring import Batches
from runner.data.shard_lap import Position
from runner.data.shard_scoring import ShardScoring
from runner.data.shards import Shards
from runner.device.rng import seed_cpu
from runner.records.predictions import START_AGAIN

_ONE_WORKER = "Predict on one worker, or give every rank the whole set, which the runner divides."


class Share(NamedTuple):
    """This rank's batch of one round, in which each rank has one."""

    number: int
    loaded: Loaded
    mark: Any  # plain data, with which to go on after this round
    indices: list[int] | None = None


Shares = Generator[Share, None, None]


class InOrder:
    """If it is `divided` the ranks take the batches in turns, and otherwise each has them all."""

    def __init__(self, held_out: HeldOut, batch_size: int, seed: int, *, divided: bool) -> None:
        self._held_out = held_out
        self._source = source = held_out.source
        self._group = group = held_out.training.group
        self._batch_size = 1 if source.batched else batch_size
        self.seed = seed
        self.is_batched = source.batched
        self._rank = group.rank if divided else 0
        self._ranks = group.world_size if divided else 1
        self.is_divided = self._ranks > 1
        if group.world_size > 1 and (source.per_rank or held_out.pipeline):
            kind = "per-rank data" if source.per_rank else "Ray Data"
            raise ConfigError(f"The batches of {kind} would depend on the number of workers. {_ONE_WORKER}")
        self._plan: list[list[int]] | None = None  # of the user's sampler
        self.length: int | None = None
        self.checksum = 0  # of what has been read of a stream, which the ranks compare before its rows are stored
        if source.iterable:
            return
        if evidence := division.indexed_difference(source, group):
            raise self._unlike(f"differs between ranks: {evidence}")
        if source.samplers:
            self._plan = Batches(held_out, batch_size, seed, divide=False).plan or []
            self.length = len(self._plan)
            drawn = zlib.crc32(json.dumps(self._plan).encode())
            if len(set(group.exchange("comparing the samplers to predict with", drawn))) > 1:
                raise self._unlike("has a sampler that draws other indices on each rank")
        else:
            self.length = math.ceil(len(source.dataset) / self._batch_size)

    def compare(self, checksums: Sequence[int]) -> None:
        """Every rank's `checksum`, after the same round."""
        if len(set(checksums)) > 1:
            raise self._unlike("yields other samples on each rank")

    def shares(self, first: int, mark: Any, limit: int | None) -> Shares:
        """From batch `first` on. Each rank has one in a round. In the last, some may have none."""
        with self._held_out.from_its_beginning():
            if self.length is not None:
                yield from self._indexed(first, mark, self.length if limit is None else min(limit, self.length))
            elif isinstance(self._source.dataset, Shards):
                yield from self._shards(first, mark, limit)
            else:
                yield from self._stream(first, mark, limit)

    def _indexed(self, first: int, mark: Any, end: int) -> Shares:
        source = self._source
        size = len(source.dataset)
        if first and mark != [size, self._batch_size]:
            raise self._changed("has another length or batch size")
        numbers = range(first + self._rank, end, self._ranks)
        starts = list(itertools.accumulate(map(len, self._plan or ()), initial=0))

        def request(number: int) -> loader.Request:
            if self._plan is not None:
                return loader.Request(self._plan[number], self.seed, starts[number])
            start = number * self._batch_size
            return loader.Request(list(range(start, min(size, start + self._batch_size))), self.seed, start)

        # A set's own generators would otherwise go on from whichever batch this rank read last.
        manner = loader.Manner(always_seeds_them=True)
        with contextlib.closing(loader.load(source, map(request, numbers), manner, seed=self.seed)) as batches:
            for number, loaded in zip(numbers, batches, strict=False):
                yield Share(number, loaded, [size, self._batch_size], request(number).indices)

    def _shards(self, first: int, mark: Any, limit: int | None) -> Shares:
        shards = self._source.dataset
        identity = shard_items.identify(shards.items)
        items = [identity.length, identity.names, self._batch_size]
        position = Position.first(shards, shuffles=False)
        if first:
            if not isinstance(mark, dict) or mark["items"] != items:
                raise self._changed("has other items or another batch size")
            start = tuple(mark["start"]) if mark["start"] else None
            position = position._replace(starts=[start], skip=mark["skip"], samples=first * self._batch_size)
        options: dict[str, Any] = {"batch_size": self._batch_size, "seed": self.seed, "limit": limit}
        settings = self._held_out.training.settings
        scoring = ShardScoring(self._source, settings, self._group, divided=self.is_divided, start=position, **options)
        with contextlib.closing(scoring):
            for number, loaded in scoring:
                after = scoring.position
                yield Share(number, loaded, {"items": items, "start": after.starts[0], "skip": after.skip})

    def _stream(self, first: int, mark: Any, limit: int | None) -> Shares:
        """Every rank reads all of it, and a resume reads it again. A checksum shows that they saw the same."""
        with contextlib.closing(self._chunks()) as read:
            chunks = itertools.islice(read, limit)
            self.checksum = _checksum(itertools.islice(chunks, first), 0)
            if first and self.checksum != mark:
                raise self._changed("yields other samples, or another order,")
            for number in itertools.count(first + self._rank, self._ranks):
                round_ = list(itertools.islice(chunks, self._ranks))
                self.checksum = _checksum(iter(round_), self.checksum)
                if not self.is_divided:  # the forward pass may wait for a rank whose stream has ended
                    self.compare(self._group.exchange("comparing the streams to predict on", self.checksum))
                if self._rank >= len(round_):
                    return
                yield Share(number, self._collated(round_[self._rank], number), self.checksum)

    def _chunks(self) -> Generator[list[Any] | Loaded, None, None]:
        if pipeline := self._held_out.pipeline:
            yield from ray_batches.to_score(pipeline, self._batch_size, self.seed)
            return
        with contextlib.closing(loader.stream(self._source, self.seed, self._batch_size)) as samples:
            for number in itertools.count():
                seed_cpu(self.seed, "stream", number)
                chunk = list(itertools.islice(samples, self._batch_size))
                if not chunk:
                    return
                self._group.heartbeat.tick()
                yield chunk

    def _collated(self, chunk: list[Any] | Loaded, number: int) -> Loaded:
        if isinstance(chunk, Loaded):
            return chunk
        seed_cpu(self.seed, "collate", number)
        return Loaded(self._source.collate(chunk), len(chunk))

    def _unlike(self, how: str) -> ConfigError:
        return ConfigError(f"{self._source.name} {how}. Rows would be missing. {_ONE_WORKER}")

    def _changed(self, how: str) -> ConfigError:
        return ConfigError(f"{self._source.name} {how} than when these predictions began. {START_AGAIN}")


def _checksum(chunks: Iterator[list[Any] | Loaded], crc: int) -> int:
    """Of each batch's size and last sample."""
    for chunk in chunks:
        crc = contents.fingerprint(chunk.batch if isinstance(chunk, Loaded) else [len(chunk), chunk[-1]], crc)
    return crc
