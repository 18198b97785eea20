"""A run or a sweep that is looked at again and again, and remembers what cannot have changed."""

import time
from collections import Counter
from typing import Any

from runner.records import history, manifests
from runner.records.journal import Journal
from runner.records.manifests import Manifest
from runner.records.ranking import Row
from runner.records.run import RunDir
from runner.records.sweep import SweepDir, row
from runner.storage import Store
from runner.tracking.report.series import Series

_IMPORTANCE_SHARE = 0.05  # of the time, while trials are ending


class FollowedRun(RunDir):
    """Nothing that it tells costs more as its history grows."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._series = Series(store)
        self._starts: dict[int, int] = {}
        self._listed_at: int | None = -1
        self._catalogue: list[Manifest] = []
        self._catalogued: object = None  # what it was made from

    @property
    def series(self) -> Series:
        return self._series.catch_up()

    @property
    def values_held(self) -> int:
        return self._series.size

    @property
    def starts(self) -> dict[int, int]:
        """The step that each attempt began after."""
        latest = history.latest_attempt(self.store)
        if latest != self._listed_at:
            self._starts = {each.attempt: each.start for each in history.segments(self.store)}
            self._listed_at = latest
        return self._starts

    @property
    def checkpoints(self) -> list[Manifest]:
        """A manifest never changes, so each is read once."""
        listed = self.store.names("checkpoints"), self.starts
        if listed != self._catalogued:
            known = {each.name: each for each in self._catalogue}
            missing = []

            def get(name: str) -> Manifest | None:
                manifest = known.get(name) or manifests.read(self.store, name)
                if not manifest:  # it may yet come
                    missing.append(name)
                return manifest

            self._catalogue = manifests.surviving(self.store, history.horizon_of(self.starts), get)
            self._catalogued = None if missing else listed
        return self._catalogue


class FollowedSweep(SweepDir):
    """It reads each event of the journal once, and a trial's history only when its best has moved."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._events = Journal(store)
        self._at_best: dict[str, tuple[object, dict[str, float]]] = {}
        self._shares: dict[str, float] | None = None
        self._shares_after = -1  # how many trials had ended
        self._next_shares = 0.0

    def trial(self, name: str) -> Row | None:
        found = self._journal().trials.get(name)
        return row(self.store, found, self.record["metric"]) if found else None

    def endings(self) -> Counter[str]:
        """How often each trial had ended at the last look. A failed one may be tried again."""
        return Counter(event["trial"] for event in self._events.events if event["event"] == "end")

    def _journal(self) -> Journal:
        self._events.catch_up()
        return self._events

    def _importance(self, points: list[list[Row]]) -> dict[str, float] | None:
        ended = self.endings().total()
        began = time.monotonic()
        if ended != self._shares_after and (began >= self._next_shares or not self._events.unended):
            self._shares = super()._importance(points)
            self._shares_after = ended
            self._next_shares = began + (time.monotonic() - began) / _IMPORTANCE_SHARE
        return self._shares

    def _logged_at_best(self, trial: Row) -> dict[str, Any]:
        standing = trial["best"], trial["state"]
        known = self._at_best.get(trial["name"])
        if not known or known[0] != standing:
            known = self._at_best[trial["name"]] = standing, super()._logged_at_best(trial)
        return known[1]
