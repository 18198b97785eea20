"""Global batches from a data set that can only be read from its start."""

import copy
import itertools
import time
from collections.abc import Generator
from typing import Any

from runner.core import order
from runner.core.errors import ConfigError
from runner.core.messages import say, warn
from runner.worker import loading, serial
from runner.worker.feed import Feed, Share
from runner.worker.group import Group
from runner.worker.seeding import seed_cpu

_REPORT_SECONDS = 3.0


def shards_itself(group: Group, first_samples: list[Any]) -> bool:
    """All ranks read with one seed, so streams that begin differently are already divided between them."""
    return (
        len(set(group.exchange("comparing streams", serial.checksum(first_samples)))) > 1
        if group.world_size > 1
        else False
    )


class IterableFeed(Feed):
    """Reads one batch ahead, so that all ranks know together which batch ends the lap."""

    _samples: Generator[Any, None, None] | None = None
    _ahead: tuple[list[Any], int] | None = None

    def take(self) -> Share:
        if self.spent or self._samples is None:
            self._open()
        assert self._ahead
        (samples, total), cursor = self._ahead, self.cursor
        seed_cpu(self.settings.seed, "collate", cursor.lap, cursor.offset, self.group.rank)
        batch = self.source.collate(samples)
        cursor.offset += 1
        self._remember()
        self._ahead = self._read(cursor.offset)
        self.spent = self._ahead is None
        if self.spent:
            self._remember()
            cursor.next_lap()
        return Share(batch, len(samples), total)

    def pause(self) -> None:
        pass

    def close(self) -> None:
        if self._samples is not None:
            self._samples.close()

    def _remember(self) -> None:
        if self.source.stateful:
            self.cursor.state = copy.deepcopy(self.source.dataset.state_dict())

    def _open(self) -> None:
        source, cursor = self.source, self.cursor
        self.close()
        if hasattr(source.dataset, "set_epoch"):  # first, since it may reset the position
            source.dataset.set_epoch(cursor.lap)
        if cursor.state is not None and self._samples is None:
            source.dataset.load_state_dict(copy.deepcopy(cursor.state))
            if not cursor.offset and hasattr(source.dataset, "set_epoch"):  # the state is from the lap before
                source.dataset.set_epoch(cursor.lap)
        self._samples = loading.stream(source, order.derive(self.settings.seed, cursor.lap), self.batch_size)
        self._refuse_small(self.batch_size)
        if not source.stateful:
            warn(
                f"{type(source.dataset).__name__} has no state_dict, so a resume reads it again from its start, and "
                "is exact only if it repeats itself."
            )
            self._replay()
        self._ahead = self._read(cursor.offset)
        if self._ahead is None:
            raise ConfigError(
                f"{type(source.dataset).__name__} ended before batch {cursor.offset + 1} of {self.batch_size} samples "
                f"was full, in lap {cursor.lap}."
            )

    def _replay(self) -> None:
        reported = time.monotonic() - _REPORT_SECONDS
        for offset in range(self.cursor.offset):
            if time.monotonic() - reported >= _REPORT_SECONDS:
                say(f"Replaying the data to where the run was: batch {offset} of {self.cursor.offset}.")
                reported = time.monotonic()
            self._read(offset)
            self.group.pulse.tick()

    def _read(self, offset: int) -> tuple[list[Any], int] | None:
        """This rank's samples and the global batch's size, or None on all ranks when any has run out."""
        assert self._samples is not None
        group, cursor = self.group, self.cursor
        seed_cpu(self.settings.seed, "stream", cursor.lap, offset)
        samples = list(itertools.islice(self._samples, self.batch_size // group.world_size))
        if cursor.sharded is None:
            cursor.sharded = shards_itself(group, samples)
        mine = order.share(self.batch_size, group.rank, group.world_size)
        wanted = mine.stop - mine.start if cursor.sharded else self.batch_size
        samples += itertools.islice(self._samples, wanted - len(samples))
        counts = group.exchange("reading the next batch", len(samples))
        total = sum(counts) if cursor.sharded else min(counts)
        if total < (self.batch_size if self.train.drop_last else group.world_size) or not min(counts):
            if max(counts) and (not self.train.drop_last or max(counts) - min(counts) > 1):
                warn("The ranks end each epoch together, when the first has too few samples. The rest are left out.")
            return None
        return samples if cursor.sharded else samples[order.share(total, group.rank, group.world_size)], total
