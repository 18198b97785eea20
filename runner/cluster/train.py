"""A run on Ray Train: Ray places, watches and restarts the workers, and the run directory has the checkpoints."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.util.placement_group import PlacementGroup

from runner.cluster import resources, waiting
from runner.cluster.jobs import installing
from runner.cluster.nodes import Need
from runner.cluster.private import elastic, same_runner, startup
from runner.cluster.private.processes import why_it_died
from runner.cluster.private.train import (
    ControllerHooks,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    Trainer,
    cause_of,
    death_of,
    release,
)
from runner.cluster.warm import environment
from runner.cluster.watch import Watch, before_resize, is_abandoned
from runner.cluster.worker import work
from runner.common.errors import StorageError
from runner.lifecycle.job import Job
from runner.lifecycle.restarts import Restarts
from runner.records.attempts import AttemptFailed, Failure
from runner.records.cadence import Timer

_RESIZE_SECONDS = 10  # between an elastic run's looks at the size of the cluster


def train(
    job: Job,
    restarts: Restarts,
    need: Need,
    stopping: Callable[[], bool],
    patient: bool = False,
    reserved: PlacementGroup | None = None,
) -> dict[str, Any]:
    """`stopping` may raise Stopped, to leave at once. `patient` where someone else limits a wait for resources.

    `reserved` has a bundle for each worker, and outlives them. Without it, Ray Train reserves its own.
    """
    watch = Watch(job, waiting.Wait(None if patient else job.config.guards.startup, need))

    def look() -> None:
        with contextlib.suppress(StorageError):
            watch.look(stopping())

    while True:
        try:
            return _fit_once(job, need, restarts, look, reserved)
        except ray.train.TrainingFailedError as error:
            cause = cause_of(error)
            if isinstance(cause, AttemptFailed):
                raise cause from None
            if installing.is_failure(str(cause)):
                raise AttemptFailed(Failure("lost", installing.failure(str(cause)))) from None
            raise AttemptFailed(Failure("lost", f"Ray Train failed: {cause}")) from None
        except ray.exceptions.RayActorError:  # Ray restarts workers, but never its own controller
            same_runner.check_nodes(only_this=True)  # it cannot start where Ray has another runner
            if final := restarts.judge([Failure("lost", "Ray Train's controller died.")]):
                raise AttemptFailed(final) from None
        except ray.exceptions.RayError as error:
            raise AttemptFailed(Failure("lost", f"Ray failed: {error}")) from None


def evaluate(job: Job, need: Need) -> dict[str, Any]:
    """`runner eval` on several workers. It leaves the run as it is, and its first failure ends it."""
    wait = waiting.Wait(job.config.guards.startup, need)
    wanted = job.config.workers.fewest
    room = Timer(1.0)

    def look() -> None:
        if not room.is_due():
            return
        if sum(each.holds(need) for each in resources.nodes().values()) >= wanted:
            wait.end()
        elif reason := wait.go_on(wanted):
            raise AttemptFailed(Failure("lost", reason))

    try:
        return _fit_once(job, need, _NoRestarts(job.location, 0), look)
    except ray.train.TrainingFailedError as error:
        cause = cause_of(error)
        if isinstance(cause, AttemptFailed):
            raise cause from None
        raise AttemptFailed(Failure("lost", f"Ray Train failed: {cause}")) from None
    except ray.exceptions.RayError as error:
        raise AttemptFailed(Failure("lost", f"Ray failed: {error}")) from None


class _NoRestarts(Restarts):
    def judge(self, failures: list[Failure]) -> Failure:
        return min(failures, key=lambda each: (each.kind in ("lost", "peer"), each.kind == "peer"))


def _fit_once(
    job: Job, need: Need, restarts: Restarts, look: Callable[[], None], reserved: PlacementGroup | None = None
) -> dict[str, Any]:
    mend_policy = partial(elastic.mended, nodes=resources.nodes, ceiling=resources.ceiling)
    with tempfile.TemporaryDirectory(
        prefix="runner-train-", dir=startup.scratch(), ignore_cleanup_errors=True
    ) as scratch:
        try:
            return _trainer(job, need, restarts, scratch, reserved).fit_watched(look, mend_policy).return_value
        finally:
            release(scratch)


def _trainer(job: Job, need: Need, restarts: Restarts, scratch: str, reserved: PlacementGroup | None) -> Trainer:
    hooks = ControllerHooks(
        scratch,
        partial(is_abandoned, job.location, job.lease),
        partial(before_resize, job.location, bool(job.config.checkpoint.every)),
        reserved,
    )
    return Trainer(
        work,
        train_loop_config={"job": job, "scratch": scratch},
        backend_config=_BackendConfig(),
        scaling_config=ScalingConfig(
            num_workers=job.config.workers.count,
            elastic_resize_monitor_interval_s=_RESIZE_SECONDS,
            **need.scaling(),
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            name=Path(scratch).name,
            storage_path=scratch,  # Ray insists on one. Nothing is ever reported to it.
            worker_runtime_env=environment.for_actors(job.config),
            failure_config=FailureConfig(max_failures=-1),  # _RestartBudget has the limit
            callbacks=[same_runner.WorkerCheck(), _RestartBudget(restarts), hooks],  # type: ignore[list-item]
        ),
    )


class _Backend(Backend):
    """Workers make their own process group, under the watchdog."""

    share_cuda_visible_devices = True


class _BackendConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _RestartBudget(ray.train.UserCallback):
    """Runs in the controller. Raising is the one way to stop Ray from trying again."""

    def __init__(self, restarts: Restarts) -> None:
        self.restarts = restarts

    def after_exception(self, run_context: object, worker_exceptions: dict[int, Exception]) -> None:
        failures = [_failure(rank, error) for rank, error in worker_exceptions.items()]
        if final := self.restarts.judge(failures):
            raise AttemptFailed(final)
        time.sleep(self.restarts.delay)


def _failure(rank: int, error: Exception) -> Failure:
    if isinstance(error, AttemptFailed):
        return error.failure
    death = death_of(error)
    if death is not None:
        return Failure("lost", f"The process of rank {rank} died.{why_it_died(death)}", rank)
    return Failure("transient", f"Rank {rank} could not start: {type(error).__name__}: {error}", rank)
