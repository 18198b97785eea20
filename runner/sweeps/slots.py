"""Running the segments that a sweep's controller asks for, each in the actor of one of Tune's trials."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.tune.experiment import Trial

from runner.cluster import resources, waiting
from runner.cluster.jobs import installing
from runner.cluster.nodes import Need
from runner.cluster.private import gcs, same_runner
from runner.cluster.private.processes import why_it_died
from runner.cluster.watch import Lookout
from runner.common.errors import ConfigError, RunFailed, StorageError
from runner.common.log import say
from runner.lifecycle import node_checks
from runner.lifecycle.trial import Outcome, TrialSegment
from runner.records import lease
from runner.records.reports import Report
from runner.search.controller import SweepController
from runner.sweeps import private
from runner.sweeps.reservation import as_config, reservation
from runner.sweeps.tune_state import Snapshots

_LOOK_SECONDS = 1.0
_HALTED_LOOK_SECONDS = 0.1
_FALSE_STARTS = 5


@dataclass
class _Slot:
    segment: TrialSegment
    actor: Any = None  # once it has started
    lookout: Lookout | None = None  # likewise
    is_asked_to_stop: bool = False


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """Tune would bury our error in its own, or take it for a trial's."""

    @functools.wraps(method)
    def guarded(slots: "Slots", *arguments: object) -> Any:
        if slots.error:
            return None
        try:
            return method(slots, *arguments)
        except Exception as error:
            slots.fail(error)
            return None

    return guarded


class Slots:
    """The segments that are under way. Tune's hooks call this, and it passes each event on to `sweep`."""

    def __init__(self, sweep: SweepController, snapshots: Snapshots, embedded: bool, tick: Callable[[], bool]) -> None:
        config = sweep.plan.example
        self.sweep = sweep
        self.snapshots = snapshots
        self.on_tick = tick
        self.embedded = embedded
        self.lease = lease.holder(sweep.store)
        self.workers = config.workers
        self.need = resources.need(config.workers, embedded)
        self.direct = self.workers.most == 1  # a trial trains in its own actor, with no Ray Train
        self.slots: dict[str, _Slot] = {}  # by Tune's trial id
        self.pool = private.ActorPool(reservation(as_config(self._actors_need())))
        self.error: Exception | None = None
        self._wait = waiting.Wait(config.guards.startup, self.need)
        self._limit = self._concurrency()
        self._looked = time.monotonic()
        self._false_starts = 0
        self._runners = same_runner.TrialCheck()

    @property
    def is_over(self) -> bool:
        return self.error is not None or self.sweep.is_over

    @_guarded
    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        segment = self._next_segment()
        if not segment:
            return None
        self.slots[trial_id] = _Slot(segment)
        return {"trial": segment.name} | as_config(self._actors_need())

    @_guarded
    def start(self, trial: Trial) -> None:
        if slot := self.slots.get(trial.trial_id):
            slot.actor = private.actor_of(trial)
            self._runners.check(slot.actor)
            self._false_starts = 0
            self._assign(slot)
        else:
            ray.kill(private.actor_of(trial))

    @_guarded
    def receive(self, trial: Trial, message: Report | Outcome) -> None:
        slot = self.slots.get(trial.trial_id)
        if not slot:
            return
        if isinstance(message, Report):
            slot.actor.answer.remote(self.sweep.hear(slot.segment.name, message))
            return
        if message.state == "unfit":
            raise ConfigError(message.error)
        del self.slots[trial.trial_id]
        self.sweep.close(slot.segment.name, message)
        self._wait.end()  # a short trial may come and go between two looks
        if not message.spent:
            self._go_on(trial.trial_id, slot.actor)
        self._tend_pool(reuse=not message.spent)

    @_guarded
    def lose(self, trial: Trial) -> None:
        slot = self.slots.pop(trial.trial_id, None)
        if not slot:
            return
        cause = private.error_of(trial)
        if slot.actor:
            self.sweep.lose(slot.segment.name, f"Its process died.{why_it_died(cause)}")
            return
        # An idle actor went with its node, which is no fault of the trial's.
        self.sweep.close(slot.segment.name, Outcome("stopped"))
        if installing.is_failure(cause):
            raise RunFailed(installing.failure(cause))
        self._false_starts += 1
        if self._false_starts > _FALSE_STARTS + self._limit:
            same_runner.check_nodes()
            raise RunFailed(f"Ray cannot start a trial's process: {cause}")

    @_guarded
    def tick(self) -> None:
        self._tend_pool(reuse=True)
        self.snapshots.tend()
        if self.on_tick():
            self._drop(list(self.slots))
        if time.monotonic() - self._looked > (_HALTED_LOOK_SECONDS if self.sweep.halted else _LOOK_SECONDS):
            self._looked = time.monotonic()
            with contextlib.suppress(StorageError):
                if self.sweep.halted:
                    self._stop()
                else:
                    self._look()

    def fail(self, error: Exception) -> None:
        self.error = error
        self._drop(list(self.slots))

    def leave(self) -> None:
        self._drop(list(self.slots))
        self.pool.close()
        if not self.direct:
            gcs.release_orphans()

    def _next_segment(self) -> TrialSegment | None:
        return self.sweep.next() if len(self.slots) < self._limit else None

    def _go_on(self, trial_id: str, actor: Any) -> None:
        """Gives an actor its next segment. Tune takes as long to end a trial and begin one as a small segment does."""
        if not all(slot.actor for slot in self.slots.values()):
            return  # an earlier segment is waiting for an actor, and Tune gives it this one
        if segment := self._next_segment():
            self.slots[trial_id] = _Slot(segment, actor)
            self._assign(self.slots[trial_id])

    def _assign(self, slot: _Slot) -> None:
        run = self.sweep.store.child(slot.segment.name)
        # Ray Train's driver passes on its own drains.
        slot.lookout = Lookout(run, slot.segment.lease, passes_on_drains=self.direct)
        paths = node_checks.data_paths(slot.segment.config, on_cluster=not self.embedded)
        segment = dataclasses.replace(slot.segment, sweep_lease=self.lease, paths=paths)
        slot.actor.assign.remote(segment, None if self.direct else self.need)

    def _tend_pool(self, reuse: bool) -> None:
        self.pool.reuse_next(reuse)
        self.pool.keep_warm(int(min(self._limit, self.sweep.work_left)) - len(self.slots))

    def _actors_need(self) -> Need:
        # Beside Ray Train, a trial's own actor reserves nothing that workers need, so it can never starve them.
        return self.need if self.direct else Need({gcs.HEAD: 0.001})

    def _concurrency(self) -> int:
        wanted = self.sweep.plan.settings.concurrency
        room = max(1, resources.room(self.need) // self.workers.most)
        return room if wanted == "auto" else min(room, wanted)

    def _look(self) -> None:
        self._limit = self._concurrency()
        if notice := gcs.take_notice():
            say(f"In a trial: {notice}")
        if not self.direct:
            gcs.release_orphans()
        are_up = [
            slot.lookout.are_up() for slot in self.slots.values() if slot.lookout
        ]  # a list: each must see a drain
        if any(are_up):
            self._wait.end()
        elif reason := self._wait.go_on(len(self.slots) * self.workers.fewest):
            raise RunFailed(reason)

    def _stop(self) -> None:
        for trial_id, slot in list(self.slots.items()):
            if not (slot.lookout and slot.lookout.may_have_steps_to_save()):
                self._drop([trial_id])
            elif not slot.is_asked_to_stop:
                lease.request_stop(self.sweep.store.child(slot.segment.name), slot.segment.lease)
                slot.is_asked_to_stop = True

    def _drop(self, trial_ids: list[str]) -> None:
        for slot in map(self.slots.pop, trial_ids):
            if slot.actor:
                ray.kill(slot.actor)
            self.sweep.abandon(slot.segment.name)
