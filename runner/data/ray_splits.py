"""Reading the splits of one execution of a Ray data set, so that all ranks have their share of every batch.

Ray divides whole blocks, so the splits end unevenly, and with `equal=True` it would drop rows. Here each rank reads its
own split, and rows move between ranks only where one has too few: at the end of a lap, or after a resume at another
worker count, when the splits are still those of the count that began the lap.
"""

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from runner.common.errors import ConfigError
from runner.config.schema import Settings
from runner.data import contents
from runner.data.ray_rows import Rows
from runner.data.source import Source
from runner.distributed.group import Group
from runner.lifecycle import pipelines
from runner.lifecycle.pipelines import PipelineFailed

T = TypeVar("T")


class Plan(NamedTuple):
    """What decides which rows are in which split. It stays the same through a lap, whatever the resume."""

    splits: int
    cpus: int | None = None  # of the cluster


class Dealt(NamedTuple):
    """This rank's part of one global batch."""

    rows: Rows
    total: int
    left: int  # the rows that follow in the lap. From a whole batch up, there may be more.


class _Supply(NamedTuple):
    """What one split has ready."""

    rows: int
    mark: int  # a fingerprint of some of those rows


class _Reader:
    def __init__(self, split: pipelines.Split, group: Group) -> None:
        self.rows = Rows()
        self.blocks = split.blocks()
        self._heartbeat = group.heartbeat

    def fill(self, wanted: int) -> _Supply:
        """Neither part of the result depends on where the blocks happen to end."""
        while len(self.rows) < wanted and (block := next(self.blocks, None)) is not None:
            self.rows.extend([block])
            self._heartbeat.tick()
        count = min(len(self.rows), wanted)
        ends = [self.rows.row(0), self.rows.row(count - 1)] if count else []
        return _Supply(count, contents.fingerprint(ends, folders=False))


class Pipeline:
    """A Ray data set, lap after lap. All ranks call `begin` and `deal` together."""

    def __init__(self, source: Source, settings: Settings, group: Group) -> None:
        if settings.train.virtual_workers:
            raise ConfigError(
                "train.virtual_workers cannot be used with Ray Data, whose batches depend on the number of workers. "
                "Leave it unset, or read the files with runner.Shards."
            )
        if source.batched:
            raise ConfigError(
                "A Ray data set gives rows, not ready batches. Pass it without batched=True or batch_size=None, and "
                "set train.batch_size."
            )
        self.source = source
        self.group = group
        self.mark = 0  # a fingerprint of the lap so far, the same on all ranks
        self._count = 0  # of splits
        self._turn = 0
        self._left = 0
        self._is_drained = False  # every split has been read to its end
        self._readers: dict[int, _Reader] = {}  # by the number of the split
        self._execution: pipelines.Execution | None = None
        self._end_execution: weakref.finalize[[], Pipeline] | None = None

    def begin(self, lap: int, plan: Plan | None = None) -> Plan:
        """Returns the plan in full, for a resume to give again."""
        group = self.group
        splits, cpus = plan or Plan(group.world_size)
        if not self._is_drained or splits != self._count:
            self.close()
        self._count = splits
        self._turn = 0
        self._is_drained = False
        self.mark = 0
        own: tuple[list[pipelines.Split], int] | PipelineFailed = ([], 0)
        if group.is_main or self.source.per_rank:
            try:
                own = self._execute(lap, 1 if self.source.per_rank else splits, cpus)
            except PipelineFailed as error:
                own = error
        started = [_unless_failed(each) for each in group.exchange("starting Ray Data", own)]
        every = [split for each, _ in started for split in each]
        numbers = range(group.rank, splits, group.world_size)
        self._readers = {number: _Reader(every[number], group) for number in numbers}
        return Plan(splits, started[0][1])

    def deal(self, size: int) -> Dealt:
        """The next `size` rows, or as many as are left."""
        counts, taken = self._take(size)
        total = sum(counts)
        group = self.group
        held = [sum(counts[rank :: group.world_size]) for rank in range(group.world_size)]
        due = even_parts(total, group.world_size, self._turn)
        if held != due:
            self._even_out(taken, held, due)
        self._turn += 1
        return Dealt(taken, total, self._left)

    def skip(self, size: int) -> int:
        """Pass over a batch. Returns its size."""
        counts, _ = self._take(size)
        self._turn += 1
        return sum(counts)

    def pause(self) -> None:
        """The lap is not read any further. An execution that has reached its end is kept, to save starting another."""
        if not self._is_drained:
            self.close()

    def close(self) -> None:
        if self._end_execution:
            self._end_execution()
        self._execution = None
        self._readers = {}
        self._is_drained = False

    def _execute(self, lap: int, splits: int, cpus: int | None) -> tuple[list[pipelines.Split], int]:
        if self._execution is None:
            self._execution = pipelines.executor.get()(self.source.dataset, splits)
            self._end_execution = weakref.finalize(self, self._execution.end)
        return list(self._execution.splits), self._execution.prepare(lap, cpus)

    def _take(self, size: int) -> tuple[list[int], Rows]:
        """How many rows each split gives to the batch, and those of this rank's splits."""
        # With a second batch in sight, all ranks know whether this one is the last.
        window = 2 * size
        ranks = self.group.exchange("reading from Ray Data", self._fill(window))
        found = {number: supply for each in ranks for number, supply in _unless_failed(each).items()}
        supplies = [found[number] for number in range(self._count)]
        self.mark = contents.fingerprint(repr(supplies), self.mark)
        ready = [supply.rows for supply in supplies]
        counts = drawn_from(ready, size, self._turn)
        self._left = sum(ready) - sum(counts)
        self._is_drained = max(ready) < window
        taken = Rows()
        for number, reader in self._readers.items():
            taken.extend(reader.rows.take(counts[number]))
        return counts, taken

    def _fill(self, wanted: int) -> dict[int, _Supply] | PipelineFailed:
        """An error is passed to all ranks. Otherwise they would report the end of the execution, and not its cause."""
        readers = self._readers
        try:
            if len(readers) < 2:
                return {number: reader.fill(wanted) for number, reader in readers.items()}
            threads = ThreadPoolExecutor(len(readers))  # Ray starts once every split is being read
            supplies = threads.map(lambda reader: reader.fill(wanted), readers.values())
            threads.shutdown(wait=False)
            return dict(zip(readers, supplies, strict=True))
        except PipelineFailed as error:
            return error

    def _even_out(self, own: Rows, held: list[int], due: list[int]) -> None:
        rank = self.group.rank
        offered = own.take(max(0, held[rank] - due[rank]))
        pool = Rows(block for each in self.group.exchange("passing on rows of Ray Data", offered) for block in each)
        lacking = [max(0, wanted - has) for wanted, has in zip(due, held, strict=True)]
        pool.take(sum(lacking[:rank]))
        own.extend(pool.take(lacking[rank]))


def _unless_failed(result: T | PipelineFailed) -> T:
    if isinstance(result, PipelineFailed):
        raise result
    return result


def even_parts(total: int, count: int, turn: int) -> list[int]:
    """The larger parts go round. A split that always gave less would pile up in Ray's object store."""
    base, extra = divmod(total, count)
    return [base + ((at - turn * extra) % count < extra) for at in range(count)]


def drawn_from(ready: list[int], size: int, turn: int) -> list[int]:
    """How many rows each split gives. The fullest make up for those that have run out."""
    total = min(size, sum(ready))
    counts = list(map(min, ready, even_parts(total, len(ready), turn)))
    for at in sorted(range(len(ready)), key=lambda at: -ready[at]):
        counts[at] += min(ready[at] - counts[at], total - sum(counts))
    return counts
