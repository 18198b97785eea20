"""`runner logs`: the stored output of a run's attempts, or of a sweep's trials."""

import re
import time
from collections.abc import Iterator

from runner.common.errors import ConfigError
from runner.common.format import plural
from runner.records import lease, logs
from runner.records.attempts import Attempt
from runner.records.journal import Journal
from runner.records.predictions import PredictionDir
from runner.records.sweep import SweepDir, open_any
from runner.storage import Store, open_store

_SHORTEST_PAUSE = 0.5
_COLOUR_OR_CONTROL = re.compile(r"(\x1b\[[0-9;]*m)|\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def lines(location: str, rank: int | None, *, follow: bool) -> Iterator[str]:
    """With `follow`, until no command has the run."""
    predictions = PredictionDir(open_store(location))
    stored = None if predictions.origin else open_any(location)
    store = stored.store if stored else predictions.work
    replay = _Trials(store, rank) if isinstance(stored, SweepDir) else _Attempts(store, rank)
    if rank is not None and isinstance(replay, _Attempts):
        _check_rank(store, rank)
    # Between two of its segments a trial has no lease of its own.
    owner = store.parent if follow and SweepDir(store.parent).exists else store
    while True:
        # Asked first, so that the last look comes after the last line.
        goes_on = follow and bool(lease.holder(owner)) and (owner is store or store.name in Journal(owner).unended)
        for line in replay.news():
            yield _COLOUR_OR_CONTROL.sub(r"\1", line)  # a log must not move the cursor, or give the terminal orders
        if not goes_on:
            return
        time.sleep(max(_SHORTEST_PAUSE, store.poll_seconds))


def _check_rank(run: Store, rank: int) -> None:
    most = max((each.world_size() or 0 for each in Attempt.all(run)), default=0)
    if most and rank >= most:
        raise ConfigError(f"There is no rank {rank}: it has had {plural(most, 'worker')}, counted from 0.")


class _Attempts:
    """Gives each line once: attempt after attempt, and within one the ranks in turn."""

    def __init__(self, run: Store, rank: int | None) -> None:
        self._run = run
        self._rank = rank
        self._readers: list[logs.LogReader] = []  # a dead worker's last words may come after the next attempt's first
        self._attempt: Attempt | None = None
        self._has_ended = False

    def news(self) -> Iterator[str]:
        shown = self._attempt.number if self._attempt else 0
        later = [each for each in Attempt.all(self._run) if each.number > shown]
        yield from self._of_the_latest()
        for attempt in later:
            self._attempt = attempt
            self._has_ended = False
            self._readers = [*self._readers[-1:], logs.LogReader(attempt.store, notes=True, rank=self._rank)]
            started = attempt.record.get("started")
            when = time.strftime(", begun %Y-%m-%d %H:%M:%S", time.localtime(started)) if started else ""
            yield f"== Attempt {attempt.number}{when}"
            yield from self._of_the_latest()

    def _of_the_latest(self) -> Iterator[str]:
        failure = self._attempt.failure if self._attempt and not self._has_ended else None
        for reader in self._readers:
            for rank, line in reader.new_lines():
                yield logs.with_rank(rank, line) if self._rank is None else line
        if self._attempt and failure:
            self._has_ended = True
            message, *rest = str(failure).splitlines() or [""]
            yield f"== Attempt {self._attempt.number} ended: {message.rstrip(':')}"
            if failure.kind == "hang":  # any other worker has written its own traceback
                yield from rest


class _Trials:
    def __init__(self, sweep: Store, rank: int | None) -> None:
        self._sweep = sweep
        self._rank = rank
        self._replays: dict[str, _Attempts] = {}
        self._over: set[str] = set()

    def news(self) -> Iterator[str]:
        for name, trial in Journal(self._sweep).trials.items():
            if not trial.started or (trial.end and name in self._over):
                continue
            if trial.end:
                self._over.add(name)
            replay = self._replays.setdefault(name, _Attempts(self._sweep.child(name), self._rank))
            yield from (f"[{name}] {line}" for line in replay.news())
