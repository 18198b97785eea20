"""The worker's side of its watchdog: starting it, answering it, and replacing it when it dies."""

import contextlib
import dataclasses
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from runner.common import debugger, processes
from runner.common.log import alert
from runner.config.schema import Guards
from runner.lifecycle.placement import Placement
from runner.records.attempts import Attempt
from runner.watchdog import handover, helpers, process, shared, signals, stacks
from runner.watchdog.capture import Capture
from runner.watchdog.heartbeat import SIZE, Heartbeat, Phase
from runner.watchdog.orders import Orders
from runner.watchdog.process import Watchdog

_STEADY_SECONDS = 10.0  # a watchdog that dies sooner may be unable to run, so its replacements come ever more slowly
_LONGEST_DELAY = 300.0
_DISMISSAL_SECONDS = 1.0  # after which a watchdog that was to stay is killed


class Hung(BaseException):
    """Raised in an in-process worker that its watchdog has given up on."""


@contextlib.contextmanager
def watched(attempt: Attempt, guards: Guards, placement: Placement, log: Capture) -> Iterator[Heartbeat]:
    """Watch the calling thread. If this process dies, the watchdog stores what is left of `log`."""
    replaceable = bool(placement.node) or placement.supervised
    interrupt = not replaceable and threading.current_thread() is threading.main_thread()
    # A thread that cannot be interrupted is left alone unless someone is there to replace its process.
    limited = replaceable or interrupt
    with contextlib.ExitStack() as stack:
        orders = Orders(
            location=attempt.run.location,
            attempt=attempt.number,
            rank=placement.rank,
            world_size=placement.world_size,
            node=placement.node,
            pid=os.getpid(),
            thread=threading.get_ident(),
            hang=guards.hang.seconds if guards.hang and limited else None,
            startup=guards.startup.seconds if guards.startup and limited else None,
            supervised=placement.supervised,
            interrupt=interrupt,
            heartbeat=stack.enter_context(shared.nameless_file()),
            dump=stack.enter_context(shared.nameless_file(appending=True)),
            memory=stack.enter_context(shared.nameless_file()),
            output=stack.enter_context(log.prepared()),
            caught=stack.enter_context(shared.nameless_file(appending=True)) if interrupt else None,
            lease=attempt.lease,
        )
        os.ftruncate(orders.heartbeat, SIZE)
        heartbeat = Heartbeat(orders.heartbeat)
        heartbeat.note_handlers()
        faulthandler.register(signals.DUMP, orders.dump)
        stack.callback(faulthandler.unregister, signals.DUMP)
        if replaceable or not faulthandler.is_enabled():
            faulthandler.enable(orders.dump)
            stack.callback(faulthandler.disable)
        if interrupt:
            before = signal.signal(signals.INTERRUPT, _raise_hung)
            stack.callback(signal.signal, signals.INTERRUPT, before)
        if orders.caught is not None:
            stack.enter_context(signals.noted_in(orders.caught))
        stack.enter_context(debugger.before_breakpoints(lambda: heartbeat.enter(Phase.DEBUGGER)))
        stack.enter_context(_monitor_process(orders, heartbeat, log.stderr, placement.reused))
        yield heartbeat


def _raise_hung(number: int, frame: FrameType | None) -> None:
    raise Hung


@contextlib.contextmanager
def _monitor_process(orders: Orders, heartbeat: Heartbeat, stderr: int | None, lasting: bool) -> Iterator[None]:
    keeper = _Keeper(orders, heartbeat, stderr, lasting)
    try:
        keeper.start()
        yield
    finally:
        if os.getpid() == orders.pid:  # and not a fork of the user's that has left `main`
            keeper.stop()


class _Keeper:
    """A thread that answers the watchdog's requests for stacks, and so is the first to know of its death."""

    def __init__(self, orders: Orders, heartbeat: Heartbeat, stderr: int | None, lasting: bool) -> None:
        """`lasting` where the watchdog stays for this process's next attempt."""
        self._orders = orders
        self._heartbeat = heartbeat
        self._stderr = stderr
        self._lasting = lasting
        self._watchdog: Watchdog | None = None
        self._lock = threading.Lock()  # held while the process changes
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="runner-stacks", daemon=True)

    def start(self) -> None:
        # Each watchdog inherits the mask, so no signal for the whole job can end one that is still starting.
        with self._lock, processes.blocking(processes.JOB_SIGNALS):
            self._thread.start()
            self._watchdog = self._spawn()

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            if self._watchdog:
                self._watchdog.dismiss()
        if self._thread.is_alive():
            self._thread.join(_DISMISSAL_SECONDS)
        if self._thread.is_alive():
            if self._watchdog:
                self._watchdog.process.kill()
            self._thread.join()

    def _spawn(self) -> Watchdog:
        orders = dataclasses.replace(self._orders, answering_thread=self._thread.native_id or 0)
        return process.start(orders, self._stderr, lasting=self._lasting)

    def _keep(self) -> None:
        helpers.name_this_thread("stacks")
        with self._lock:
            watchdog = self._watchdog
        delay = 0.0
        while watchdog:
            began = time.monotonic()
            if self._answer(watchdog):
                process.keep(watchdog)
                return
            status = watchdog.wait()
            if self._stopping.is_set() or status == 0:
                return
            if time.monotonic() - began > _STEADY_SECONDS:
                delay = 0.0
            if self._stopping.wait(delay):
                return
            delay = min(2 * delay + 0.5, _LONGEST_DELAY)
            watchdog = self._replace(status)

    def _answer(self, watchdog: Watchdog) -> bool:
        """Until it is at ease, which gives True, or until it ends."""
        assert watchdog.process.stdout
        while request := watchdog.process.stdout.read(1):
            if request == handover.AT_EASE:
                return True
            self._heartbeat.note_handlers()
            if request == stacks.REQUEST:
                with contextlib.suppress(OSError):  # a full disk
                    stacks.write(self._orders.dump, self._orders.thread)
        return False

    def _replace(self, status: int) -> Watchdog | None:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        death = f"The watchdog of rank {self._orders.rank} died ({cause})"
        while True:
            try:
                with self._lock:
                    if self._stopping.is_set():
                        return None
                    self._watchdog = self._spawn()
            except OSError as error:
                alert(f"{death}, and another cannot start: {error}. Until one does, no hang is noticed.")
                self._stopping.wait(60)
            else:
                alert(f"{death}, and has been replaced.")
                return self._watchdog
