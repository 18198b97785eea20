"""A run's history in memory, by key. Each look reads only the segments that are new."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from runner.records import history
from runner.records.attempts import Attempt
from runner.records.history import Contents, Segment
from runner.records.run import RunDir
from runner.storage import Store
from runner.tracking.report.column import Column, Points

Curve = dict[str, Any]


class Series:
    """Pictures, text and histograms stay in the storage: it keeps only which segment has each."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.numbers: dict[str, Column] = defaultdict(Column)
        self.starts: dict[int, int] = {}  # the step that each attempt began after
        self._media: dict[str, Column] = defaultdict(Column)
        self._segments: list[str] = []
        self._runtimes = Column()  # without the gaps between attempts
        self._epochs = Column()
        self._recounts = 0  # how often the epochs of steps that had been estimated became known
        self._origin = 0.0  # the wall time at which the run would have begun, had there been no gaps
        self._tail = history.Tail(store)
        self._id = secrets.token_hex(4)  # a cursor that another server gave out means nothing here

    def catch_up(self) -> "Series":
        for _ in self._tail.new(self._take):
            pass
        return self

    @property
    def size(self) -> int:
        return sum(column.size for column in self._columns())

    def index(self) -> dict[str, Any]:
        """The keys that have a curve, the values of those that were logged once, and each other key's count."""
        return {
            "curves": sorted(key for key, column in self.numbers.items() if column.size > 1),
            "once": {key: column.values[0] for key, column in sorted(self.numbers.items()) if column.size == 1},
            "media": {key: column.size for key, column in sorted(self._media.items()) if column.size},
        }

    def curve(self, key: str, most: int, cursor: str | None = None) -> Curve | None:
        """What has come since the `cursor` that an earlier answer had, if anything, or else the `whole`."""
        column = self.numbers.get(key) or Column()
        edition = f"{self._id}.{column.revision}.{self._recounts}"
        known, _, count = (cursor or "").rpartition(":")
        is_whole = known != edition or not count.isdecimal()
        seen = 0 if is_whole else int(count)
        if not is_whole and seen >= column.size:
            return None
        return self._described(column.after(seen, most)) | {"whole": is_whole, "cursor": f"{edition}:{column.size}"}

    def detail(self, key: str, most: int, span: Sequence[float]) -> Curve:
        """The part of a curve between two steps."""
        return self._described((self.numbers.get(key) or Column()).between(span, most))

    def medium(self, key: str, at: int) -> dict[str, Any] | None:
        """A key's picture, video, text or histogram, by its place among that key's."""
        column = self._media.get(key)
        if column is None or not 0 <= at < column.size:
            return None
        step = int(column.steps[at])
        rows = history.segment_rows(self.store, self._segments[int(column.values[at])])
        found = [row[key] for row in rows if row["step"] == step and isinstance(row.get(key), dict)]
        return found[-1] | {"step": step} if found else None

    def _described(self, points: Points) -> Curve:
        curve: Curve = {"step": points.steps.astype(int).tolist(), "value": points.values.tolist()}
        if points.means is not points.values:
            curve["mean"] = points.means.tolist()
        if self._runtimes.size:
            times = np.interp(points.steps, self._runtimes.steps, self._runtimes.values, left=np.nan)
            curve["time"] = times.round(3).tolist()
        if (epochs := self.epochs_at(points.steps)) is not None:
            curve["epoch"] = epochs.round(6).tolist()
        return curve

    def epochs_at(self, steps: np.ndarray) -> np.ndarray | None:
        known = self._epochs
        if not known.size:
            return self._even_epochs(steps)
        if not known.values[-1]:  # a stream's first epoch is counted only once it has ended
            return None
        # Beyond what is known, as in a stream's later epochs, they are taken to be as long as those so far.
        before = steps * known.values[0] / max(known.steps[0], 1)
        after = steps * known.values[-1] / max(known.steps[-1], 1)
        between = np.interp(steps, known.steps, known.values)
        return np.select([steps < known.steps[0], steps > known.steps[-1]], [before, after], between)

    def _even_epochs(self, steps: np.ndarray) -> np.ndarray | None:
        """Earlier releases stored only how many epochs the latest step has come to."""
        progress = RunDir(self.store).progress
        epochs = float(Fraction(progress.get("epochs", 0)))
        return steps * epochs / progress["step"] if epochs and progress["step"] else None

    def _take(self, segment: Segment, contents: Contents) -> None:
        if segment.attempt not in self.starts:
            self._begin(segment)
        numbers: dict[str, dict[int, float]] = defaultdict(dict)
        media: dict[str, dict[int, float]] = defaultdict(dict)
        for row in contents.rows:
            step = row.pop("step")
            for key, value in row.items():
                if isinstance(value, dict):
                    media[key][step] = len(self._segments)
                elif isinstance(value, int | float):
                    numbers[key][step] = value
        for columns, found in ((self.numbers, numbers), (self._media, media)):
            for key, by_step in found.items():
                columns[key].add(by_step)
        self._segments.append(segment.name)
        last, counted = self._runtimes.last_step, self._epochs.last_step
        # A test's scores lie at the best step, whose time stays the one at which it was trained.
        self._runtimes.add({step: max(0, at - self._origin) for step, at in contents.times.items() if step > last})
        self._epochs.add(contents.epochs)
        if counted < last and counted < self._epochs.last_step:
            self._recounts += 1

    def _begin(self, segment: Segment) -> None:
        started = Attempt(self.store, segment.attempt).record.get("started", 0.0)
        for column in self._columns():
            column.drop_after(segment.start)
        self._origin = started - (self._runtimes.values[-1] if self._runtimes.size else 0.0)
        self.starts[segment.attempt] = segment.start

    def _columns(self) -> list[Column]:
        return [*self.numbers.values(), *self._media.values(), self._runtimes, self._epochs]
