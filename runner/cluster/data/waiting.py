"""Saying so when a worker has long been waiting for Ray Data, and whether there is a CPU for it."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Iterator

import ray

from runner.cluster import resources
from runner.cluster.connection import DATA_CPUS_VARIABLE
from runner.cluster.private import data as private
from runner.cluster.private import gcs
from runner.common.log import say, warn

_LOOK_SECONDS = 2.0
_FIRST_SECONDS = 20.0
_OUR_READER = "runner.data.ray_splits"  # where a rank may also wait for another rank's split


@contextlib.contextmanager
def explained(thread: int, progress: Callable[[], int]) -> Iterator[None]:
    """It looks at the thread's stack, so that it also covers a pipeline that the user's code runs by itself."""
    over = threading.Event()
    watcher = threading.Thread(target=_watch, args=(thread, progress, over), name="runner-data-wait", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join(_LOOK_SECONDS)


def _watch(thread: int, progress: Callable[[], int], over: threading.Event) -> None:
    since = time.monotonic()
    seen = progress()
    due = _FIRST_SECONDS
    while not over.wait(_LOOK_SECONDS):
        if progress() != seen or not ray.is_initialized() or not _is_in_ray_data(thread):
            since = time.monotonic()
            seen = progress()
            due = _FIRST_SECONDS
        elif time.monotonic() - since >= due:
            with contextlib.suppress(ray.exceptions.RayError):
                _explain(due)
            due *= 2


def _is_in_ray_data(thread: int) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(private.frame_of(thread)))
    return any(name.startswith(("ray.data.", _OUR_READER)) for name in modules)


def _explain(seconds: float) -> None:
    total = ray.cluster_resources().get("CPU", 0)
    free = ray.available_resources().get("CPU", 0)
    text = f"Waiting {seconds:.0f} s for Ray Data. The cluster has {free:g} of {total:g} CPUs free."
    if free >= 1:
        say(text)
        return
    if resources.is_embedded():
        text += f" If actor pools hold them all, make those smaller, or set {DATA_CPUS_VARIABLE} higher."
        say(text)
    elif resources.unreserved_cpus() >= 1:
        text += " If actor pools hold all that the workers leave, make those smaller, or add CPUs."
        say(text)
    else:
        text += (
            " Its tasks need CPUs beside those that workers have reserved. Add CPUs, or lower workers.count, "
            "workers.cpus or a sweep's concurrency."
        )
        warn(text)
    gcs.leave_notice(text)  # a sweep does not show its trials' output
