"""Decoding the batches of a `runner.Shards` that have reached this rank, here or in its loader processes."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from runner.common.errors import ConfigError
from runner.config.schema import Settings
from runner.data import loader, own_generators
from runner.data.shard_items import Identity, identify
from runner.data.shard_lap import Position
from runner.data.shards import Shards
from runner.data.source import Source
from runner.distributed.group import Group

_PATIENCE_SECONDS = 60.0

Load = Callable[[Iterator[loader.Request]], Generator[loader.Loaded, None, None]]


class Delivery(NamedTuple):
    """This rank's samples of one batch, not yet decoded."""

    request: loader.Request
    total: int  # the samples of all ranks
    after: Position


class Feed:
    """Fetches ahead by a count that all ranks share, so that no collective depends on a rank's own loader."""

    def __init__(self, deliveries: Iterator[Delivery]) -> None:
        self._deliveries = deliveries
        self.ahead: deque[Delivery] = deque()
        self._taken = 0
        self._loaded: Generator[loader.Loaded, None, None] | None = None

    def fill(self, depth: int) -> None:
        self.ahead.extend(itertools.islice(self._deliveries, max(0, depth - len(self.ahead))))

    def take(self, load: Load) -> tuple[Delivery, loader.Loaded]:
        """The first of those ahead. `load` is called whenever decoding has to start."""
        loaded = next(self._loaded, None) if self._loaded else None
        if loaded is None:
            self._loaded = load(self._requests())
            loaded = next(self._loaded)
        self._taken += 1
        return self.ahead.popleft(), loaded

    def pause(self) -> None:
        """What was decoded ahead is dropped. What was read is kept."""
        if self._loaded:
            self._loaded.close()
            self._loaded = None

    def _requests(self) -> Iterator[loader.Request]:
        for number in itertools.count(self._taken):
            if number - self._taken >= len(self.ahead):
                return
            yield self.ahead[number - self._taken].request


def decoded(
    source: Source, requests: Iterator[loader.Request], manner: loader.Manner, *, seed: int, first: int = 0
) -> Generator[loader.Loaded, None, None]:
    """As `loader.load`. The generators that `decode` can reach are seeded for each sample, wherever it runs."""
    decoding = dataclasses.replace(source, dataset=source.dataset.decoder(), stated=False)
    loaded = loader.load(decoding, requests, manner._replace(always_seeds_them=True), seed=seed, first=first)
    with contextlib.closing(loaded):
        # The training code may draw from one of them too, and must find it as it does with loader processes.
        yield from own_generators.drawn_aside(loaded, {} if source.workers else decoding.generators)


def depth_of(source: Source) -> int:
    """How many batches a rank needs at hand: one to use, and those that its loader processes work on."""
    in_processes = source.workers * (getattr(source.loader, "prefetch_factor", None) or 0)
    return 1 + max(1, in_processes)


def patience(settings: Settings) -> float:
    """The seconds after which a read that stands still is named, which must be before the watchdog ends it."""
    hang = settings.guards.hang
    return min(_PATIENCE_SECONDS, hang.seconds / 2) if hang else _PATIENCE_SECONDS


def agree(source: Source, group: Group) -> tuple[Identity, int]:
    """Checks that all ranks have the same items. Returns their identity, and the depth for a `Feed`."""
    shards = source.dataset
    if type(shards).__iter__ is not Shards.__iter__:
        raise ConfigError(
            f"{type(shards).__name__}.__iter__ would not be called, since the runner reads a Shards through its `read` "
            "and `decode`. Do that work in those."
        )
    identity = identify(shards.items)
    ranks = group.exchange("comparing the shards", (identity, shards.shuffle, depth_of(source)))
    first, first_shuffle, _ = ranks[0]
    for rank, (other, shuffle, _) in enumerate(ranks):
        if other != first:
            raise ConfigError(
                f"The {other.length} items of runner.Shards on rank {rank} are not the {first.length} of rank 0, or "
                "not in their order. Give every rank the whole list, sorted. The runner divides it."
            )
        if shuffle != first_shuffle:
            raise ConfigError(f"runner.Shards has shuffle={shuffle} on rank {rank}, and {first_shuffle} on rank 0.")
    return identity, max(depth for _, _, depth in ranks)


def refuse_shares(source: Source) -> None:
    if source.per_rank:
        raise ConfigError(
            "runner.Shards cannot be per_rank, since the runner divides it. Give every rank the whole list of items."
        )
