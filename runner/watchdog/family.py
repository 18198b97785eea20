"""A worker with the processes that it has started: whether they do anything, and ending them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from runner.watchdog import helpers, loaders, private, sockets

_SAMPLE_SECONDS = 2.0
_FIRST_SAMPLE_SECONDS = 1.0  # into a pause, so that a run with short steps is never sampled
# A progress bar, Ray's threads and a loop that polls stay below these.
_IDLE_CORES = 0.1
_IDLE_BYTES_PER_SECOND = 100_000
_IDLE_ARRIVALS_PER_SECOND = 2  # of pages from a disk, or of data whose size is not known


class _Used(NamedTuple):
    time: float
    cpu_seconds: float
    moved_bytes: int
    major_faults: int
    traffic: sockets.Traffic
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
        moved = abs(used.moved_bytes - last.moved_bytes) + used.traffic.bytes_since(last.traffic)
        arrivals = abs(used.major_faults - last.major_faults) + used.traffic.arrivals_since(last.traffic)
        transfers = moved > _IDLE_BYTES_PER_SECOND * passed or arrivals > _IDLE_ARRIVALS_PER_SECOND * passed
        self.is_working = computes or transfers
        self.seconds = 0.0 if self.is_working or used.is_debugged else self.seconds + passed


def _used(worker: psutil.Process, now: float) -> _Used:
    watchdog = psutil.Process()
    cpu_seconds = 0.0
    moved_bytes = 0
    major_faults = 0
    is_debugged = False
    family = {worker, *worker.children(recursive=True)} - {watchdog, *watchdog.children()}
    for process in family:
        with contextlib.suppress(psutil.Error), process.oneshot():
            ours = helpers.used(process.pid)
            cpu_seconds += sum(process.cpu_times()[:4]) - ours.cpu_seconds
            major_faults += _major_faults(process.pid) - ours.major_faults
            is_debugged |= process.status() == psutil.STATUS_TRACING_STOP
            if hasattr(process, "io_counters"):  # only Linux counts them
                counters = process.io_counters()
                moved_bytes += counters.read_chars + counters.write_chars - ours.moved_bytes
                moved_bytes += counters.read_bytes + counters.write_bytes  # a mapped file shows only in these
    traffic = sockets.traffic([each.pid for each in family])
    return _Used(now, cpu_seconds, moved_bytes, major_faults, traffic, is_debugged)


def _major_faults(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[9])
    except OSError:
        return 0


def kill(worker: psutil.Process) -> None:
    # A loader process that hangs inside its fork has not yet asked to end with the worker.
    doomed = _forks_of(worker) + _served_loaders_of(worker)
    worker.kill()
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _served_loaders_of(worker: psutil.Process) -> list[psutil.Process]:
    """They end with their fork server, but a process of the user's may keep that alive."""
    found: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        for child in worker.children():
            with contextlib.suppress(psutil.Error):
                if any(word.startswith(private.FORK_SERVER_CODE) for word in child.cmdline()):
                    found.extend(filter(loaders.is_loader, child.children()))
    return found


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
