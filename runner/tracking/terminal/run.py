"""A live run on the terminal: a bar where there is one, and plain lines elsewhere."""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from runner.common import debugger
from runner.common.errors import StorageError
from runner.common.format import describe_values, duration, three_digits
from runner.common.log import WARNING, say, warn
from runner.records import cadence, logs
from runner.records.attempts import Attempt, Failure
from runner.records.cadence import Timer
from runner.storage import Store
from runner.tracking.terminal import notebook
from runner.watchdog import helpers

if TYPE_CHECKING:
    from rich.progress import Progress

_LINE_SECONDS = 10.0
_RATE_SECONDS = 30.0
_LAST_WORDS_SECONDS = 15.0  # a dead worker's watchdog may store them after the next attempt has begun


class Console:
    """Follows the run directory, so it shows a run the same way wherever the workers are."""

    def __init__(self, store: Store, *, relay: bool) -> None:
        """`relay` where the workers' output reaches the terminal only through their logs."""
        self.store = store
        self.relay = relay
        earlier = Attempt.latest(store)
        self.attempt = Attempt(store, earlier.number + 1 if earlier else 1)
        self._log = logs.LogReader(self.attempt.store)
        self._ended_logs: list[tuple[logs.LogReader, float]] = []  # each with the time until which it is read
        self._failure_shown = False
        self._samples: deque[tuple[float, float, int, float]] = deque()
        self._progress: dict[str, Any] = {}
        self._world_size: int | None = None
        self._cadence = cadence.of(store)
        self._looks = Timer(self._cadence.orders)
        self._other_ranks = Timer(self._cadence.other_ranks)
        self._watchdogs = Timer(self._cadence.backstop)
        self._lines = Timer(_LINE_SECONDS, at_once=False)
        self._bar: Progress | None = None
        self._panel: notebook.Panel | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def showing(self, also: Callable[[], None]) -> Iterator[None]:
        """`also` is called every `poll_seconds` or so, and must spare the storage itself."""
        done = threading.Event()

        def follow() -> None:
            helpers.name_this_thread("console")
            while not done.wait(max(0.2, self.store.poll_seconds)):
                with contextlib.suppress(StorageError):
                    also()
                    self.tick()

        thread = threading.Thread(target=follow, name="runner-console", daemon=True)
        with contextlib.ExitStack() as stack:
            if notebook.is_open():
                self._panel = notebook.Panel("starting")
                stack.callback(self._show_ending, self._panel)
            elif sys.stdout.isatty():
                self._bar = stack.enter_context(_bar())
                stack.enter_context(debugger.before_breakpoints(self._bar.stop))
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()
                with contextlib.suppress(StorageError):
                    self.refresh()

    def tick(self) -> None:
        if self._cadence.is_gentle and (not self._looks.is_due() or self._glance()):
            return
        self.refresh()

    def refresh(self) -> None:
        """Show all that there is."""
        with self._lock:
            following = self.attempt.successor()
            self._show_attempt()
            if following:
                self._ended_logs.append((self._log, time.monotonic() + _LAST_WORDS_SECONDS))
                self.attempt = following
                self._log = logs.LogReader(following.store)
                self._failure_shown = False
                self._samples.clear()
                self._progress = {}
                self._world_size = None
        if following:
            self.refresh()

    def _glance(self) -> bool:
        """Show the news in few requests. Returns False where the attempt has ended, and a full look is needed."""
        with self._lock:
            before = self._progress
            self._progress = self.attempt.progress
            is_training = self._progress.get("training")
            self._looks.seconds = self._cadence.news if is_training else self._cadence.orders
            has_moved = self._progress and self._progress != before
            if not has_moved and self._has_ended():
                return False
            if self.relay:
                self._relay_ended_logs()
                self._relay_due_logs()
            if is_training and not self._failure_shown:
                self._show_progress(self._progress)
            return True

    def _has_ended(self) -> bool:
        return bool(self.attempt.successor() or (not self._failure_shown and self.attempt.failure))

    def _relay_due_logs(self) -> None:
        self._world_size = self._world_size or self.attempt.world_size()
        if not self._world_size:
            return
        _relay(self._log.new_lines_of("rank", [0]))
        if self._other_ranks.is_due():
            _relay(self._log.new_lines_of("rank", range(1, self._world_size)))
        if self._watchdogs.is_due():
            _relay(self._log.new_lines_of("watchdog", range(self._world_size)))

    def _show_attempt(self) -> None:
        if self.relay:
            self._relay_ended_logs()
            _relay(self._log.new_lines())
        failure = self.attempt.failure
        if failure:
            self._show_failure(failure)
            return
        progress = self.attempt.progress
        if progress.get("training"):
            self._show_progress(progress)

    def _relay_ended_logs(self) -> None:
        readers = [reader for reader, _ in self._ended_logs]
        self._ended_logs = [(reader, until) for reader, until in self._ended_logs if time.monotonic() < until]
        for reader in readers:
            _relay(reader.new_lines())

    def _show_failure(self, failure: Failure) -> None:
        if self._failure_shown or failure.final:
            return
        self._failure_shown = True
        restart = f"Restarting in {failure.delay:g} s." if failure.delay else "Restarting."
        cause = failure.detail.splitlines()[-1:] if failure.kind == "transient" else []
        warn(" ".join([f"Attempt {self.attempt.number} ended.", failure.message, *cause, restart]))

    def _show_ending(self, panel: notebook.Panel) -> None:
        """A notebook keeps this, so it has no pace and no time left."""
        with contextlib.suppress(StorageError):
            progress = self.attempt.progress
            text = f"step {progress.get('step', 0)}  {describe_values(progress.get('values', {}), 3)}"
            panel.show(progress.get("progress", 0.0), text.rstrip())

    def _show_progress(self, progress: dict[str, Any]) -> None:
        now = time.monotonic()
        samples = self._samples
        # The pace goes by the worker's clock, since a record may be many seconds old when it is read.
        samples.append((now, progress.get("seconds", now), progress["step"], progress["progress"]))
        while len(samples) > 2 and now - samples[0][0] > _RATE_SECONDS:
            samples.popleft()
        _, seconds, steps, fraction = (last - first for first, last in zip(samples[0], samples[-1], strict=True))
        pace = f"{three_digits(steps / seconds)} steps/s" if steps else "waiting for a step"
        left = f"  {duration((1 - progress['progress']) * seconds / fraction)} left" if fraction > 0 else ""
        text = f"step {progress['step']}  {pace}{left}  {describe_values(progress['values'], 3)}".rstrip()
        if self._panel:
            self._panel.show(progress["progress"], text)
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], completed=progress["progress"], description=text)
        elif self._lines.is_due():
            say(f"{progress['progress']:.0%}  {text}")


def _relay(lines: Iterable[tuple[int, str]]) -> None:
    for rank, line in lines:
        stream = sys.stderr if line.startswith(WARNING) else sys.stdout
        stream.write(f"{logs.with_rank(rank, line)}\n")
        stream.flush()


def _bar() -> "Progress":
    from rich.console import Console as Terminal
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    text = TextColumn("{task.description}", markup=False)
    bar = Progress(
        BarColumn(20),
        TaskProgressColumn(),
        text,
        console=Terminal(file=sys.stdout),
        transient=True,
        refresh_per_second=5,
    )
    bar.add_task("starting", total=1)
    return bar
