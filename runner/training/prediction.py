"""The work of `runner predict` on a worker: the ranks take batches in turns, and rank 0 stores the rows in order."""

import contextlib
import functools
import io
import itertools
import re
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from runner.common import seeds
from runner.common.errors import ConfigError, Stopped
from runner.common.format import plural
from runner.common.log import say, warn
from runner.config import imports
from runner.data import batches, own_generators
from runner.data.held_out import HeldOut
from runner.data.in_order import InOrder, Share, Shares
from runner.data.source import Source
from runner.device.rng import seed_all
from runner.device.setup import autocast
from runner.introspection.walk import Part
from runner.records.predictions import UNFINISHED, PredictionDir, SetRecord
from runner.training import modes
from runner.training.assembly import Parts
from runner.training.progress import Place
from runner.watchdog.heartbeat import Phase

if TYPE_CHECKING:
    from runner.training.parquet import PartWriter

Compute = Callable[[Share], object]  # gives a batch's columns
_TURN_SECONDS = 1.0
_MOST_ROUNDS = 32  # in a turn. A request to stop waits for them, even if they have suddenly become slow.


class _Turn(NamedTuple):
    """What a rank tells the others of its batches since they last met."""

    sizes: list[int]  # of each batch's packed rows
    seconds: float
    checksum: int
    is_asked_to_stop: bool


class Predictions:
    """Either trainer declares its work here. Only `runner predict` runs it."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._context = parts.context
        self._work: dict[str, Callable[[], None]] = {}
        self._written: set[str] = set()
        self._generators: dict[str, Part] = {}  # the kept ones
        self._batches = 0  # that this rank has computed

    @property
    def are_wanted(self) -> bool:
        return self._context.job.predicts_from is not None

    def declare(self, name: str, data: Any, fn: Callable[[Any], object]) -> None:
        if not isinstance(name, str) or not callable(fn):
            raise ConfigError("Expected a name, the data and a function, as in run.predict('test', data, fn).")
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII) or name == UNFINISHED:
            raise ConfigError(
                f"run.predict cannot name a folder {name!r}: begin with a letter or a digit, and go on with those, "
                "'_', '-' and '.'."
            )
        place = self._parts.progress.place
        if name in self._work and place is Place.SET_UP:
            raise ConfigError(f"There is already a prediction named '{name}'.")
        if name not in self._work and place not in (Place.SET_UP, Place.TOP_OF_EPOCH):
            warn(f"`runner predict` runs main only up to its first batch. Move run.predict('{name}', ...) before that.")
        if self.are_wanted:
            self.add(name, functools.partial(self._predict_with, name, self.hold(data), fn))
        else:  # the data may not exist yet
            self.add(name, lambda: None)

    def add(self, title: str, work: Callable[[], None]) -> None:
        """`work` calls `write` for each of its sets."""
        self._work[title] = work

    def hold(self, data: Any) -> HeldOut:
        return HeldOut(Source.of(data), self._parts.data)

    def run(self) -> str:
        """Once `main` has reached its first batch. Returns the state in which the work ended."""
        context, state = self._context, self._parts.state
        if not self._work:
            raise ConfigError(
                "There is nothing to predict. Call run.predict(name, data, fn) before the first batch, or give "
                "Lightning's module or data module a predict_dataloader."
            )
        if context.group.is_main:
            imports.record(context.job.config, context.recorder.attempt.store)
        context.heartbeat.reach(0, warm=False)
        context.group.share_tensors([buffer for module in state.modules.values() for buffer in module.buffers()])
        self._parts.parallelism.before_evaluation()
        try:
            for work in self._work.values():
                state.return_to_device()
                work()
                context.heartbeat.enter(Phase.FINISHING)
        except Stopped:
            return "stopped"
        return "finished"

    def in_order(self, name: str, held_out: HeldOut) -> InOrder:
        settings = self._context.settings
        size = settings.validate.batch_size or held_out.source.batch_size
        if not size:
            size = held_out.training.batch_size or settings.train.batch_size or 1
            micro = settings.train.micro_batch
            size = min(size, micro) if isinstance(micro, int) else size
        seed = seeds.derive(settings.seed, "prediction", name)
        # Sharded ranks must all make the same passes, and how many a function makes may depend on its batch.
        return InOrder(held_out, size, seed, divided=not self._parts.parallelism.is_sharded)

    def write(self, name: str, data: InOrder, compute: Compute, limit: int | None = None) -> bool:
        """Store what the folder lacks of one set. Returns whether an earlier attempt had stored some of it."""
        from runner.training.parquet import PartWriter

        context, group = self._context, self._context.group
        if name in self._written:
            raise ConfigError(f"There is already a prediction named '{name}'.")
        self._written.add(name)
        folder = PredictionDir(context.recorder.attempt.run.parent)
        writer = PartWriter(folder, name, context.recorder.check_current) if group.is_main else None
        stored: SetRecord = group.from_main(f"beginning '{name}'", writer.stored if writer else SetRecord())
        if stored.finished:
            return True
        if stored.rows:
            say(f"'{name}' goes on after {plural(stored.rows, 'row')}.")
        self._generators = own_generators.find({key: each.target for key, each in self._parts.state.kept.items()})
        with contextlib.closing(data.shares(stored.batches, stored.mark, limit)) as shares:
            self._take_turns(name, data, shares, compute, writer)
        with context.heartbeat.during(Phase.SAVING):
            if writer:
                writer.finish()
            group.exchange(f"finishing '{name}'", None)
        return stored.batches > 0

    def _predict_with(self, name: str, held_out: HeldOut, fn: Callable[[Any], object]) -> None:
        context = self._context

        def compute(share: Share) -> object:
            with autocast(context.device, context.settings.train.precision):
                return fn(batches.to_device(share.loaded.batch, context.device))

        # To a stream that asks torch for its share, and to any collective, the world is one rank.
        with context.group.alone(), torch.no_grad(), modes.evaluating(self._parts.state.modules.values()):
            self.write(name, self.in_order(name, held_out), compute)

    def _take_turns(
        self, name: str, data: InOrder, shares: Shares, compute: Compute, writer: "PartWriter | None"
    ) -> None:
        """The ranks meet after each turn. It has several rounds where batches are cheaper than meeting is."""
        from runner.training import columns

        context, group = self._context, self._context.group
        rounds = 1
        while True:
            began = time.monotonic()
            own, mark = self._compute(name, data, itertools.islice(shares, rounds), compute)
            mine = _Turn(list(map(len, own)), time.monotonic() - began, data.checksum, context.recorder.stop_requested)
            turns = group.exchange(f"predicting '{name}'", mine)
            data.compare([each.checksum for each in turns])
            if not turns[0].sizes:  # rank 0 has the first batch of each round
                return
            gathered = group.to_main(b"".join(own), [sum(each.sizes) for each in turns])
            if writer:
                context.heartbeat.enter(Phase.SAVING)
                writer.add(list(map(columns.unpacked, _interleaved(gathered, turns))), mark)
                self._publish(name, writer.batches, data.length, writer.rows)
            if any(each.is_asked_to_stop for each in turns):
                if writer:
                    writer.flush()
                raise Stopped
            rounds = _next_rounds(rounds, turns)

    def _compute(self, name: str, data: InOrder, shares: Iterator[Share], compute: Compute) -> tuple[list[bytes], Any]:
        """Each batch's packed rows, and the data's mark after the last."""
        context, heartbeat = self._context, self._context.heartbeat
        is_copy = self._parts.parallelism.is_sharded and not context.group.is_main
        packed = []
        mark = None
        heartbeat.enter(Phase.LOADING_DATA)
        for share in shares:
            heartbeat.enter(Phase.STEP)
            seed_all(context.device, data.seed, "batch", share.number)
            for key, part in self._generators.items():
                own_generators.seed(part.value, data.seed, share.number, key)
            rows = _rows_of(name, share, compute, is_counted=not data.is_batched)
            if not is_copy:
                packed.append(rows)
            mark = share.mark
            self._batches += 1
            heartbeat.reach(self._batches, warm=True)
            heartbeat.enter(Phase.LOADING_DATA)
        return packed, mark

    def _publish(self, name: str, done: int, length: int | None, rows: int) -> None:
        fraction = done / length if length else 0.0
        values = {f"rows of '{name}'": rows}
        self._context.recorder.publish({"step": done, "progress": fraction, "values": values, "training": True})


def _interleaved(gathered: list[bytes], turns: list[_Turn]) -> Iterator[bytes]:
    """The ranks' batches in the data's order."""
    readers = list(map(io.BytesIO, gathered))
    for sizes in itertools.zip_longest(*(each.sizes for each in turns)):
        yield from (reader.read(size) for reader, size in zip(readers, sizes, strict=True) if size)


def _next_rounds(rounds: int, turns: list[_Turn]) -> int:
    """The same on every rank. A turn stays short, and smaller than a part."""
    from runner.training.parquet import PART_BYTES

    if len(turns) == 1:
        return 1
    slowest = max(1e-6, *(each.seconds for each in turns))
    size = sum(sum(each.sizes) for each in turns)
    growth = min(2, _TURN_SECONDS / slowest, PART_BYTES / size)
    return max(1, min(_MOST_ROUNDS, int(rounds * growth)))


def _rows_of(name: str, share: Share, compute: Compute, *, is_counted: bool) -> bytes:
    from runner.training import columns

    try:
        output = compute(share)
    except Exception as error:
        error.add_note(f"It was predicting batch {share.number} of '{name}', counted from 0.")
        raise
    return columns.packed(columns.table(name, output, share.loaded.size if is_counted else None))
