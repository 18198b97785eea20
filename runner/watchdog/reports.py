"""A watchdog's traffic with the run directory: its worker's heartbeat goes out, and the other ranks' come in."""

import contextlib
import dataclasses
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from runner.common.errors import StorageError
from runner.records import cadence
from runner.records.attempts import Attempt, Failure
from runner.watchdog.blame import Sighting
from runner.watchdog.heartbeat import Phase
from runner.watchdog.orders import Orders

_STORAGE_SECONDS = 8.0
_SILENCE_SECONDS = 10.0  # beyond a watchdog's own period
_STACKS_SECONDS = 3.0
_HANG = "hang"  # the token of a request for the stacks of a run that hangs


class Reports:
    """What one watchdog stores and reads. Its callers go through `attempt_to`, since storage may hang."""

    def __init__(self, attempt: Attempt, orders: Orders) -> None:
        self._attempt = attempt
        self._orders = orders
        self._other_ranks = sorted(set(range(orders.world_size)) - {orders.rank})
        self.period = cadence.of(attempt.store).pulse  # the longest between two reports
        self._thread: threading.Thread | None = None
        self._answered: str | None = None  # the last request for stacks
        self._answered_at: int | None = None  # the worker's count of progress then
        self._silent: list[int] = []
        self._periods: dict[int, float] = {}  # that each other rank has named
        self._heard: dict[int, tuple[float, float]] = {}  # each rank's last report, and when we first saw it

    @property
    def is_waiting(self) -> bool:
        """For storage that has not answered an earlier request."""
        return self._thread is not None and self._thread.is_alive()

    def attempt_to(self, work: Callable[[], object], extra_seconds: float = 0) -> bool:
        """Returns whether it got done. A mount that hangs the worker must not hang its watchdog too."""
        done = threading.Event()

        def run() -> None:
            with contextlib.suppress(StorageError, psutil.NoSuchProcess, BrokenPipeError):
                if not self._attempt.is_anothers(self._orders.lease):
                    work()
                done.set()

        if not self.is_waiting:
            self._thread = threading.Thread(target=run, daemon=True)
            self._thread.start()
            self._thread.join(_STORAGE_SECONDS + extra_seconds)
        return done.is_set()

    def send(self, sighting: Sighting, step: int, ticks: int, *, ended: bool = False) -> None:
        record = dataclasses.asdict(sighting) | {
            "step": step,
            "ticks": ticks,
            "time": time.time(),
            "every": self.period,
            "world_size": self._orders.world_size,
            "host": socket.gethostname(),
            "node": self._orders.node,
            "pid": self._orders.pid,
            "answered": self._answered,
            "answered_at": self._answered_at,
            "ended": ended,
        }
        self._attempt.record_heartbeat(self._orders.rank, record)

    def answer_request(self, take_stacks: Callable[[], str], ticks: int) -> None:
        token = self._attempt.asked("stacks")
        if token != self._answered:
            self._attempt.record_stacks(self._orders.rank, take_stacks())
            self._answered = token
            self._answered_at = ticks

    def record_hang(self, hang: Failure, stacks: str) -> None:
        attempt = self._attempt
        attempt.record_hang(hang, self._orders.rank)
        attempt.record_stacks(self._orders.rank, stacks)
        attempt.ask("stacks", _HANG)

    def await_stacks(self) -> None:
        """Returns once the other ranks have stored their stacks of a hang too, or have had the time to."""
        awaited = [rank for rank in self._other_ranks if rank not in self._silent]
        deadline = time.monotonic() + _STACKS_SECONDS + self.period
        while awaited and time.monotonic() < deadline:
            time.sleep(max(0.1, self._attempt.store.poll_seconds / 2))
            records = self._heartbeats(awaited)
            awaited = [rank for rank in awaited if records.get(rank, {}).get("answered") != _HANG]

    def others(self, now: float) -> tuple[list[Sighting], list[int]]:
        """The other ranks, and those whose watchdogs have fallen silent since `forget_others`."""
        records: dict[int, dict[str, Any]] = {}
        self.attempt_to(lambda: records.update(self._heartbeats(self._other_ranks)))
        sightings = []
        silent = []
        for rank in self._other_ranks:
            stamp = records[rank]["time"] if rank in records else 0.0
            if rank not in self._heard or self._heard[rank][0] != stamp:
                self._heard[rank] = (stamp, now)
            if rank in records:
                self._periods[rank] = records[rank].get("every", 0)
            if now - self._heard[rank][1] > _SILENCE_SECONDS + self._periods.get(rank, 0):
                silent.append(rank)
            elif rank in records:
                fields = {field.name: records[rank][field.name] for field in dataclasses.fields(Sighting)}
                sightings.append(Sighting(**fields))
            else:
                sightings.append(Sighting(rank, str(Phase.START_UP), age=0, overdue=-1, collectives=0, waiting=False))
        self._silent = silent
        return sightings, silent

    def forget_others(self) -> None:
        self._heard.clear()

    def _heartbeats(self, ranks: list[int]) -> dict[int, dict[str, Any]]:
        records = {rank: self._attempt.heartbeat(rank) for rank in ranks}
        return {rank: record for rank, record in records.items() if record}
