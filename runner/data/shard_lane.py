"""Reading some items of a `runner.Shards` one after another, ahead of their use, through passing faults."""

import contextlib
import itertools
import pickle
import random
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from runner.common.errors import ConfigError, RunnerError, may_pass
from runner.common.log import alert, say, warn
from runner.common.private import hold_thread_locals
from runner.data import own_generators, shard_forks, shards
from runner.data.shard_samples import Packed, pack

_PAUSES = (0.1, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0)  # before each new try, after an error from a disk or a network
_DOUBTFUL_PAUSES = (0.1, 0.5)  # after any other, since a library may report a lost connection as damaged data
_LOOK_SECONDS = 0.1


class Lane:
    """A thread that reads, and the samples that it has ready."""

    def __init__(
        self, read: Callable[[Any], Iterable[Any]], items: Iterable[tuple[int, Any]], *, skip: int, lenient: bool
    ) -> None:
        """`items` come with their places in the lap.

        The first `skip` samples of the first are not wanted. It is an error if it has fewer, unless `lenient`.
        """
        self._is_lenient = lenient
        self._read = read
        self._ready: deque[Packed] = deque()
        self._changed = threading.Condition()
        self._room = 0  # how many samples may be ready
        self._wanted = 0
        self._has_ended = False
        self._error: BaseException | None = None
        self._closed = threading.Event()
        self._progress = 0
        self._label = ""
        self._next = 0  # the number in its item of the next sample to keep
        self._reader = shard_forks.Reader()
        # A fork would destroy what libraries keep for the other threads, and PyAV's converter then waits for ever.
        self._thread_locals = [hold_thread_locals()]
        self.thread = threading.Thread(target=self._run, args=(items, skip), name=shard_forks.THREAD, daemon=True)

    def allow(self, room: int) -> None:
        """Read until so many samples are ready."""
        with self._changed:
            self._room = room
            self._changed.notify_all()
        if self.thread.ident is None:
            self.thread.start()

    def peek(self, count: int, tick: Callable[[], None], patience: float) -> list[Packed]:
        """The next samples, which are fewer only at the lane's end. `tick` is called while reading progresses."""
        seen = self._progress
        complain_at = time.monotonic() + patience
        with self._changed:
            self._wanted = count
            while not self._changed.wait_for(lambda: len(self._ready) >= count or self._has_ended, _LOOK_SECONDS):
                if self._progress != seen:
                    seen = self._progress
                    complain_at = time.monotonic() + patience
                    tick()
                elif time.monotonic() > complain_at:
                    complain_at = float("inf")
                    alert(f"Reading {self._label} has given no sample for {patience:.0f} s{self._whereabouts()}.")
            if self._error and len(self._ready) < count:
                raise self._error
            return list(itertools.islice(self._ready, count))

    def take(self, count: int) -> list[Packed]:
        """Of those that `peek` has shown."""
        with self._changed:
            taken = [self._ready.popleft() for _ in range(count)]
            self._changed.notify_all()
        return taken

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._ready.clear()
            self._changed.notify_all()

    def join(self, deadline: float) -> None:
        if self.thread.is_alive():
            self.thread.join(max(0.0, deadline - time.monotonic()))

    def _whereabouts(self) -> str:
        """The line of `read` that this lane is at."""
        frame = sys._current_frames().get(self.thread.ident or 0)  # noqa: SLF001
        stack = traceback.extract_stack(frame) if frame else []
        for outer, inner in itertools.pairwise(stack):
            if outer.filename in (__file__, shards.__file__) and inner.filename not in (__file__, shards.__file__):
                return f", at {inner.filename}:{inner.lineno} in {inner.name}"
        return ""

    def _run(self, items: Iterable[tuple[int, Any]], skip: int) -> None:
        try:
            self._thread_locals.append(hold_thread_locals())
            for place, item in items:
                if self._closed.is_set():
                    return
                self._label = shards.label(item)
                self._next = skip
                self._read_with_retries(place, item)
                skip = 0
        except BaseException as error:
            self._error = error
        finally:
            self._thread_locals.clear()
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def _read_with_retries(self, place: int, item: Any) -> None:
        failures = 0  # since the last new sample
        while not self._closed.is_set():
            before = self._next
            try:
                self._read_item(place, item)
                return
            except Exception as error:
                failures = failures if self._next == before else 0
                pauses = _pauses_after(error)
                if failures >= len(pauses):
                    error.add_note(f"(in reading {self._label}, at its sample {self._next})")
                    raise
                if not failures:
                    alert(
                        f"Reading {self._label} failed at its sample {self._next} ({type(error).__name__}: {error}). "
                        "Trying again."
                    )
            self._pause(pauses[failures])
            failures += 1

    def _pause(self, seconds: float) -> None:
        """It counts as progress, since the retries have a limit of their own."""
        for _ in range(round(seconds / _LOOK_SECONDS)):
            self._progress += 1
            self._closed.wait(_LOOK_SECONDS)

    def _read_item(self, place: int, item: Any) -> None:
        with self._reader.calling_read():
            samples = shards.samples_of(self._read, item)
        try:
            for number in itertools.count():
                if not self._wait_for_room():
                    return
                with self._reader.calling_read():
                    sample = next(samples, _END)
                self._progress += 1
                if sample is _END:
                    break
                if number == self._next:
                    self._keep(pack(sample, place, number, self._label))
        finally:
            with self._reader.calling_read(), contextlib.suppress(Exception):
                getattr(samples, "close", lambda: None)()
        if number < self._next:
            change = f"{self._label} now ends after {number} samples, and it had at least {self._next}."
            if not self._is_lenient:
                raise ConfigError(f"{change} Has the data changed? `read` must give the same samples each time.")
            say(f"{change} The lap goes on with the next item.")

    def _wait_for_room(self) -> bool:
        with self._changed:
            while len(self._ready) >= self._room and not self._closed.is_set():
                self._changed.wait()
        return not self._closed.is_set()

    def _keep(self, packed: Packed) -> None:
        self._next += 1
        with self._changed:
            self._ready.append(packed)
            if len(self._ready) == self._wanted:
                self._changed.notify_all()


@contextlib.contextmanager
def watching_generators(read: object) -> Iterator[None]:
    """While the training thread only waits for the lanes, whatever is drawn is drawn by `read`."""
    own = [part.value for part in own_generators.find({"read": read}).values()]
    global_before, own_before = _global_states(), list(map(own_generators.checksum, own))
    yield
    if _global_states() != global_before:
        _warn_of_drawing("the global random generators")
    elif list(map(own_generators.checksum, own)) != own_before:
        _warn_of_drawing("a random generator that outlasts the item")


def _warn_of_drawing(source: str) -> None:
    warn(
        f"The `read` of runner.Shards uses {source}. It runs in threads beside training, so its samples cannot be "
        "repeated, and a resume may repeat some and miss others. Do random work in `decode`, or make a generator in "
        "`read` with a seed that depends only on the item."
    )


def _global_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _pauses_after(error: Exception) -> tuple[float, ...]:
    if may_pass(error) or getattr(error, "may_pass", False):
        return _PAUSES
    return () if isinstance(error, RunnerError | FileNotFoundError | MemoryError) else _DOUBTFUL_PAUSES


_END = object()
