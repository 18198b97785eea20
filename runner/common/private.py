"""What this package knows of Ray, multiprocessing and Python's threads that they do not document."""

import ctypes
import gc
import multiprocessing.util
import re
import threading
import weakref
from collections.abc import Callable

_UNPACKED = re.compile(r".*/runtime_resources/working_dir_files/[^/]+")


def unpacked_working_dir(path: str) -> str | None:
    """The start of a path that is a folder into which Ray has unpacked a `working_dir`."""
    match = _UNPACKED.match(path)
    return match[0] if match else None


def in_each_forked_process(call: Callable[[], object]) -> None:
    """In those of multiprocessing alone, unlike `os.register_at_fork`. It lasts for as long as `call` is held."""
    multiprocessing.util.register_after_fork(call, lambda held: held())


def hold_thread_locals() -> object:
    """For as long as the result is held, so are this thread's values in every `threading.local`, later ones too.

    Otherwise a fork from another thread destroys them in the child.
    """
    # Up to Python 3.12.4 they last as long as the thread's own dict, which the C API lends.
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))()
    held = [ctypes.cast(address, ctypes.py_object).value]
    # Since then they last as long as one object, to which each local has a weak reference in a set.
    for part in gc.get_referents(threading.local()):
        if isinstance(part, set):
            held += [each() for each in part if isinstance(each, weakref.ref)]
    return held
