"""Executing a Ray data set for a group of workers, through `streaming_split`."""

import contextlib
import warnings
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import ray
import ray.data
from ray import exceptions

from runner.cluster.private import data as private
from runner.common.errors import may_pass
from runner.config import targets
from runner.config.load import Config
from runner.lifecycle import pipelines
from runner.lifecycle.pipelines import Columns, PipelineFailed

_LOSSES = (
    exceptions.RayActorError,
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.RaySystemError,
)
_reading: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


def is_out_of_rays_reach(module: ModuleType, folders: list[Path]) -> bool:
    """Ray's processes do not have the experiment's folders on their path.

    Installed packages may lie under one of those, as when a run is launched from `/`. Ray cannot pickle itself.
    """
    name = vars(module).get("__file__")
    if not isinstance(name, str):
        return False
    file = Path(name)
    is_beside_ray = file.is_relative_to(Path(ray.__file__).parents[1])
    return not is_beside_ray and targets.is_users(file, folders)


@contextlib.contextmanager
def executor(config: Config) -> Iterator[pipelines.Executor]:
    """Sets Ray Data up for one attempt, also for the pipelines that the user's code runs by itself."""

    def execute(dataset: ray.data.Dataset, splits: int) -> Execution:
        execution = Execution(dataset, splits)
        executions.add(execution)
        return execution

    executions: weakref.WeakSet[Execution] = weakref.WeakSet()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of defaults that Ray itself sets
        context = ray.data.DataContext.get_current().copy()
    _adjust(context)
    with (
        ray.data.DataContext.current(context),
        private.only_errors_logged(),
        private.pickling_by_value(lambda module: is_out_of_rays_reach(module, config.folders)),
        private.outside_the_placement_group(),
    ):
        try:
            yield execute
        finally:
            for execution in list(executions):
                execution.end()
            for blocks in list(_reading):  # whose clean-up needs a Ray
                with contextlib.suppress(ValueError):  # a thread is still inside it
                    blocks.close()


def _adjust(context: ray.data.DataContext) -> None:
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False


@dataclass(frozen=True)
class Split:
    """One of the iterators of `streaming_split`."""

    iterator: ray.data.DataIterator

    def blocks(self) -> Generator[Columns, None, None]:
        blocks = self._blocks()
        _reading.add(blocks)
        return blocks

    def _blocks(self) -> Generator[Any, None, None]:
        with _reported():
            yield from self.iterator.iter_batches(batch_size=None, batch_format="numpy")  # type: ignore[arg-type]


class Execution:
    """Its actor belongs to this process, and so does not outlive it."""

    def __init__(self, dataset: ray.data.Dataset, splits: int) -> None:
        _adjust(dataset.context)  # which may be older than the attempt
        try:
            self.splits = [Split(each) for each in dataset.streaming_split(splits)]
        except TypeError as error:
            raise PipelineFailed(f"The Ray data set cannot be sent to Ray's processes. {error}") from None
        self._is_ended = False

    def prepare(self, lap: int, cpus: int | None) -> int:
        cpus = cpus or int(ray.cluster_resources().get("CPU", 1))
        with _reported():
            private.prepare(self.splits[0].iterator, lap, cpus)
        return cpus

    def end(self) -> None:
        if not self._is_ended and ray.is_initialized():
            ray.kill(private.coordinator(self.splits[0].iterator))
        self._is_ended = True


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        text = private.users_part(error)
        raise PipelineFailed(f"The Ray Data pipeline failed:\n{text}", _may_pass(error, text)) from None


def _may_pass(error: Exception, text: str) -> bool:
    if isinstance(error, exceptions.ActorDiedError) and error.actor_init_failed:
        return False
    return isinstance(error, _LOSSES) or may_pass(OSError(text))
