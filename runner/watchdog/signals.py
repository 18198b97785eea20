"""The signals of a worker: those of its watchdog, and those for the whole job where Ray has the main thread."""

import contextlib
import faulthandler
import os
import selectors
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from runner.watchdog import private

DUMP = signal.SIGUSR2
INTERRUPT = getattr(signal, "SIGRTMIN", signal.SIGPROF)  # one that no scheduler sends
DUMP_LOADER = INTERRUPT + 1
_noting: list[int] = []  # the descriptor of `noted_in`, while it is in use
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_stop_handlers: list[object] = []
_Method = TypeVar("_Method")


def stops_the_run(method: _Method) -> _Method:
    """Marks the driver's handler. A signal that any other handler takes is no request to stop."""
    _stop_handlers.append(method)
    return method


def that_stop() -> int:
    """A bit for each signal that would stop the run now."""
    bits = 0
    for number in _STOPPING:
        if getattr(private.handler_of(number), "__func__", None) in _stop_handlers:
            bits |= 1 << number
    return bits


@contextlib.contextmanager
def noted_in(descriptor: int) -> Iterator[None]:
    """Python writes each signal's number there as it comes, even while native code keeps its handler from running."""
    os.set_blocking(descriptor, False)
    before = signal.set_wakeup_fd(descriptor)
    if before == -1:
        _noting.append(descriptor)
    else:  # an event loop depends on it
        signal.set_wakeup_fd(before)
    try:
        yield
    finally:
        _stop_noting()


def _stop_noting() -> None:
    if _noting:
        ours = _noting.pop()
        current = signal.set_wakeup_fd(-1)
        if current != ours:
            signal.set_wakeup_fd(current)


os.register_at_fork(after_in_child=_stop_noting)  # a fork's signals are not the worker's


def let_children_hear_sigterm() -> None:
    """An embedded Ray blocks SIGTERM. The user's subprocesses would inherit that, but do not inherit a handler.

    SIGHUP and SIGUSR1 stay blocked: a subprocess should outlast them, and `listening` hears them.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    if signal.SIGTERM in blocked:
        private.handle_by_doing_nothing(signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


@contextlib.contextmanager
def listening(actions: Mapping[signal.Signals, Callable[[], object]]) -> Iterator[None]:
    """Call each action, in a thread, when its signal comes. A signal that is ignored or handled already is left so.

    Only faulthandler can set a handler from another thread than the main one. That it writes to a pipe is the news.
    """
    with contextlib.ExitStack() as stack:
        pipes: dict[int, signal.Signals] = {}
        for number in actions:
            if signal.getsignal(number) == signal.SIG_DFL:
                reader, writer = _pipe(stack)
                os.set_blocking(writer, False)
                faulthandler.register(number, writer, all_threads=False)
                stack.callback(faulthandler.unregister, number)
                pipes[reader] = number
        done, finish = _pipe(stack)

        def listen() -> None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, pipes.values())
            with selectors.DefaultSelector() as selector:
                for each in (done, *pipes):
                    selector.register(each, selectors.EVENT_READ)
                while True:
                    for key, _ in selector.select():
                        if key.fd == done:
                            return
                        os.read(key.fd, 1 << 16)
                        actions[pipes[key.fd]]()

        thread = threading.Thread(target=listen, name="runner-signals", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(os.write, finish, b"!")
        yield


def _pipe(stack: contextlib.ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    stack.callback(os.close, reader)
    stack.callback(os.close, writer)
    return reader, writer
