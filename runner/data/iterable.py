"""The training batches of a data set that can only be read from its start: its laps, and its place on a resume."""

import copy
from typing import Any

from torch.utils.data import DataLoader

from runner.common import seeds
from runner.common.errors import ConfigError
from runner.common.log import say, warn
from runner.config.schema import Settings
from runner.data import contents, division, loader, next_lap, notices, own_generators, private, slices, stream_processes
from runner.data.batch_source import LocalBatch
from runner.data.carried import Carried
from runner.data.cursor import Cursor
from runner.data.source import Source
from runner.data.stream_batches import StreamBatches
from runner.data.stream_reader import Ahead, StreamReader
from runner.device.rng import seed_cpu
from runner.distributed.group import Group
from runner.introspection.walk import Part


class IterableBatches(StreamBatches):
    """Reads one batch ahead, so that all ranks know together which batch ends the lap."""

    def __init__(
        self, source: Source, cursor: Cursor, settings: Settings, group: Group, carried: Carried, *, is_first: bool
    ) -> None:
        """`is_first` where no earlier epoch of this attempt has had data."""
        super().__init__(source, cursor, settings, group)
        self._carried = carried
        self._reader = StreamReader(source, cursor, settings, group)
        self._is_first = is_first
        self._ahead: Ahead | None = None
        self._generators: dict[str, Part] = {}  # the stream's own
        self._as_copied: dict[str, int] = {}  # the stream's values, when its loader processes began

    @property
    def _batches_ahead(self) -> int:
        return int(self.cursor.next_batch is not None)

    def adopt(self, source: Source, settings: Settings) -> None:
        super().adopt(source, settings)
        self._reader.adopt(source, settings)
        if self.cursor.offset and self._has_changed_since_copied():
            notices.on_stale_copies(source)

    def take(self) -> LocalBatch:
        if self.spent or not self._reader.has_started:
            self._open()
        assert self._ahead
        cursor = self.cursor
        share = self._collate(self._ahead)
        cursor.offset += 1
        self._remember()
        self._ahead = self._reader.read(cursor.offset)
        self.spent = self._ahead is None
        if self.spent:
            self._remember()
            self._carried.end_lap()
            self._reader.end_lap()
            cursor.was_left_early = False
            cursor.next_lap()
        return share

    def pause(self) -> None:
        """What has been read from a stream cannot be given back."""

    def close(self) -> None:
        self._reader.close()

    def abandon(self) -> None:
        """The next lap may go on from the state."""
        self.abandoned = True
        self.close()
        if not self._is_in_processes:  # the stream itself has moved past the batch that was read ahead
            self._remember()
        self.cursor.was_left_early = True
        self._carried.end_lap()

    def state(self) -> Cursor:
        if self._reader.has_started:
            self.cursor.next_batch = self._fingerprint()
        return self.cursor

    def _collate(self, ahead: Ahead) -> LocalBatch:
        group = self.group
        cursor = self.cursor
        items = ahead.items
        if cursor.sharded:
            self._refuse_own_shares()
        if self.source.batched:
            return self._share_of_ready(items[0], ahead.counts, bool(cursor.sharded))
        total = sum(ahead.counts) if cursor.sharded else min(ahead.counts)
        if self.virtual_workers:
            plan = slices.plan(self.virtual_workers, total, group)
            return LocalBatch.of_slices([self._slice(number, items[rows]) for number, rows in plan.items()], total)
        if not cursor.sharded:
            items = items[seeds.share(total, group.rank, group.world_size)]
        seed_cpu(self.settings.seed, "collate", cursor.lap, cursor.offset, group.rank)
        return self._share(loader.collated(items, len(items), self.source.collate, splits=self.splits), total)

    def _slice(self, number: int | None, items: list[Any]) -> slices.Slice:
        seed_cpu(self.settings.seed, "collate", self.cursor.lap, self.cursor.offset, number or 0)
        loaded = loader.collated(items, len(items), self.source.collate, splits=True)
        return slices.Slice(number, loaded.batch, loaded.size, loaded.layout)

    def _remember(self) -> None:
        if self.source.stateful:
            self.cursor.state = self._reader.state()
            self.cursor.state_generators = own_generators.states(self._generators)

    def _open(self) -> None:
        source = self.source
        cursor = self.cursor
        self._note_size()
        if not source.batched:
            self._refuse_small(self.batch_size)
        self._reader.examine()
        if cursor.offset:
            notices.on_processes(source, cursor)
            # The checkpoint has put the generators where its step left them, if it knew of them.
            restored = source.generators if cursor.next_batch and self._is_first else {}
            if source.generators and not self._is_first:
                notices.on_followed_change("the stream, for one that is made anew", cursor)
            with own_generators.left_as_found(restored.values()):
                self._resume()
        else:
            self._count_processes()
            cursor.lap_state = cursor.state
            holds_its_state = self._reader.has_started and not self._is_in_processes
            self._start_lap(None if holds_its_state else cursor.state)
            self._generators = own_generators.find(source.dataset)
            cursor.lap_generators = own_generators.states(self._generators)
            self._ahead = self._reader.read(0)
            may_be_spent = cursor.was_left_early or (cursor.state is not None and not holds_its_state)
            if self._ahead is None and may_be_spent and not self._is_in_processes:
                self._reader.start()  # the state was that of a spent iterator, and the next one begins anew
                self._ahead = self._reader.read(0)
        if self._ahead is None:
            size = "" if source.batched else f" of {self.batch_size} samples"
            question = " Has the data changed?" if cursor.offset else ""
            raise ConfigError(
                f"{source.name} ended before batch {cursor.offset + 1}{size} was full, in lap {cursor.lap}.{question}"
            )
        if self.group.world_size > 1 and not source.stated:
            division.announce(source, bool(cursor.sharded))
        notices.on_stream(source, self._ahead.items[0], self.batch_size)
        self._as_copied = dict(contents.plain_values(source.dataset)) if cursor.processes else {}

    def _has_changed_since_copied(self) -> bool:
        """Reading changes only the processes' copies. A new attribute is taken for a cache."""
        now = dict(contents.plain_values(self.source.dataset)) if self._as_copied else {}
        return any(now.get(name, crc) != crc for name, crc in self._as_copied.items())

    @property
    def _is_in_processes(self) -> bool:
        """Whether it has state, and each loader process has its own."""
        return self.source.stateful and bool(self.cursor.processes)

    def _count_processes(self) -> None:
        """As a lap begins. A state that goes on from lap to lap cannot be divided in another way."""
        source = self.source
        cursor = self.cursor
        before = cursor.processes or 0
        if not source.stateful or cursor.stream not in (None, source.name):
            cursor.state = None
        cursor.stream = source.name
        if cursor.state is None:
            cursor.first_state = contents.fingerprint(source.state_before_reading()) if source.stateful else None
        elif before != source.workers:
            if any(self.group.exchange("comparing a stream's states", self._has_moved_on())):
                warn(
                    f"The state of {source.name} goes on from lap to lap, and is that of {before} loader processes. "
                    f"With {source.workers} it might repeat samples, so the run keeps {before}. To change that, start "
                    "a new run with init.from, or ignore the state with runner.Stream(data, replay=True)."
                )
                return
            if not before:  # the processes get copies of the worker's
                next_lap.carry(source.dataset, cursor.state, was_left_early=False)
            cursor.state = None
        cursor.processes = source.workers

    def _has_moved_on(self) -> bool:
        """Whether the last lap ended in another state than the first began in."""
        cursor = self.cursor
        if private.is_hugging_face(self.source.dataset):
            return False
        states = [each["state"] for each in cursor.state["places"]] if cursor.processes else [cursor.state]
        return any(each is not None and contents.fingerprint(each) != cursor.first_state for each in states)

    def _start_lap(self, state: Any) -> None:
        """`state` is from the end of the lap before."""
        source = self.source
        cursor = self.cursor
        self._set_epoch()  # first, since it may reset the position
        if source.stateful and cursor.lap:
            private.forget_states(source.dataset)  # which a resume has loaded
        if self._is_in_processes:
            self._carried.begin_lap()
            self._reader.start(stream_processes.beginning(source, cursor.processes or 0, state))
            return
        if state is not None and source.stateful:
            next_lap.carry(source.dataset, state, was_left_early=cursor.was_left_early)
            self._set_epoch()
        self._carried.begin_lap()
        self._reader.start()

    def _set_epoch(self) -> None:
        dataset = self.source.dataset
        listeners = [dataset]
        if isinstance(dataset, DataLoader):
            listeners = [dataset.dataset, dataset.sampler, dataset.batch_sampler]
        for each in listeners:
            if hasattr(each, "set_epoch") and not self._stays_in_order(each):
                each.set_epoch(self.cursor.lap)

    def _stays_in_order(self, dataset: object) -> bool:
        """Told of an epoch, Hugging Face would shuffle the shards, and part them from the other loaders' samples."""
        is_paired = self.source.is_one_of_several and private.is_hugging_face(dataset)
        return is_paired and not private.has_shuffle_buffer(dataset)

    def _resume(self) -> None:
        """Find the place in a lap that was under way, and check it against the batch that was to come next."""
        source = self.source
        cursor = self.cursor
        if not source.stateful or cursor.state is None:
            self._replay(None)
        elif private.has_shuffle_buffer(source.dataset):
            notice = f"The state of {source.name} leaves out the samples in its shuffle buffer, so it is not used."
            if cursor.has_first_rules:
                notice += " The release that began this run lost them, so the bits differ from its."
            say(notice)
            private.forget_states(source.dataset)  # which run.keep may have restored
            self._replay(None)
        else:
            self._resume_by_state()
        if self._ahead is None or self._agrees(cursor.next_batch):
            return
        if not self._is_first:
            notices.on_other_stream(source)
        else:
            warn(
                f"{source.name} does not go on with the batch that was next when the run was saved, so this lap may "
                "repeat or miss samples. Has the data changed? If not, give its shuffling and its noise a seed that "
                "depends only on what set_epoch is told."
            )

    def _resume_by_state(self) -> None:
        cursor = self.cursor
        lap_state = self.cursor.lap_state
        if lap_state is None and not self._is_in_processes:
            lap_state = self.source.state_before_reading()
        self._load_state()
        if self._agrees(cursor.next_batch) or (lap_state is None and not self._is_in_processes):
            return
        first = self._fingerprint()
        self._load_state()
        if not self._agrees(first):  # it repeats nothing, so reading it again would not help
            return
        say(
            f"The state of {self.source.name} does not lead to the batch that was next, as when it leaves out a "
            "shuffle buffer. Its lap is read again instead."
        )
        self._replay(lap_state)
        if not self._agrees(cursor.next_batch):
            self._load_state()

    def _load_state(self) -> None:
        self.close()
        self._set_epoch()
        if self._is_in_processes:
            self._reader.start(self.cursor.state)
        else:
            self.source.dataset.load_state_dict(copy.deepcopy(self.cursor.state))
            self._restore_generators(self.cursor.state_generators)
            self._reader.start()
        self._ahead = self._reader.read(self.cursor.offset)

    def _replay(self, lap_state: Any) -> None:
        self.close()
        self._start_lap(lap_state)
        self._restore_generators(self.cursor.lap_generators)
        for offset in self._replayed_offsets("Replaying the data"):
            self._reader.read(offset)
        self._ahead = self._reader.read(self.cursor.offset)

    def _restore_generators(self, states: dict[str, Any]) -> None:
        self._generators = own_generators.find(self.source.dataset)  # loading a state may have replaced them
        own_generators.restore(self._generators, states)

    def _fingerprint(self) -> int | None:
        return None if self._ahead is None else self._reader.fingerprint(self._ahead)

    def _agrees(self, expected: int | None) -> bool:
        return all(self.group.exchange("checking the place in the data", expected in (None, self._fingerprint())))
