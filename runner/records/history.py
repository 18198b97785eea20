"""A run's logged values, as immutable segments from which readers hide abandoned steps."""

import contextlib
import itertools
import json
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from runner.common.log import warn
from runner.storage import FORMAT, Store

# The name alone says where an attempt began, so that no torn file can bring abandoned steps back.
_SEGMENT = re.compile(r"attempt-(\d+)-after-(\d+|start)-(\d+)\.jsonl")
_LATEST = "history/_latest.json"
T = TypeVar("T")
Count = tuple[int, float]  # a step, and the epochs that were done at it


class Segment(NamedTuple):
    """One file of rows."""

    attempt: int
    start: int  # the step that its attempt began after, or -1
    number: int
    name: str

    @classmethod
    def numbered(cls, attempt: int, start: int, number: int) -> "Segment":
        name = f"attempt-{attempt:04d}-after-{'start' if start < 0 else start}-{number:06d}.jsonl"
        return cls(attempt, start, number, name)

    def successor(self) -> "Segment":
        """The one that its attempt writes next."""
        return self.numbered(self.attempt, self.start, self.number + 1)


class Contents(NamedTuple):
    """What a segment holds."""

    rows: list[dict[str, Any]]
    times: dict[int, float]  # the wall time of each step. Earlier releases stored none.
    epochs: dict[int, float]  # the epochs done at a few steps, between which they grow evenly. Likewise.


class _Waiting(NamedTuple):
    row: dict[str, Any]
    time: float
    counted: Count | None


class Writer:
    """Rank 0's rows for one attempt. Safe to flush from another thread."""

    def __init__(self, store: Store, attempt: int, resumed_from: int | None) -> None:
        self._store = store
        self._segment = Segment.numbered(attempt, -1 if resumed_from is None else resumed_from, 0)
        self._rows: list[_Waiting] = []
        self._lock = threading.Lock()
        self._write([])
        store.put_record(_LATEST, {"attempt": attempt})

    def add(self, step: int, values: dict[str, Any], at: float | None = None, count: Count | None = None) -> None:
        """`at` is their wall time, if that is not now. `count` is this step's, or a near one's."""
        self._rows.append(_Waiting({"step": step, **values}, at or time.time(), count))

    def flush(self) -> None:
        with self._lock:
            if rows := self._rows[:]:
                self._write(rows)
                del self._rows[: len(rows)]

    def _write(self, rows: list[_Waiting]) -> None:
        # The times lie in the header, so that the rows of a step that is done again come out the same.
        times = {each.row["step"]: round(each.time, 3) for each in rows}
        header = {"format": FORMAT, "rows": len(rows), "times": times, "epochs": _epoch_ends(rows)}
        lines = "".join(json.dumps(row) + "\n" for row in [header, *(each.row for each in rows)])
        self._store.put(f"history/{self._segment.name}", lines.encode())
        self._segment = self._segment.successor()


def _epoch_ends(rows: list[_Waiting]) -> dict[int, float]:
    """Within an epoch, the steps between these two lie on a line."""
    known = [each.counted for each in rows if each.counted]
    ends: dict[int, float] = {}
    for _, group in itertools.groupby(known, lambda pair: math.ceil(pair[1])):
        steps = list(group)
        ends.update([steps[0], steps[-1]])
    return ends


def horizon(store: Store) -> Callable[[int], float]:
    """A function from an attempt to its last step that still counts: later attempts redid the rest."""
    return horizon_of({attempt: start for attempt, start, _, _ in segments(store)})


def horizon_of(starts: dict[int, int]) -> Callable[[int], float]:
    """The same, from the step that each attempt began after."""
    return lambda attempt: min((start for later, start in starts.items() if later > attempt), default=math.inf)


def read(store: Store) -> list[dict[str, Any]]:
    """One row for each step that has values, in order."""
    rows: dict[int, dict[str, Any]] = {}
    for row in surviving_rows(store):
        rows.setdefault(row["step"], {}).update(row)
    return [{"step": step} | dict(sorted(rows[step].items())) for step in sorted(rows)]


def surviving_rows(store: Store) -> Iterator[dict[str, Any]]:
    """As they were written. Of two values for one step and key, the later counts."""
    last_step = horizon(store)
    for attempt, _, _, name in segments(store):
        limit = last_step(attempt)
        yield from (row for row in segment_rows(store, name) if row["step"] <= limit)


def segments(store: Store) -> list[Segment]:
    matches = filter(None, map(_SEGMENT.fullmatch, store.names("history")))
    return sorted(
        Segment(int(match[1]), -1 if match[2] == "start" else int(match[2]), int(match[3]), match[0])
        for match in matches
    )


def latest_attempt(store: Store) -> int | None:
    """The one that has last begun to write. Unlike a listing, this costs no more as the history grows."""
    return (store.get_record(_LATEST) or {}).get("attempt")


def segment_rows(store: Store, segment: str) -> list[dict[str, Any]]:
    return _checked(store, segment, store.get(f"history/{segment}") or b"")[1]


def contents(store: Store, segment: str) -> Contents | None:
    """None for one that has not been written."""
    data = store.get(f"history/{segment}")
    if data is None:
        return None
    header, rows = _checked(store, segment, data)
    times, epochs = ({int(step): each for step, each in header.get(key, {}).items()} for key in ("times", "epochs"))
    return Contents(rows, times, epochs)


class Tail:
    """Gives each segment once, in order, at a cost that does not grow with their number."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: Segment | None = None
        self._listed_at: int | None = -1  # the latest attempt, when the folder was last listed

    def new(self, take: Callable[[Segment, Contents], T], *, thorough: bool = False) -> Iterator[T]:
        """What `take` makes of each. The folder is listed once for each attempt, and for a `thorough` look."""
        latest = latest_attempt(self._store)
        if thorough or latest != self._listed_at:
            for segment in segments(self._store):
                if not self._last or segment > self._last:  # else given already, or from a replaced worker
                    yield self._give(take, segment, contents(self._store, segment.name) or Contents([], {}, {}))
            self._listed_at = latest
            return
        while self._last:
            segment = self._last.successor()
            found = contents(self._store, segment.name)
            if found is None:
                return
            yield self._give(take, segment, found)

    def _give(self, take: Callable[[Segment, Contents], T], segment: Segment, found: Contents) -> T:
        taken = take(segment, found)
        self._last = segment  # only now, since taking may fail and be tried again
        return taken


def _checked(store: Store, segment: str, data: bytes) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Its header and its rows."""
    name = f"history/{segment}"
    header, *lines = _parse_all((data or b"\n").splitlines())
    store.check_format(name, header.get("format", FORMAT))
    rows = [row for row in lines if isinstance(row.get("step"), int)]
    if len(rows) != header.get("rows"):
        warn(f"{store.label}/{name} is damaged; {len(rows)} of its rows could be read.")
    return header, rows


def _parse_all(lines: list[bytes]) -> list[dict[str, Any]]:
    with contextlib.suppress(ValueError):  # one call is several times faster, where nothing is damaged
        rows = json.loads(b"[%s]" % b",".join(lines))
        if set(map(type, rows)) == {dict}:
            return rows
    return list(map(_parse, lines))


def _parse(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except ValueError:
        return {}
    return row if isinstance(row, dict) else {}
