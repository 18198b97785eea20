"""Reading what a run has stored since the last look, at a cost that does not grow with its age."""

import json
import time
from collections.abc import Iterator
from typing import Any

from runner.records import history, system
from runner.records.attempts import Attempt
from runner.records.history import Contents, Segment
from runner.storage import Store
from runner.tracking.trackers.base import Row, Start


class Rows:
    """A run's history as a list that only grows, so that a count says how far a tracker has come."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._tail = history.Tail(store)
        self._read: list[Segment] = []
        self._last_steps: dict[Segment, int] = {}
        self._earlier: dict[tuple[int, str], str] = {}
        self._started: dict[int, float] = {}
        self._reached: dict[int, float] = {}  # the runtime of each attempt's last row

    def new(self, *, thorough: bool = False) -> Iterator[list[Start | Row]]:
        """A segment at a time."""
        return self._tail.new(self._take, thorough=thorough)

    def origin(self, attempt: int) -> float:
        """The wall time at which the run would have begun, if there had been no gap before this attempt."""
        return self._start_of(attempt) - self._runtime_before(attempt)

    def _take(self, segment: Segment, contents: Contents) -> list[Start | Row]:
        attempt = segment.attempt
        started = self._start_of(attempt)
        before = self._runtime_before(attempt)
        taken: list[Start | Row] = []
        if not self._read or attempt > self._read[-1].attempt:
            self._earlier = self._values_from(segment.start)
            taken.append(Start(segment.start, started))
        merged: dict[int, dict[str, Any]] = {}
        for row in contents.rows:
            merged.setdefault(row.pop("step"), {}).update(row)
        for step, values in merged.items():
            at = contents.times.get(step, started)
            runtime = self._reached[attempt] = before + max(0.0, at - started)  # they come from two clocks
            fresh = {key: value for key, value in values.items() if not self._is_known(step, key, value)}
            taken.append(Row(attempt, step, at, runtime, values, fresh))
        self._last_steps[segment] = max(merged, default=-1)
        self._read.append(segment)  # only now, since reading may fail and be tried again
        return taken

    def _start_of(self, attempt: int) -> float:
        if attempt not in self._started:
            self._started[attempt] = Attempt(self.store, attempt).record.get("started") or time.time()
        return self._started[attempt]

    def _runtime_before(self, attempt: int) -> float:
        return max((runtime for earlier, runtime in self._reached.items() if earlier < attempt), default=0.0)

    def _is_known(self, step: int, key: str, value: Any) -> bool:
        return (step, key) in self._earlier and self._earlier[step, key] == json.dumps(value)

    def _values_from(self, start: int) -> dict[tuple[int, str], str]:
        values: dict[tuple[int, str], str] = {}
        for segment in self._read:
            if self._last_steps[segment] >= start:
                rows = (row for row in history.segment_rows(self.store, segment.name) if row["step"] >= start)
                values |= {(row["step"], key): json.dumps(value) for row in rows for key, value in row.items()}
        return values


class Samples:
    """The workers' samples of their GPU, processor and memory use."""

    def __init__(self, store: Store) -> None:
        self._attempt = Attempt(store, 1)  # the last one that was read
        self._seen: dict[tuple[int, int], float] = {}  # the latest time of each attempt and rank

    def new(self) -> list[system.Sample]:
        attempts = [self._attempt]
        while later := attempts[-1].successor():
            attempts.append(later)
        samples = [sample for attempt in attempts for sample in system.of_attempt(attempt)]
        samples = [each for each in samples if each.time > self._seen.get((each.attempt, each.rank), 0)]
        samples.sort(key=lambda each: each.time)
        self._attempt = attempts[-1]
        self._seen |= {(each.attempt, each.rank): each.time for each in samples}
        return samples
