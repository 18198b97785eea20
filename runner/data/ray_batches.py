"""The batches of a Ray data set: for training, with its place on a resume, and for scoring."""

from collections.abc import Generator

from runner.common.errors import ConfigError
from runner.common.format import plural
from runner.common.log import say_once, warn
from runner.config.schema import Settings
from runner.data import loader
from runner.data.batch_source import LocalBatch
from runner.data.cursor import Cursor
from runner.data.ray_rows import Rows
from runner.data.ray_splits import Pipeline, Plan
from runner.data.source import Source
from runner.data.stream_batches import StreamBatches
from runner.device.rng import seed_cpu
from runner.distributed.group import Group

_PLAN = "ray_data"
_OTHER_ORDER = (
    "Ray Data gives other rows than it began this lap with, so the interrupted lap may repeat or miss rows. Has the "
    "data changed? If not, give each shuffle and each random transform a seed, and under train.epoch_steps make the "
    "data set once, before the epochs."
)


class RayBatches(StreamBatches):
    """The cursor's `lap_state` holds the plan, and its `next_batch` a fingerprint of the lap so far."""

    def __init__(self, source: Source, cursor: Cursor, settings: Settings, group: Group) -> None:
        self._pipeline = Pipeline(source, settings, group)
        super().__init__(source, cursor, settings, group)
        self._refuse_small(self.batch_size)
        self._is_open = False
        cursor.sharded = source.per_rank

    @property
    def _smallest(self) -> int:
        return self.batch_size if self.train.drop_last else self.group.world_size

    def take(self) -> LocalBatch:
        cursor = self.cursor
        if not self._is_open:
            self._open()
        rows, total, left = self._pipeline.deal(self.batch_size)
        if total < self._smallest and cursor.offset and cursor.sizes[-1][0] == cursor.offset:
            self._end_lap(total)  # what was enough for a batch is too little at the new size
            return self.take()
        if total < self._smallest:
            raise self._too_short()
        seed_cpu(self.settings.seed, "collate", cursor.lap, cursor.offset, self.group.rank)
        share = self._share(_collated(rows, self.source, splits=self.splits), total)
        cursor.offset += 1
        cursor.next_batch = self._pipeline.mark
        self.spent = left < self._smallest
        if self.spent:
            self._end_lap(left)
        return share

    def state(self) -> Cursor:
        return self.cursor

    def pause(self) -> None:
        """What Ray has made cannot be given back."""

    def close(self) -> None:
        self._pipeline.close()
        self._is_open = False

    def _open(self) -> None:
        cursor = self.cursor
        self._note_size()
        self._refuse_small(self.batch_size)
        say_once(
            "Ray Data's order is the pipeline's, whatever train.shuffle says. A lap's batches depend on how many "
            "workers begin it."
        )
        cursor.lap_state = {_PLAN: list(self._pipeline.begin(cursor.lap, self._plan()))}
        self._is_open = True
        if cursor.offset:
            self._replay()

    def _plan(self) -> Plan | None:
        """The CPUs stay those of the first lap, so that the run does not depend on when its cluster grew."""
        saved = self.cursor.lap_state
        if not isinstance(saved, dict) or _PLAN not in saved:
            return None
        plan = Plan(*saved[_PLAN])
        return plan if self.cursor.offset else plan._replace(splits=self.group.world_size)

    def _replay(self) -> None:
        cursor = self.cursor
        for offset in self._replayed_offsets("Running the pipeline"):
            size = cursor.size_at(offset)
            if self._pipeline.skip(size) < size:
                raise self._too_short()
        if cursor.next_batch not in (None, self._pipeline.mark):
            warn(_OTHER_ORDER)

    def _end_lap(self, left: int) -> None:
        if left and not self.train.drop_last:
            workers = self.group.world_size
            warn(f"A last batch of {plural(left, 'row')} cannot give each of {workers} workers one, so it is left out.")
        self._is_open = False
        self.cursor.next_batch = None
        self.cursor.next_lap()

    def _too_short(self) -> ConfigError:
        cursor = self.cursor
        advice = "Has the data changed?" if cursor.offset else "Is it empty, or smaller than train.batch_size?"
        return ConfigError(
            f"The Ray data set ended before batch {cursor.offset + 1} of {self.batch_size} rows was full, in lap "
            f"{cursor.lap}. {advice}"
        )


def to_score(pipeline: Pipeline, batch_size: int, seed: int) -> Generator[loader.Loaded, None, None]:
    """This rank's batches of one pass through the set. All ranks read them together."""
    group = pipeline.group
    pipeline.begin(0)
    try:
        left = 1
        while left:
            rows, _, left = pipeline.deal(batch_size * group.world_size)
            if rows:
                seed_cpu(seed, "collate", pipeline.mark, group.rank)
                yield _collated(rows, pipeline.source, splits=False)
    finally:
        pipeline.pause()


def _collated(rows: Rows, source: Source, *, splits: bool) -> loader.Loaded:
    if not source.stacked:
        return loader.collated(rows.as_samples(), len(rows), source.collate, splits=splits)
    # The only lists in such a batch are columns, which have an item for each row.
    return loader.Loaded(rows.as_batch(), len(rows), layout={(1, "list"): True})
