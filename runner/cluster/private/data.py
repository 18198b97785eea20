"""What Ray Data keeps to itself: the actor behind a split, its seeds and block count, its log and its pickling."""

import contextlib
import logging
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import ray
from ray._private.log import PlainRayHandler
from ray.cloudpickle import cloudpickle
from ray.data._internal import util

_COLOURS = re.compile(r"\x1b\[\d+m")
_RAYS_FRAME = re.compile(r'^  File "(?:python/ray/|[^"]*/(?:site|dist)-packages/ray/).*\n(?:    .*\n)*', re.MULTILINE)
_WRAPPING = re.compile(
    r"\n\nThe above exception was the direct cause of the following exception:\n\n[^\n]*\n"
    r"ray\.exceptions\.UserCodeException.*",
    re.DOTALL,
)
_PROCESS = re.compile(r"^(?:ray\.exceptions\.RayTaskError\S* )?ray::.*\(pid=.*\n", re.MULTILINE)


def coordinator(split: Any) -> Any:
    """The actor that executes the data set. A handle that has been pickled keeps it alive until it is killed."""
    return split._coord_actor


def prepare(split: Any, lap: int, cpus: int) -> None:
    """The next execution is seeded as number `lap`, and cuts its input into blocks as for a cluster of `cpus`."""
    ray.get(coordinator(split).__ray_call__.remote(_preparation(), lap, cpus))


def _preparation() -> Callable[[Any, int, int], None]:
    """A local function is sent by value, so the actor need not import the runner."""

    def prepare_actor(actor: Any, lap: int, cpus: int) -> None:
        actor.shutdown_executor()  # which counts the last execution
        actor._base_dataset.context._execution_idx = lap
        util._estimate_avail_cpus = lambda cur_pg: cpus

    return prepare_actor


def frame_of(thread: int) -> FrameType:
    return sys._current_frames()[thread]


def users_part(error: BaseException) -> str:
    """The text of a task's error, without Ray's frames and the errors that Ray has wrapped around it."""
    text = _RAYS_FRAME.sub("", _COLOURS.sub("", str(error)))
    return _PROCESS.sub("", _WRAPPING.sub("", text)).strip("\n")


@contextlib.contextmanager
def only_errors_logged() -> Iterator[None]:
    """On the terminal. Ray's own log files still get everything."""
    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger("ray.data").handlers:
            if isinstance(handler, PlainRayHandler):
                stack.enter_context(mock.patch.object(handler, "level", logging.ERROR))
        yield


def pickling_by_value(is_chosen: Callable[[ModuleType], bool]) -> contextlib.AbstractContextManager[Any]:
    """Ray's own register takes only the modules that have been imported already."""
    is_registered = cloudpickle._is_registered_pickle_by_value
    return mock.patch.object(
        cloudpickle, "_is_registered_pickle_by_value", lambda module: is_registered(module) or is_chosen(module)
    )


def outside_the_placement_group() -> contextlib.AbstractContextManager[Any]:
    """Tune puts a trial's tasks into the trial's own reservation, which the trial fills."""
    return mock.patch.object(ray._private.worker.Worker, "should_capture_child_tasks_in_placement_group", False)
