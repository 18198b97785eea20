"""A worker with the processes that it has started: whether they do anything, and ending them."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from runner.watchdog import helpers

_SAMPLE_SECONDS = 2.0
_FIRST_SAMPLE_SECONDS = 1.0  # into a pause, so that a run with short steps is never sampled
# A progress bar, Ray's threads and a loop that polls stay below these.
_IDLE_CORES = 0.1
_IDLE_BYTES_PER_SECOND = 100_000


class _Used(NamedTuple):
    time: float
    cpu_seconds: float
    moved_bytes: int
    is_debugged: bool


@dataclass
class Idleness:
    """For how long a worker that gives no sign of life has also neither computed, nor read, nor written."""

    seconds: float = 0.0
    is_working: bool = False  # as of the last sample
    _last: _Used | None = None

    def look(self, worker: psutil.Process, now: float, age: float) -> None:
        """`age` is the time since its last sign of life."""
        last = self._last
        if age < _FIRST_SAMPLE_SECONDS or (last and now - last.time < _SAMPLE_SECONDS):
            return
        used = self._last = _used(worker, now)
        if last is None:
            return
        passed = now - last.time
        # A sum falls when a process leaves, which is a sign of life too.
        computes = abs(used.cpu_seconds - last.cpu_seconds) > _IDLE_CORES * passed
        transfers = abs(used.moved_bytes - last.moved_bytes) > _IDLE_BYTES_PER_SECOND * passed
        self.is_working = computes or transfers
        self.seconds = 0.0 if self.is_working or used.is_debugged else self.seconds + passed


def _used(worker: psutil.Process, now: float) -> _Used:
    watchdog = psutil.Process()
    cpu_seconds = 0.0
    moved_bytes = 0
    is_debugged = False
    for process in {worker, *worker.children(recursive=True)} - {watchdog, *watchdog.children()}:
        with contextlib.suppress(psutil.Error), process.oneshot():
            our_seconds, our_bytes = helpers.used(process.pid)
            cpu_seconds += sum(process.cpu_times()[:4]) - our_seconds
            is_debugged |= process.status() == psutil.STATUS_TRACING_STOP
            if hasattr(process, "io_counters"):  # only Linux counts them
                counters = process.io_counters()
                moved_bytes += counters.read_chars + counters.write_chars - our_bytes
    return _Used(now, cpu_seconds, moved_bytes, is_debugged)


def kill(worker: psutil.Process) -> None:
    # A loader process that hangs inside its fork has not yet asked to end with the worker.
    forks = _forks_of(worker)
    worker.kill()
    for fork in forks:
        with contextlib.suppress(psutil.Error):
            fork.kill()


def _forks_of(worker: psutil.Process) -> list[psutil.Process]:
    """Its children that have not started another program."""
    forks = []
    with contextlib.suppress(psutil.Error):
        command = worker.cmdline()
        for child in worker.children():
            with contextlib.suppress(psutil.Error):
                if child.cmdline() == command:
                    forks.append(child)
    return forks
