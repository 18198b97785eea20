"""A sweep's record: every decision in order, and the table of trials that follows from them."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.common.errors import StorageError
from runner.common.log import warn
from runner.records.reports import Verdict
from runner.storage import FORMAT, Store

PART_EVENTS = 200
Event = dict[str, Any]


@dataclass
class Trial:
    """One run of a sweep, as the events so far leave it."""

    name: str
    point: int
    repeat: int
    params: dict[str, Any]
    started: bool = False
    reported: int = 0  # the last step that the scheduler has heard of
    order: Verdict = "continue"  # what it must do once it is at that step
    lineage: list[dict[str, Any]] = field(default_factory=list)  # each time that it took another trial's state
    heir: bool = False  # it has not reported since the last of those
    offer: dict[str, Any] | None = None  # its checkpoint that the scheduler may yet give to others
    end: dict[str, Any] | None = None
    trimmed: bool = False  # by the sweep's checkpoint limit


class Journal:
    """A sweep's events. The newest part is rewritten whole until it is full, since an object store cannot append."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.events: list[Event] = []
        self.trials: dict[str, Trial] = {}
        self.points: list[list[Trial]] = []
        self.unended: dict[str, Trial] = {}
        self._lines: list[str] = []  # of the newest part
        self._is_gathering = False
        self._has_unstored = False
        self.catch_up()

    def append(self, event: Event) -> None:
        part, place = divmod(len(self.events), PART_EVENTS)
        lines = [*self._lines[:place], json.dumps(event)]
        may_wait = self._is_gathering and len(lines) < PART_EVENTS
        if not may_wait:
            self._store_part(part, lines)
        self._has_unstored = may_wait
        self._lines = lines
        self._apply(json.loads(lines[-1]))

    @contextlib.contextmanager
    def in_one_write(self) -> Iterator[None]:
        """For events that nobody acts on before the block has ended."""
        self._is_gathering = True
        try:
            yield
        finally:
            self._is_gathering = False
            if self._has_unstored:
                self._store_part(len(self.events) // PART_EVENTS, self._lines)
                self._has_unstored = False

    def _store_part(self, part: int, lines: list[str]) -> None:
        header = json.dumps({"format": FORMAT, "events": len(lines)})
        self.store.put(_name(part), "\n".join([header, *lines, ""]).encode())

    def catch_up(self) -> None:
        """Apply the events that have been stored since the last look."""
        count = len([name for name in self.store.names("journal") if name.endswith(".jsonl")])
        for part in range(len(self.events) // PART_EVENTS, count):
            header, *events = _parse(self.store.get(_name(part)) or b"") or [{}]
            self.store.check_format(_name(part), header.get("format", FORMAT))
            if part < count - 1 and len(events) != PART_EVENTS:
                raise StorageError(
                    f"{self.store.label}/{_name(part)} is damaged. Each trial can still be read as a run."
                )
            if len(events) != header.get("events"):
                warn(f"The end of {self.store.label}/{_name(part)} is damaged. The sweep goes by what comes before it.")
            self._lines = list(map(json.dumps, events))
            for event in events[len(self.events) - part * PART_EVENTS :]:
                self._apply(event)

    def _apply(self, event: Event) -> None:
        self.events.append(event)
        kind = event["event"]
        if kind == "add":
            point = [Trial(name, len(self.points), at, event["params"]) for at, name in enumerate(event["trials"])]
            self.points.append(point)
            for trial in point:
                self.trials[trial.name] = self.unended[trial.name] = trial
        elif kind != "nudge":
            self._advance(self.trials[event["trial"]], event)
        for name, effect in event.get("effects", {}).items():
            trial = self.trials[name]
            trial.order = effect.get("order", trial.order)
            trial.offer = effect.get("offer", trial.offer)
            trial.params = effect.get("params", trial.params)
            if "inherit" in effect:
                trial.lineage.append(effect["inherit"] | {"params": trial.params})
                trial.heir = True

    def _advance(self, trial: Trial, event: Event) -> None:
        match event["event"]:
            case "run":
                trial.started = True
                trial.order = "continue"
                if trial.heir:
                    trial.reported = trial.lineage[-1]["step"]
            case "report":
                trial.reported = event["step"]
                trial.heir = False
            case "end":
                trial.end = event["end"]
                del self.unended[trial.name]
            case "retry":
                trial.end = None
                trial.started = False
                trial.trimmed = False
                trial.order = "continue"
                self.unended[trial.name] = trial
            case "trim":
                trial.trimmed = True


def _name(part: int) -> str:
    return f"journal/{part:06d}.jsonl"


def _parse(data: bytes) -> list[dict[str, Any]]:
    """The lines before the first damaged one."""
    records = []
    for line in data.splitlines():
        try:
            records.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            break
    return records
