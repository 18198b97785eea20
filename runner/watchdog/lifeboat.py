"""Restarting the command in its own process, after a hang.

A worker that is also the driver has no parent to restart it, and one that is stuck in native code
runs no signal handler, nor any thread if it holds the GIL. An exception from a handler may also land
anywhere, and leave a lock held. So a native thread waits on a pipe and then calls execv. It runs no
Python: the libc calls are chained with makecontext.
"""

import ctypes
import os
import platform
import signal
import sys

_CONTEXT_BYTES, _STACK_BYTES = 1 << 13, 1 << 17
_trigger: int | None = None


class _ContextStart(ctypes.Structure):
    """The fields that begin glibc's ucontext_t on x86-64 and AArch64."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("link", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_size", ctypes.c_size_t),
    )


def trigger() -> int | None:
    """The descriptor that restarts the command when it is written to, once `launch` has made one."""
    return _trigger


def launch() -> None:
    """For the command line only: a user's own script may not be safe to run twice."""
    global _trigger
    if _trigger is not None or platform.libc_ver()[0] != "glibc" or platform.machine() not in ("x86_64", "aarch64"):
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.strdup.restype = ctypes.c_void_p

    def memory(size: int) -> ctypes.c_void_p:  # never freed, since the thread outlives the interpreter
        return ctypes.c_void_p(libc.malloc(size))

    def call(function: object, arguments: list[object], then: ctypes.c_void_p | None) -> ctypes.c_void_p:
        context = memory(_CONTEXT_BYTES)
        libc.getcontext(context)
        start = ctypes.cast(context, ctypes.POINTER(_ContextStart)).contents
        start.link, start.stack, start.stack_size = then, memory(_STACK_BYTES), _STACK_BYTES
        libc.makecontext(context, function, len(arguments), *arguments)
        return context

    words = [libc.strdup(os.fsencode(word)) for word in (sys.executable, *sys.orig_argv[1:])]
    argv = memory(8 * (len(words) + 1))
    ctypes.memmove(argv, (ctypes.c_void_p * (len(words) + 1))(*words, None), 8 * (len(words) + 1))
    restart = call(libc.execv, [ctypes.c_void_p(words[0]), argv], None)
    restart = call(libc.chdir, [ctypes.c_void_p(libc.strdup(os.getcwdb()))], restart)
    wait_on, _trigger = os.pipe()
    # A signal would end the read early, so the thread blocks them all until it calls execv.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        wait = call(libc.read, [ctypes.c_long(wait_on), memory(1), ctypes.c_long(1)], restart)
        libc.pthread_create(memory(64), None, libc.setcontext, wait)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
