"""Connecting the user's training data to a source of batches, at each epoch and after a restore."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from runner.common.clock import Clock
from runner.common.errors import ConfigError
from runner.common.log import say_once, warn
from runner.config.load import Config
from runner.data import batch_source, changes, division, loader_workers, notices, private, shard_batches
from runner.data.batch_source import BatchSource, LocalBatch
from runner.data.cache import Residence
from runner.data.carried import Carried
from runner.data.cursor import FIRST_RULES, PRESENT_RULES, Cursor
from runner.data.forked import ParentData
from runner.data.indexed import IndexedBatches
from runner.data.iterable import IterableBatches
from runner.data.later_seeds import LaterSeeds
from runner.data.orders import Orders
from runner.data.ray_batches import RayBatches
from runner.data.shard_batches import ShardBatches
from runner.data.shards import Shards
from runner.data.source import Source
from runner.data.stream_batches import StreamBatches
from runner.distributed.group import Group
from runner.lifecycle.pipelines import is_ray_dataset
from runner.storage import Store

DEBUG_STEPS = 5


class KeptState(Protocol):
    """What the run saves apart from the data's position."""

    def holds(self, target: object) -> bool:
        """Whether this very thing is kept."""

    def saves(self, target: object) -> bool:
        """Whether it is kept, or belongs to something that has the means to save it."""


@dataclass(frozen=True)
class DataOptions:
    """What kind of attempt the data is for."""

    trains: bool  # false for `runner eval` and `runner check --build`
    debug: bool
    resumed_workers: int | None  # how many made the checkpoint, if there is one
    inherited: bool  # that checkpoint is another trial's
    store: Store | None = None  # the run's directory
    parent: ParentData | None = None  # where the checkpoint is that of a fork's parent


class TrainingData:
    """Owns the cursor and the source of batches. It reads the clock, and never moves it."""

    def __init__(
        self, config: Config, group: Group, clock: Clock, kept: KeptState, residence: Residence, options: DataOptions
    ) -> None:
        self.config = config
        self.settings = config.settings
        self.group = group
        self.clock = clock
        self.kept = kept
        self.residence = residence
        self.options = options
        self.cursor = Cursor()
        self.batches: BatchSource | None = None
        self.batch_size = 0  # of a global batch, where it is fixed
        self._carried = Carried(self.cursor, clock, kept.holds)
        self._roots: dict[str, Any] = {}
        self._outlives_epochs = True
        self._is_given = False  # to a trainer
        self._has_counted = False  # an epoch's steps, in this attempt
        self._orders = Orders(self.settings, group, options.store, options.inherited)
        self._later_seeds = LaterSeeds()

    @property
    def source(self) -> Source | None:
        return self.batches.source if self.batches else None

    @property
    def ends_epoch(self) -> bool:
        """Whether the batch that has just been taken is its epoch's last."""
        assert self.batches
        ends_lap = self.batches.spent and not self.settings.train.epoch_steps
        return ends_lap or self.clock.offset + 1 == self.clock.epoch_steps

    @property
    def is_stacked(self) -> bool:
        """Whether torch's default collation makes the batches."""
        assert self.batches
        return self.batches.is_stacked

    def restore(self, cursor: dict[str, Any], batch_size: int) -> None:
        self.cursor = Cursor(**cursor)
        self.cursor.rules = self.cursor.rules or FIRST_RULES
        self.batch_size = batch_size
        if not self.options.trains:
            self.cursor.sizes = []
        self._carried = Carried(self.cursor, self.clock, self.kept.holds)
        if self.options.resumed_workers == self.group.world_size:
            return
        if not self.cursor.sharded:
            self.cursor.sharded = None
        elif self.options.trains:
            warn("The data set shards itself by rank, so at another worker count it starts its lap again.")
            self.cursor.restart_lap()

    def saved_cursor(self) -> dict[str, Any]:
        self._carried.before_save()
        return dict(vars(self.batches.state() if self.batches else self.cursor))

    def note_set_up_data(self, data: Any, *, outlives_epochs: bool = True) -> None:
        """The data that a trainer is given before training starts, unless each epoch is to make its own."""
        self._roots = {"data": data}
        self._outlives_epochs = outlives_epochs
        self._is_given = True

    def resize(self, batch_size: int, micro_batch: int) -> None:
        """Sizes that only the loader could tell. A micro-batch that the config sets stays."""
        train = self.config.train
        train = replace(train, batch_size=batch_size, micro_batch=train.micro_batch or micro_batch)
        self.settings = replace(self.settings, train=train)

    def end_set_up(self) -> None:
        roots = self._roots
        self._roots = {}
        if self.options.trains and self._outlives_epochs:
            self._carried.end_set_up(roots)

    def steps_in_epoch(self, data: Any) -> int | None:
        """Before any data is read, where that can be known. Every rank must ask."""
        source = Source.of(data, is_older=self.cursor.has_older_loaders)
        return batch_source.expected_steps(source, self.settings, self.group)

    def begin_epoch(self) -> None:
        self._carried.begin_epoch()

    def connect(self, data: Any) -> int | None:
        """Take this epoch's data. Returns the epoch's steps, where they are known."""
        source = self._source_of(data)
        source.settle_state(self.kept.saves)
        self.cursor.rules = self.cursor.rules or PRESENT_RULES
        earlier = self.batches
        parent = self.options.parent if earlier is None else None
        resumes = earlier is None and self.options.resumed_workers is not None and bool(self.options.trains or parent)
        if parent:
            self._meet_parent(parent, source)
        if isinstance(source.dataset, Shards):
            return self._connect_shards(source, resumes=resumes)
        shard_batches.leave(self.cursor)
        if resumes:
            self._check_on_resume(source)
        is_inside_a_lap = bool(self.clock.offset or (source.iterable and self.cursor.offset))
        is_same = earlier is not None and earlier.source.dataset is source.dataset
        if source.iterable and not is_same and not is_ray_dataset(source.dataset):
            self._later_seeds.look(source, is_inside_a_lap=is_inside_a_lap)
        self._carried.connect(source, restores=resumes and is_inside_a_lap)
        self._check_division(source, is_same)
        if isinstance(earlier, StreamBatches) and self.cursor.offset:
            earlier.state()  # which notes the batch that is next, as a checkpoint here would have
        elif isinstance(earlier, IndexedBatches) and self.cursor.offset and source.iterable:
            notices.on_other_stream(source)
        batches: BatchSource
        if isinstance(earlier, StreamBatches) and earlier.can_serve(source):
            earlier.adopt(source, self.settings)
            batches = earlier
        else:
            batches = self._replace_batches(source, is_same)
        if earlier is None:
            notices.on_order(source, batches.batch_size, self.config)
            notices.on_generators(source, self.cursor)
            if source.iterable:
                shard_batches.warn_if_wrapped(source)
        steps = self._epoch_steps(batches)
        self.batch_size = batches.batch_size
        return steps

    def take(self) -> LocalBatch:
        assert self.batches
        local = self.batches.take()
        if not self.batches.is_exact and self.settings.workers.fewest < self.settings.workers.most:
            say_once(
                f"Each rank has its own share of {self.batches.source.name}, so its lap starts again whenever the "
                "worker count changes."
            )
        return local

    def pause(self) -> None:
        if self.batches:
            self.batches.pause()

    def forget_copies(self) -> None:
        """`cfg` has changed, and batches that were fetched ahead or loader processes may have read it."""
        self.pause()
        loader_workers.stop_persistent()

    def end_epoch(self) -> None:
        assert self.batches
        if self.settings.train.epoch_steps:  # the lap goes on
            return
        if self.cursor.offset:
            if not self.batches.spent:
                self.batches.abandon()
            self.cursor.next_lap()
        elif self.cursor.sharded and not self.batches.source.stated and self.batches.spent:
            expected = batch_source.expected_steps(self.batches.source, self.settings, self.group)
            notices.on_count(self.batches.source, expected, self.clock.offset)

    def close(self) -> None:
        if self.batches:
            self.batches.close()
            self.batches = None

    def _source_of(self, data: Any) -> Source:
        return Source.of(data, self.residence, is_older=self.cursor.has_older_loaders)

    def _is_for_all_epochs(self, source: Source) -> bool:
        """A resume cannot otherwise tell the last epoch's stream from one that each epoch makes anew."""
        return (self._is_given and self._outlives_epochs) or self.kept.saves(source.dataset)

    def _connect_shards(self, source: Source, *, resumes: bool) -> int | None:
        """Nothing is guessed about them, and nothing is carried from lap to lap."""
        batches = ShardBatches(source, self.cursor, self.settings, self.group, self.clock)
        batches.find_place(resumes=resumes and not self.options.inherited, parent=self.options.parent)
        batches.follow(self.batches)
        if self.batches is None:
            notices.on_order(source, batches.batch_size, self.config)
        self.close()
        self.batches = batches
        self.batch_size = batches.batch_size
        return self._epoch_steps(batches)

    def _meet_parent(self, parent: ParentData, source: Source) -> None:
        # The place in Shards is one among the samples, and a stream may take a new size as an epoch begins.
        is_resizable = source.iterable and self.cursor.sizes and not self.clock.offset
        if not (isinstance(source.dataset, Shards) or is_resizable):
            size = batch_source.batch_size(source, self.settings)
            may_skip = bool(self.settings.train.epoch_steps) and not source.iterable
            parent.fit_batch_size(self.cursor, self.batch_size, size, may_skip_to_next_lap=may_skip)
        parent.note_order(self.cursor)

    def _check_on_resume(self, source: Source) -> None:
        cursor = self.cursor
        is_known = cursor.sharded is not None or not source.iterable
        if source.stated and is_known and source.per_rank != bool(cursor.sharded) and self.group.world_size > 1:
            if cursor.offset:
                warn("The data is now divided among the ranks in another way than it was, so it starts its lap again.")
            cursor.restart_lap()
        if self.options.inherited:  # another trial's params made its data
            cursor.next_batch = None
        elif not source.iterable:
            changes.check(source, cursor, self.group, mid_epoch=self.clock.offset > 0, parent=self.options.parent)

    def _check_division(self, source: Source, is_same: bool) -> None:
        if not source.iterable:
            # State that a resume has restored may differ between ranks.
            is_new = not is_same and not (source.stateful and self.clock.step)
            division.check_indexed(source, self.group, is_new=is_new)
            changes.begin_epoch(source, self.cursor)
            return
        was_left_early = is_same and self.batches is not None and self.batches.abandoned
        may_go_on = was_left_early and source.stateful and not private.hugging_face_streams(source.dataset)
        if may_go_on and not self._is_for_all_epochs(source):
            say_once(
                f"The last epoch left {source.name} early. If it goes on from there, give it to run.keep, or a resume "
                "between epochs will start it afresh."
            )

    def _replace_batches(self, source: Source, is_same: bool) -> BatchSource:
        cursor = self.cursor
        if self.batches and not cursor.offset:
            if not (is_same and cursor.processes):  # one that is read in the worker holds its state itself
                cursor.state = None
            if not is_same:  # another stream is judged by itself
                cursor.sharded = None
                cursor.own_seeds = None
        elif not cursor.offset and cursor.was_left_early and not self._is_for_all_epochs(source):
            cursor.state = None
        is_first = self.batches is None
        self.close()
        if is_ray_dataset(source.dataset):
            self.batches = RayBatches(source, cursor, self.settings, self.group)
        elif source.iterable:
            self.batches = IterableBatches(source, cursor, self.settings, self.group, self._carried, is_first=is_first)
        else:
            self._fit_batch_size(source)
            self.batches = IndexedBatches(source, cursor, self.settings, self.group, self._orders)
        return self.batches

    def _fit_batch_size(self, source: Source) -> None:
        """Under `train.epoch_steps`. The place in a lap counts batches, which means other samples at another size."""
        cursor = self.cursor
        before = cursor.latest_size
        now = batch_source.batch_size(source, self.settings) or 0
        may_begin_a_lap = self.settings.train.epoch_steps or not self.clock.offset
        if cursor.offset and before and now and before != now and may_begin_a_lap:
            notices.on_new_lap(before, now, cursor)
            cursor.next_lap()
        cursor.sizes = [[0, now]]
        cursor.next_batch = None  # of an earlier epoch's stream

    def _epoch_steps(self, batches: BatchSource) -> int | None:
        clock = self.clock
        fixed = self.settings.train.epoch_steps
        steps = fixed or batches.steps
        saved = clock.epoch_steps
        if steps and not fixed and clock.offset > self.cursor.offset:  # its lap has started again
            steps += clock.offset - self.cursor.offset
            saved = steps
        if self.options.debug:
            steps = min(steps or DEBUG_STEPS, DEBUG_STEPS)
        if self.options.parent and not self._has_counted:
            self.options.parent.check_epoch(clock, saved, steps)
        elif clock.offset and steps != saved and self.options.trains:
            raise ConfigError(
                f"This epoch had {saved} steps when it was saved, and now has {steps}. Has the data changed?"
            )
        self._has_counted = True
        return steps
