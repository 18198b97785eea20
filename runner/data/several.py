"""Several training loaders, of which each step takes a batch, in the modes of Lightning's CombinedLoader.

Each loader is read as it would be alone, with a cursor and seeds of its own. A lap of them all is one pass of the
CombinedLoader, and begins a new lap of each.
"""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

from runner.common import seeds
from runner.common.copies import copy_with
from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.config.schema import Settings
from runner.data import batches
from runner.data.batch_source import BatchSource, LocalBatch, length_of
from runner.data.cursor import PRESENT_RULES, Cursor
from runner.data.orders import Orders
from runner.data.source import Source
from runner.data.training_data import TrainingData
from runner.distributed.group import Group


@dataclasses.dataclass(frozen=True)
class Several:
    """`pack` puts one batch of each loader into the lists and dicts that the loaders came in. `unpack` undoes it."""

    loaders: list[Any]
    mode: Literal["min_size", "max_size_cycle", "max_size"]
    pack: Callable[[list[Any]], Any]
    unpack: Callable[[Any], list[Any]]


def settings_of(source: Source, number: int, settings: Settings, group: Group) -> Settings:
    """Those of a run that has only this loader. They leave its batch size, order and last batch to the loader."""
    _refuse_settings(settings)
    _check_sizes(source, number, group)
    # `dataclasses.replace` would check the settings again, as if they were still a config's text.
    train = copy_with(
        settings.train,
        epoch_steps=None,
        shuffle=settings.train.shuffle and not source.asks_for_its_order,
        drop_last=source.drops_last,
    )
    return copy_with(settings, train=train, seed=seeds.derive(settings.seed, "loader", number))


def _refuse_settings(settings: Settings) -> None:
    if settings.train.batch_size:
        raise ConfigError(
            "train.batch_size cannot be set with several training loaders. Each loader's own batch_size is its global "
            "batch."
        )
    if settings.train.virtual_workers:
        raise ConfigError(
            "train.virtual_workers cannot be used with several training loaders, whose batches may differ in size, so "
            "that a slice has no one weight. Leave it unset, or join the data sets with StackDataset."
        )


def _check_sizes(source: Source, number: int, group: Group) -> None:
    if source.batched or source.batch_sampler is not None:
        return
    name = f"Training loader {number} ({source.name})"
    size = source.batch_size
    if not size:
        raise ConfigError(f"{name} has no batch size. Among several, each must be a DataLoader or yield ready batches.")
    too_few = f"cannot give each of {group.world_size} workers a sample"
    if size < group.smallest_batch:
        raise ConfigError(f"{name} has a batch of {size}, which {too_few}. Raise its batch_size, or use fewer workers.")
    if source.iterable or source.per_rank or source.drops_last:
        return
    last = (length_of(source.dataset if source.sampler is None else source.sampler) or 0) % size
    if 0 < last < group.smallest_batch:
        raise ConfigError(f"{name} ends with a batch of {last}, which {too_few}. Give it drop_last=True.")


class _Member(TrainingData):
    """One of the loaders. Its laps end with their common lap, or earlier."""

    def __init__(self, whole: TrainingData, number: int) -> None:
        super().__init__(whole.config, whole.group, whole.clock, whole.kept, whole.residence, whole.options)
        self._run_settings = whole.settings
        self._number = number

    def connect(self, data: Any) -> int | None:
        settings = settings_of(Source.of(data), self._number, self._run_settings, self.group)
        if settings != self.settings:
            self.settings = settings
            self.config = dataclasses.replace(self.config, settings=settings)
            self._orders = Orders(settings, self.group, self.options.store, self.options.inherited)
        return super().connect(data)

    def end_lap(self) -> None:
        if self.cursor.offset:
            self.end_epoch()

    def _source_of(self, data: Any) -> Source:
        return dataclasses.replace(super()._source_of(data), is_one_of_several=True)

    def _epoch_steps(self, batches: BatchSource) -> int | None:
        """Those of its own lap, since the clock counts them all together."""
        return batches.steps


class _SeveralBatches(BatchSource):
    def __init__(self, several: Several, members: list[_Member], whole: TrainingData) -> None:
        super().__init__(Source(several.loaders, batched=True), whole.cursor, whole.settings, whole.group)
        self._several = several
        self._members = members
        self._connect()

    def take(self) -> LocalBatch:
        cursor = self.cursor
        if self.spent:  # under train.epoch_steps
            self.end_laps()
            cursor.next_lap()
            self._connect()
        shares = [self._take_from(number) for number in range(len(self._members))]
        cursor.offset += 1
        cursor.sharded = any(each.cursor.sharded for each in self._members)
        self.spent = self._has_run_out()
        return self._joined(shares)

    def state(self) -> Cursor:
        self.cursor.loaders = [each.saved_cursor() for each in self._members]
        return self.cursor

    def pause(self) -> None:
        for each in self._members:
            each.pause()

    def close(self) -> None:
        for each in self._members:
            each.close()

    def abandon(self) -> None:
        """Each loader has left its own lap, in `end_laps`."""

    def end_laps(self) -> None:
        for each in self._members:
            each.end_lap()
        self.cursor.ended = []

    def _connect(self) -> None:
        lengths = [each.connect(loader) for each, loader in zip(self._members, self._several.loaders, strict=True)]
        known = [each for each in lengths if each is not None]
        choose = min if self._several.mode == "min_size" else max
        self.steps = choose(known) if len(known) == len(lengths) else None
        self.spent = self._has_run_out()

    def _has_run_out(self) -> bool:
        needed = 1 if self._several.mode == "min_size" else len(self._members)
        return len(self.cursor.ended) >= needed

    def _take_from(self, number: int) -> LocalBatch | None:
        has_ended = number in self.cursor.ended
        if has_ended and self._several.mode == "max_size":
            return None
        member = self._members[number]
        share = member.take()
        assert member.batches
        if member.batches.spent and not has_ended:
            self.cursor.ended = [*self.cursor.ended, number]
        return share

    def _joined(self, shares: list[LocalBatch | None]) -> LocalBatch:
        """The first loader's samples weigh the step, as they weigh a logged mean in a stock Trainer."""
        present = [each for each in shares if each is not None]
        if len({Fraction(each.size, each.total) for each in present}) > 1:
            warn(
                "The workers do not have the same part of every loader's batch. Their gradients are weighted by the "
                "first loader's samples, so the others' samples count unequally. Give each loader drop_last=True, and "
                f"a batch size that is a multiple of {self.group.world_size}."
            )
        batch = self._several.pack([None if each is None else each.batch for each in shares])
        fault = next((each.fault for each in present if each.fault), None)
        pieces = [
            None if share is None else batches.Piece(share.size, member.is_stacked, share.layout)
            for share, member in zip(shares, self._members, strict=True)
        ]
        layout = batches.OfSeveral(pieces, self._several.pack, self._several.unpack)
        return LocalBatch(batch, present[0].size, present[0].total, fault, layout)


class OneOrSeveral(TrainingData):
    """Training data that may also be `Several`. It then tells each loader of the epochs."""

    _members: tuple[_Member, ...] = ()

    def note_set_up_data(self, data: Any, *, outlives_epochs: bool = True) -> None:
        if not isinstance(data, Several):
            super().note_set_up_data(data, outlives_epochs=outlives_epochs)
            return
        self._make_members(len(data.loaders))
        for member, loader in zip(self._members, data.loaders, strict=True):
            member.note_set_up_data(loader, outlives_epochs=outlives_epochs)

    def end_set_up(self) -> None:
        super().end_set_up()
        for each in self._members:
            each.end_set_up()

    def begin_epoch(self) -> None:
        super().begin_epoch()
        for each in self._members:
            each.begin_epoch()

    def connect(self, data: Any) -> int | None:
        if not isinstance(data, Several):
            self._make_members(0)
            return super().connect(data)
        self._make_members(len(data.loaders))
        if not isinstance(self.batches, _SeveralBatches):
            self.close()
        self.cursor.rules = self.cursor.rules or PRESENT_RULES
        self.batches = _SeveralBatches(data, list(self._members), self)
        self.batch_size = 0
        return self._epoch_steps(self.batches)

    def end_epoch(self) -> None:
        if isinstance(self.batches, _SeveralBatches) and not self.settings.train.epoch_steps:
            self.batches.end_laps()
        super().end_epoch()

    def _make_members(self, count: int) -> None:
        cursor = self.cursor
        before = len(self._members or cursor.loaders)
        if count != before:
            parent = self.options.parent
            if cursor.offset and parent and parent.is_stock:
                raise ConfigError(
                    f"{parent.title} was saved inside an epoch, where it has no place in each of {count} training "
                    "loaders. Use a checkpoint from the end of an epoch."
                )
            if cursor.offset and self.options.trains:
                raise ConfigError(
                    f"This lap of the data began with {before or 1} training loaders, and now has {count or 1}. Put "
                    "the earlier ones back, or start a new run from these weights with init.from."
                )
            self.close()
            self._members = ()
            cursor.restart_lap()
            cursor.loaders = []
        if not self._members:
            self._members = tuple(self._member(number) for number in range(count))

    def _member(self, number: int) -> _Member:
        cursor = self.cursor
        member = _Member(self, number)
        saved = cursor.loaders[number] if cursor.loaders else vars(Cursor(lap=cursor.lap, rules=PRESENT_RULES))
        member.restore(saved, 0)
        if member.cursor.offset and not cursor.offset:  # another one shards itself, and the worker count has changed
            member.cursor.restart_lap()
        if not cursor.offset:
            cursor.ended = []
        return member
