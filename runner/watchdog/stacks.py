"""A worker's stacks: how it writes them, and how its watchdog gets them."""

import os
import sys
import threading
import time
import traceback

import psutil

from runner.watchdog import awaited, loaders, places, private, signals
from runner.watchdog.orders import Orders

REQUEST = b"?"
_END = "(end of stacks)\n"
_WAITING = "(waiting for other ranks)\n"
_FATAL = "Fatal Python error"
_MOST_BYTES = 1 << 20


def write(dump: int, training_thread: int) -> None:
    """In the worker. The thread that trains comes first, and the calling one is left out."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = private.frames_by_thread()
    del frames[threading.get_ident()]
    titles = [places.loader_title(pid) for pid in awaited.loaders(frames.get(training_thread))]
    if reader := awaited.reader(frames.get(training_thread)):
        names[reader.ident] = f"{reader.name} {reader.native_id}"  # all readers have one name
        titles.append(f"Thread {names[reader.ident]}")
    parts = [
        f"Thread {names.get(ident, ident)} (most recent call last):\n{''.join(traceback.format_stack(frames[ident]))}"
        for ident in sorted(frames, key=lambda ident: ident != training_thread)
    ]
    parts[0] += "".join(map(places.awaiting, titles))
    innermost = frames[training_thread].f_code.co_filename if training_thread in frames else ""
    if any(file in innermost for file in private.COLLECTIVE_CODE):
        parts[0] += _WAITING
    os.write(dump, ("\n".join(parts) + _END).encode(errors="replace"))


def take(orders: Orders, worker: psutil.Process, *, wake: bool) -> str:
    """In the watchdog. They begin with the user's own line, and include the loader processes that are at work."""
    if worker.status() == psutil.STATUS_STOPPED:
        if not wake:
            return "The process is stopped.\n"
        worker.resume()
    threads = _threads(orders)
    return places.arranged(threads, loaders.busy_stacks(worker, insist=places.waits_for_a_loader(threads[0])))


def _threads(orders: Orders) -> list[str]:
    """A thread in the worker answers if it can. A signal handler does when the GIL is held."""
    start = os.fstat(orders.dump).st_size
    os.write(sys.stdout.fileno(), REQUEST)
    text = _read(orders.dump, start, 1.5)
    if _END in text:
        return text.partition(_END)[0].split("\n\n")
    # The last resort, because it can crash a process whose threads are running Python.
    private.signal_thread(orders.pid, orders.answering_thread, signals.DUMP)
    threads = _read(orders.dump, start, 0.4).replace(_END, "").strip().split("\n\n")
    threads.sort(key=lambda thread: f"{orders.thread:016x}" not in thread)
    return [places.as_text(each.partition(" (")[0] or "No answer", places.frames(each)) for each in threads]


def of_a_crash(dump: int) -> str:
    """What faulthandler has left after a crash in native code, if there was one."""
    text = _read(dump, max(0, os.fstat(dump).st_size - _MOST_BYTES), 0)
    return text[text.rindex(_FATAL) :] if _FATAL in text else ""


def crashed_thread(crash: str) -> str:
    """Empty if it ran no Python."""
    _, start, rest = crash.partition("Current thread")
    return start + rest.split("\n\n")[0]


def is_waiting(stacks: str) -> bool:
    """For other ranks, in a collective that may be the user's own."""
    return _WAITING in stacks


def _read(dump: int, start: int, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while True:
        text = os.pread(dump, _MOST_BYTES, start).decode(errors="replace")
        if _END in text or time.monotonic() >= deadline:
            return text
        time.sleep(0.02)
