"""The watchdog process: it reports one worker's heartbeat, names it when it stalls and ends it when it hangs."""

import contextlib
import dataclasses
import math
import os
import select
import signal
import sys
import time

import psutil
from propcache.api import cached_property

from runner.common import processes
from runner.lifecycle import hangs
from runner.records import logs
from runner.records.attempts import Attempt, Failure
from runner.records.cadence import Timer
from runner.storage import open_store
from runner.watchdog import blame, places, shared, signals, stacks, standby
from runner.watchdog.blame import Sighting
from runner.watchdog.ending import Ending, tell
from runner.watchdog.heartbeat import Heartbeat, Phase
from runner.watchdog.orders import Orders
from runner.watchdog.output import Output
from runner.watchdog.reports import Reports
from runner.watchdog.stalls import Pace
from runner.watchdog.stops import PendingStop

_INTERVAL = 0.1
_SUSPENDED_SECONDS = 2.0  # a longer gap between two looks was Ctrl-Z or a closed lid, and is no hang
_CROWDED_SECONDS = 0.25  # and one longer than this was a busy machine, and is no stall
_STANDBY_SECONDS = 2.0
_STANDBY_SECONDS_AT_START_UP = 60.0  # where loading a library may hold the GIL for long
# From so long before a worker's limit until so long after it, a verdict needs fresh reports from every rank.
_PRESSING_BEFORE, _PRESSING_AFTER = 10.0, 45.0
_LEAVE_SECONDS = 2.0


class Monitor:
    """Watches one worker until it dies, or until the worker dismisses it."""

    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self.attempt = Attempt(open_store(orders.location), orders.attempt)
        self.reports = Reports(self.attempt, orders)
        self.heartbeat = Heartbeat(orders.heartbeat)
        self.standby = standby.Standby(orders)
        self.stop = PendingStop(orders, self.attempt, self.reports, self.heartbeat)
        self.ending = Ending(orders, self.reports, self.heartbeat, self._worker_lives)
        self.now = 0.0
        memory = shared.load(orders.memory)  # a dead watchdog's, so that a hang under way keeps its age
        self.ticks: int = memory.get("ticks", -1)
        self.age: float = memory.get("age", 0.0)
        self.pace = Pace(**memory.get("pace", {}))
        # As they were at the last sign of life, or have been found since.
        self.phase = self.heartbeat.phase
        self.warm = self.heartbeat.warm
        self.stacks: str | None = None
        self.frozen = False
        self.waiting = False  # in a collective of the user's own
        self._has_explained_the_wait = False
        self._pulses = Timer(self.reports.period)
        self._reported: Sighting | None = None
        self._reported_warm = self.warm

    @cached_property
    def worker(self) -> psutil.Process:
        """Not needed for the last words of one that died before this process was up."""
        return psutil.Process(self.orders.pid)

    def watch(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess, BrokenPipeError):  # the worker has died meanwhile
            self._watch()

    def _watch(self) -> None:
        ctrl_c: list[float] = []
        signal.signal(signal.SIGINT, lambda *_: ctrl_c.append(time.monotonic()))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        looked = time.monotonic()
        reported = -math.inf
        while self._worker_lives(_INTERVAL):
            # A worker that is stuck in native code cannot act on a second Ctrl-C, so we do it.
            if self.orders.interrupt and len(ctrl_c) > 1 and looked > ctrl_c[1] + _LEAVE_SECONDS:
                self.ending.kill(self.worker)
                break
            if self.orders.stands_in_for and not standby.is_on_duty(self.orders.stands_in_for):
                sys.exit()
            passed = time.monotonic() - looked
            looked += passed
            self._look(passed)
            if self.now - reported < max(0.5, self.attempt.store.poll_seconds):
                continue
            reported = self.now
            self._weigh_a_stop()
            hang = self._examine() if self.report_if_due() else None
            if hang:
                self.standby.dismiss()
                self.ending.end(self.worker, hang, self.stacks or "")
                break
            self._look_for_a_stall()
            self._remember()
            if self.age > (_STANDBY_SECONDS if self.warm else _STANDBY_SECONDS_AT_START_UP):
                self.standby.keep_if_needed()

    def report_if_due(self) -> bool:
        """Returns whether it was."""
        if not self._pulses.is_due() and not self._is_pressing():
            return False
        if not self.reports.attempt_to(self._report):
            self._pulses.hasten()
        return True

    def after_death(self) -> None:
        """Pass on the worker's last words."""
        self.standby.dismiss()
        orders = self.orders
        output = Output(self.attempt.store, orders.rank, orders.output)
        output.relay(final=True)
        crash = stacks.of_a_crash(orders.dump)
        if crash:
            message = f"Rank {orders.rank} crashed in native code after step {self.heartbeat.step}."
            stack = stacks.crashed_thread(crash)
            text = f"{message} {crash.splitlines()[0]}\n{stack}".rstrip()
            output.write(f"{text}\n")
            self.reports.attempt_to(lambda: self.attempt.record_stacks(orders.rank, crash))
            if not orders.node and not orders.supervised:  # it was the driver too, so nobody else is left to tell
                failure = Failure("lost", message, 0, detail=stack, final=True)
                self.reports.attempt_to(lambda: self.attempt.record_failure(failure))
                tell(f"{text}\nThe same command continues the run.")
        self.reports.attempt_to(lambda: output.store(final=True))
        if orders.supervised:
            self.reports.attempt_to(
                lambda: self.reports.send(self._sighting(), self.heartbeat.step, self.ticks, ended=True)
            )

    def announce(self, text: str) -> None:
        if not self.orders.node:  # on Ray the driver shows the stored line
            tell(text)
        self.reports.attempt_to(lambda: logs.add_watchdog_warning(self.attempt.store, self.orders.rank, text))

    def _worker_lives(self, seconds: float) -> bool:
        closed = select.select([sys.stdin], [], [], seconds)[0]
        if closed:
            return False
        if self.orders.stands_in_for:
            return processes.is_running(self.orders.pid)
        return os.getppid() == self.orders.pid

    def _look(self, passed: float) -> None:
        self.now += min(passed, _SUSPENDED_SECONDS)
        self.age += min(passed, _SUSPENDED_SECONDS)
        self.pace.wait(min(passed, _CROWDED_SECONDS))
        if self._has_moved():
            self.pace.end_pause(self.phase, warm=self.warm)
            self.ticks = self.heartbeat.ticks
            self.phase = self.heartbeat.phase
            self.warm = self.heartbeat.warm
            self.age = 0.0
            self.stacks = None
            self.frozen = False
            self.waiting = False
            self.stop.end_pause()
            self.standby.dismiss()

    def _has_moved(self) -> bool:
        return self.heartbeat.ticks != self.ticks

    def _remember(self) -> None:
        shared.save(self.orders.memory, {"ticks": self.ticks, "age": self.age, "pace": dataclasses.asdict(self.pace)})

    def _limit(self) -> float | None:
        is_training = self.heartbeat.warm and self.heartbeat.phase is not Phase.FINISHING
        return self.orders.hang if is_training else self.orders.startup

    def _past_the_limit(self) -> float:
        limit = self._limit()
        return -1e9 if limit is None or self._may_wait_for_ever() else self.age - limit

    def _may_wait_for_ever(self) -> bool:
        phase = self.heartbeat.phase
        if phase is Phase.ASKING_THE_SCHEDULER:  # a frozen worker would never take the answer
            with contextlib.suppress(psutil.NoSuchProcess):
                return self.worker.status() != psutil.STATUS_STOPPED
        return phase is Phase.DEBUGGER

    def _sighting(self) -> Sighting:
        phase = self.heartbeat.phase
        overdue = max(self._past_the_limit(), self.stop.overdue(self.now))
        waiting = phase is Phase.COLLECTIVE or self.waiting
        collectives = self.heartbeat.collectives
        return Sighting(self.orders.rank, str(phase), self.age, overdue, collectives, waiting, self.frozen)

    def _is_pressing(self) -> bool:
        me, last = self._sighting(), self._reported
        if self.warm != self._reported_warm:
            return True
        # The others must not go on believing that it is stuck.
        if last and last.overdue > -_PRESSING_BEFORE and last.age > max(1, me.age):
            return True
        return me.age > 1 and -_PRESSING_BEFORE < me.overdue < _PRESSING_AFTER

    def _report(self) -> None:
        self.reports.answer_request(self._take_stacks, self.ticks)
        sighting = self._sighting()
        self.reports.send(sighting, self.heartbeat.step, self.ticks)
        self._reported = sighting
        self._reported_warm = self.warm

    def _take_stacks(self, *, wake: bool = False) -> str:
        taken = stacks.take(self.orders, self.worker, wake=wake)
        self.waiting = stacks.is_waiting(taken)
        return taken

    def _weigh_a_stop(self) -> None:
        stop = self.stop
        patience = self.pace.patience_of_a_stop(self.phase, self.heartbeat.steps_taken, self._limit())
        stop.weigh(self.worker, self.now, self.age, patience)
        self.pace.note_idle(stop.idleness.seconds)
        if self.pace.is_named and stop.idleness.is_working and not self._has_explained_the_wait and stop.is_requested():
            self._has_explained_the_wait = True
            self.announce(f"Rank {self.orders.rank} is still computing or moving data, so the stop waits for its step.")

    def _look_for_a_stall(self) -> None:
        orders = self.orders
        steps = self.heartbeat.steps_taken
        if not self.pace.is_stalled(self.phase, steps, orders.hang):
            return
        self.pace.excuse()
        if self.worker.status() == psutil.STATUS_TRACING_STOP:  # a native debugger has it
            return
        taken = self._take_stacks()
        is_held_up = blame.is_held_up(self._sighting(), *self.reports.others(self.now))
        if is_held_up or places.is_compiling_or_debugging(taken) or self._has_moved():
            return
        place = places.users_place(taken)
        self.announce(self.pace.name(orders.rank, self.phase, self.heartbeat.step + 1, steps, place, orders.hang))

    def _examine(self) -> Failure | None:
        """The hang, if this is one and it is this watchdog's to report."""
        me = self._sighting()
        step = self.heartbeat.step
        if me.overdue < 0:
            self.reports.forget_others()
            self.stacks = None
            return None
        if self.stacks is None:
            self.frozen = self.worker.status() == psutil.STATUS_STOPPED
            self.stacks = self._take_stacks(wake=True)
            me = dataclasses.replace(me, frozen=self.frozen, waiting=me.waiting or self.waiting)
        # Waking a frozen rank for its stacks lets the others move on, and their new phase does not go with the old age.
        if self._has_moved() and not me.frozen:
            return None
        others, silent = self.reports.others(self.now)
        # Before its limit, a rank is ended only where no other may still be on its way to the save.
        if self._past_the_limit() < 0 and (silent or blame.is_anyone_at_work(me, others)):
            return None
        verdict = blame.verdict(me, others, silent)
        if not verdict:
            return None
        rank, deed = verdict
        stack = places.first_thread(self.stacks) if rank in (me.rank, None) else ""
        place = places.users_place(stack)
        who = "Every rank" if rank is None else f"Rank {rank}"
        where = f", at {place}" if place else ""
        message = f"{who} {deed}, after step {step}{where}{hangs.WHERE_STACKS_ARE}attempts/{self.orders.attempt:04d}."
        return Failure("hang", message, rank, step, stack, stopped=self.stop.is_requested(afresh=True))


def main(text: str) -> None:
    signal.signal(signals.DUMP, signal.SIG_IGN)  # some schedulers send it to every process
    orders = Orders.from_json(text)
    if orders.stands_in_for and not standby.wait_for_duty(orders.stands_in_for):
        return
    monitor = Monitor(orders)
    if orders.stands_in_for:
        monitor.announce(f"The watchdog of rank {orders.rank} died, and has been replaced.")
    monitor.watch()
    monitor.after_death()
