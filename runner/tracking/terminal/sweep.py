"""A live sweep on the terminal: a table where there is one, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from runner.common.errors import StorageError
from runner.common.log import say
from runner.records import cadence, ranking, sweep
from runner.records.attempts import Attempt
from runner.records.cadence import Timer
from runner.records.journal import Journal, Trial
from runner.records.ranking import Row
from runner.storage import Store
from runner.tracking.terminal import leaderboard, notebook
from runner.tracking.terminal.tables import best_text

if TYPE_CHECKING:
    from rich.live import Live

_LINE_SECONDS = 10.0
_LEADERS, _RUNNING = 5, 12


class SweepConsole:
    """Shows the leading trials and those under way, and says how each one ended."""

    def __init__(self, journal: Journal, goal: tuple[str, str], points: int | None, repeats: int) -> None:
        self.journal = journal
        self.metric, self.mode = goal
        self.planned = f" of {points * repeats}" if points else ""
        self._leaders: list[list[Row]] = []
        self._total = (points or 0) * repeats
        self._live: Live | None = None
        self._panel: notebook.Panel | None = None
        pace = cadence.of(journal.store)
        self._looks = Timer(max(0.5, pace.orders), at_once=False)
        self._tables = Timer(max(0.5, pace.news))
        self._progress: dict[str, _TrialProgress] = {}
        self._printed = time.monotonic()
        for point in journal.points:
            self._rank(point)

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        if notebook.is_open():
            self._panel = notebook.Panel("Starting Ray.")
            yield
            self._panel.show(self._fraction, f"{self._ended}{self.planned} trials ended")
            return
        if not sys.stdout.isatty():
            yield
            return
        from rich.console import Console
        from rich.live import Live

        with Live("Starting Ray.", console=Console(file=sys.stdout), transient=True, auto_refresh=False) as self._live:
            self._live.refresh()
            yield

    @property
    def _ended(self) -> int:
        return len(self.journal.trials) - len(self.journal.unended)

    @property
    def _fraction(self) -> float:
        return self._ended / max(self._total, len(self.journal.trials), 1)

    def ended(self, trial: Trial) -> None:
        self._rank(self.journal.points[trial.point])
        row = self._row(trial)
        if not (self._live or self._panel) or row["error"]:
            self._say(
                f"{trial.name} {leaderboard.state_text(row)} at step {row['step']}  "
                f"{leaderboard.params_text(trial.params)}  {_detail(row)}"
            )

    def exploited(self, trial: Trial) -> None:
        taken = trial.lineage[-1]
        self._say(
            f"{trial.name} takes {taken['donor']}'s state at step {taken['step']}  "
            f"{leaderboard.params_text(trial.params)}"
        )

    def refresh(self, active: list[str]) -> bool:
        """Returns whether it was time to."""
        if not self._looks.is_due():
            return False
        is_wanted = self._live or self._panel or time.monotonic() - self._printed >= _LINE_SECONDS
        if is_wanted and self._tables.is_due():
            with contextlib.suppress(StorageError):
                self._show(self._running(active[:_RUNNING]), len(active))
        return True

    def _running(self, names: list[str]) -> list[Row]:
        store = self.journal.store
        self._progress = {name: self._progress.get(name) or _TrialProgress(store.child(name)) for name in names}
        return [sweep.live_row(self.journal.trials[name], self.metric, self._progress[name].read()) for name in names]

    def _show(self, running: list[Row], count: int) -> None:
        headline = f"{self._ended}{self.planned} trials ended, {count} under way"
        if self._panel:
            self._panel.show(self._fraction, f"{headline}\n\n{self._table(running)}")
        elif self._live:
            from rich.text import Text

            self._live.update(
                Text(f"{headline}\n\n{self._table(running)}", no_wrap=True, overflow="ellipsis"), refresh=True
            )
        else:
            places = ", ".join(f"{row['name']} at step {row['step']}" for row in running)
            self._say(f"{headline}: {places or 'none'}")

    def _table(self, running: list[Row]) -> str:
        return leaderboard.trials_table([*self._leaders, *([row] for row in running)], self.metric)

    def _rank(self, point: list[Trial]) -> None:
        if not all(trial.end for trial in point):
            return
        rows = [self._row(trial) for trial in point]
        if ranking.tier(rows) == ranking.COMPLETE:
            self._leaders = ranking.ranked([*self._leaders, rows], self.mode)[:_LEADERS]

    def _row(self, trial: Trial) -> Row:
        return sweep.row(self.journal.store, trial, self.metric)

    def _say(self, text: str) -> None:
        self._printed = time.monotonic()
        say(text.rstrip())


class _TrialProgress:
    """A running trial's latest progress, in one request for as long as it moves."""

    def __init__(self, store: Store) -> None:
        self._attempt = Attempt.latest(store) or Attempt(store, 1)
        self._latest: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        progress = self._attempt.progress
        if not progress or progress == self._latest:
            newest = self._attempt.newest()
            if newest is not self._attempt:
                self._attempt = newest
                progress = newest.progress
        self._latest = progress or self._latest
        return self._latest


def _detail(row: Row) -> str:
    if not row["error"]:
        return best_text(row["best"])
    lines = row["error"].strip().splitlines()
    return lines[-1] if row["cause"] == "bug" else lines[0]  # a traceback ends with its error
