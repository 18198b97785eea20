"""Ray starts itself at the first call that needs it, such as `ray.data.range`. This decides what starts then."""

import atexit
import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray._private import auto_init_hook

HOLDERS = ("ray._private.auto_init_hook", "ray._private.client_mode_hook", "ray.util.placement_group")  # of the hook


@contextlib.contextmanager
def replaced(connected: Callable[[], contextlib.AbstractContextManager[Any]], *, lasting: bool) -> Iterator[None]:
    """`connected` is entered if Ray is needed and not there. It is left at the end, or if `lasting` as Python ends."""
    lock = threading.Lock()
    before = auto_init_hook.auto_init_ray
    started = contextlib.ExitStack()

    def start() -> None:
        if ray.is_initialized():
            return
        with lock:
            if not ray.is_initialized():
                started.enter_context(connected())
                started.callback(_install, _refuse)
                if lasting:
                    atexit.register(started.pop_all().close)

    _install(start)
    try:
        yield
    finally:
        _install(before)
        started.close()


def _install(hook: Callable[[], None]) -> None:
    for name in HOLDERS:
        vars(importlib.import_module(name))["auto_init_ray"] = hook


def _refuse() -> None:
    """Ray Data's threads and finalizers outlive the Ray that they ran on, and would each start a stock one."""
    if not ray.is_initialized():
        raise RuntimeError("The Ray that was started for the run has ended with it. To start another, call ray.init().")
