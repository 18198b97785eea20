"""Ray starts itself at the first call that needs it, such as `ray.data.range`. This decides what starts then."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray._private import auto_init_hook


@contextlib.contextmanager
def replaced(connected: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """`connected` is entered if Ray is needed and not there, and left at the end."""
    lock = threading.Lock()
    afterwards = auto_init_hook.auto_init_ray

    def start() -> None:
        nonlocal afterwards
        if ray.is_initialized():
            return
        with lock:
            if not ray.is_initialized():
                afterwards = _refuse
                stack.enter_context(connected())

    with contextlib.ExitStack() as stack:
        auto_init_hook.auto_init_ray = start
        try:
            yield
        finally:
            auto_init_hook.auto_init_ray = afterwards


def _refuse() -> None:
    """Ray Data's threads and finalizers outlive the Ray that they ran on, and would each start a stock one."""
    if not ray.is_initialized():
        raise RuntimeError("The Ray that was started for the run has ended with it. To start another, call ray.init().")
