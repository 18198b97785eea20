"""Sampling a worker's use of its GPU, the processor and memory, in a thread beside the step loop."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Protocol

import psutil

from runner.common import processes
from runner.records import system
from runner.records.attempts import Attempt
from runner.watchdog import helpers

_SHORTEST_SECONDS = 1.0  # between two samples, at the start
_USUAL_SECONDS = 10.0
_MOST_SHARE = 0.005  # of one core. A sample costs more where there are many processes, or large loaders.
_LAST_SAMPLE_SECONDS = 2.0  # a broken GPU's driver may never answer


class Gauge(Protocol):
    """What `Sampler` needs of a device."""

    def usage(self) -> system.Values: ...


class Sampler:
    """One rank's samples in one attempt. They are stored only by a flush, which is for another thread to call."""

    def __init__(self, attempt: Attempt, rank: int) -> None:
        self._store = attempt.store
        self._series = system.Series(attempt, rank)
        self._lock = threading.Lock()  # for the series
        self._has_news = False
        self._device: Gauge | None = None
        self._started = self._flushed = self._sampled = time.monotonic()
        self._cpu_seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._sample_until, args=(done,), name="runner-sampler", daemon=True)
        self._sampled = time.monotonic()
        self._cpu_seconds = sum(os.times()[:4])
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(_LAST_SAMPLE_SECONDS)

    def watch(self, device: Gauge) -> None:
        """Once the worker itself has started to use it."""
        self._device = device

    def flush_if_due(self) -> None:
        if time.monotonic() - self._flushed > system.period(self._store, self._flushed - self._started):
            self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._has_news:
                self._flushed = time.monotonic()
                self._series.write()
                self._has_news = False

    def _sample_until(self, done: threading.Event) -> None:
        helpers.name_this_thread("sampler")
        pause = _SHORTEST_SECONDS
        while not done.wait(pause):
            before = time.thread_time()
            self._sample()
            cost = time.thread_time() - before
            is_young = self._sampled - self._started < _USUAL_SECONDS
            # The first samples also pay for loading the GPU's library.
            pause = 2 * _SHORTEST_SECONDS if is_young else max(_USUAL_SECONDS, cost / _MOST_SHARE)
        if time.monotonic() - self._sampled > _SHORTEST_SECONDS:
            self._sample()

    def _sample(self) -> None:
        cpu_seconds, memory = _of_this_process_and_its_loaders()
        now = time.monotonic()
        seconds = now - self._sampled
        cores = max(0.0, cpu_seconds - self._cpu_seconds) / seconds
        self._sampled, self._cpu_seconds = now, cpu_seconds
        values = {"cpu_cores": cores, "cpu_percent": 100 * cores / processes.cores(), "memory_bytes": memory}
        if self._device:
            values |= self._device.usage()
        with self._lock:
            self._series.add(time.time(), seconds, values)
            self._has_news = True


def _of_this_process_and_its_loaders() -> tuple[float, int]:
    """The processor's seconds so far, also of children that have ended, and the bytes of memory now."""
    worker = psutil.Process()
    cpu_seconds = sum(os.times()[:4])
    memory = worker.memory_info().rss
    for child in worker.children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(child.pid) != os.getsid(0):  # such as the tracker process, where the command is the worker
                continue
            cpu_seconds += sum(child.cpu_times()[:4])
            memory += child.memory_full_info().uss  # the pages that a fork shares are counted once
    return cpu_seconds, memory
