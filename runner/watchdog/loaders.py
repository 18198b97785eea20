"""The stacks of a worker's loader processes, on Linux: how each offers its own, and how the watchdog asks.

A loader process has a thread that waits for a signal, and whose name says which descriptor holds its answers. So it
needs nothing from the worker, however it was started. Signals go to that thread alone: they cut no system call short,
and cannot reach a process that has made no offer.
"""

import contextlib
import faulthandler
import os
import re
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil

from runner.common import processes
from runner.watchdog import awaited, helpers, places, private, signals

_ROLE = "fd"
_OFFER = re.compile(rf"{_ROLE}(\d+)")
_END = "(end of stack)\n"
_ANSWER_SECONDS = 1.5
_DUMP_SECONDS = 0.4


def offer_stack() -> None:
    """In a loader process, from the thread that loads."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError, RuntimeError):  # out of descriptors or of threads, which loading may not need
        answers = os.memfd_create("runner-stacks")
        faulthandler.register(signals.DUMP_LOADER, answers)
        with processes.blocking(signal.Signals):  # the process's own signals are not for this thread
            # The user's code may wait for every thread that it can find.
            private.start_unlisted_thread(_answer, answers, threading.get_ident())


def _answer(answers: int, loading_thread: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signals.DUMP_LOADER])
    helpers.name_this_thread(f"{_ROLE}{answers}")
    while True:
        signal.sigwait([signals.INTERRUPT])
        stack = "".join(traceback.format_stack(private.frames_by_thread().get(loading_thread)))
        os.write(answers, (stack + _END).encode(errors="replace"))


@dataclass
class _Asked:
    """A loader process that has been asked for its stack."""

    pid: int
    thread: int
    answers: Path
    start: int  # where the answer begins

    def answer(self) -> str:
        try:
            with self.answers.open("rb") as file:
                file.seek(self.start)
                return file.read().decode(errors="replace")
        except OSError:  # it has ended
            return _END

    def force(self) -> None:
        """A signal handler answers while native code holds the GIL. Without one, the signal would end the process."""
        with contextlib.suppress(OSError):
            handled = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{self.pid}/status").read_text())
            if handled and int(handled[1], 16) >> (signals.DUMP_LOADER - 1) & 1:
                private.signal_thread(self.pid, self.thread, signals.DUMP_LOADER)


def busy_stacks(worker: psutil.Process, *, insist: bool) -> list[str]:
    """Of those that are loading something. With `insist`, also where native code holds the GIL.

    A process that asks about itself gets only those that its main thread waits for.
    """
    if not private.can_signal_threads():
        return []
    children = worker.children(recursive=True)
    if worker.pid == os.getpid():
        wanted = awaited.loaders(private.frames_by_thread().get(threading.main_thread().ident or 0))
        children = [each for each in children if each.pid in wanted]
    asked = list(filter(None, map(_ask, children)))
    deadline = time.monotonic() + _ANSWER_SECONDS
    while (silent := [each for each in asked if _END not in each.answer()]) and time.monotonic() < deadline:
        time.sleep(0.02)
    if silent and insist:
        for each in silent:
            each.force()
        time.sleep(_DUMP_SECONDS)
    return list(filter(None, map(_stack_if_busy, asked)))


def is_loader(process: psutil.Process) -> bool:
    return any(_OFFER.fullmatch(role) for _, role in helpers.of(process.pid))


def _ask(process: psutil.Process) -> _Asked | None:
    with contextlib.suppress(OSError):
        for thread, role in helpers.of(process.pid):
            if offer := _OFFER.fullmatch(role):
                answers = Path(f"/proc/{process.pid}/fd/{offer[1]}")
                asked = _Asked(process.pid, thread, answers, answers.stat().st_size)
                private.signal_thread(asked.pid, asked.thread, signals.INTERRUPT)
                return asked
    return None


def _stack_if_busy(asked: _Asked) -> str | None:
    title = places.loader_title(asked.pid)
    answer = asked.answer()
    if not answer:
        return f"{title} does not answer: it is frozen, or native code holds its GIL."
    # faulthandler gives every thread, and the one that loads is the oldest, which comes last.
    calls = places.frames(answer.partition(_END)[0].strip().split("\n\n")[-1])
    # A fork's stack begins with the worker's, as it was at the time.
    loops = [index for index, each in enumerate(calls) if each.is_in(*private.LOADER_LOOP)]
    calls = calls[max(loops, default=-1) + 1 :]
    if not calls or calls[0].file.endswith(private.IDLE_LOADER_CODE):
        return None
    return places.as_text(title, calls)
