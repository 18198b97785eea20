"""Ray Train's trainer and controller, made to leave signals, restarts and reservations to us."""

import contextlib
import os
import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.placement_group_handle import DefaultPlacementGroupHandle
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup

# `ray.train` has the three configs too, but a type checker takes those for the first version's.
__all__ = ["FailureConfig", "RunConfig", "ScalingConfig"]

_raylet: Any = ray._raylet
_RESERVATION = "placement-group"
_LOOK_SECONDS = 0.25


def cause_of(error: Exception) -> Exception:
    """What a callback has raised in the controller, from the error that `fit` raises."""
    return getattr(error, "controller_failure", error)


def death_of(error: Exception) -> str | None:
    """Ray's account of a worker's death, or None if the worker's error is of another kind."""
    if not hasattr(error, "health_check_failure"):
        return None
    return str(error.health_check_failure or error)


class Trainer(DataParallelTrainer):
    """Not TorchTrainer, which would import torch in the driver and the controller."""

    def fit_watched(self, look: Callable[[], None], mend_policy: Callable[[Any], Any]) -> Any:
        """`fit`, with a call of `look` several times a second. An error from `look` ends the fit.

        Ray's own `fit` blocks, and on the main thread it takes over Ctrl-C and aborts without saving. Another thread
        is no cure: if it is still inside Ray when Ray shuts down, the process can crash.
        """
        self._look = look
        self._mend_policy = mend_policy
        return self.fit()

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        arguments["scaling_policy"] = self._mend_policy(arguments["scaling_policy"])
        this_node = {_raylet.RAY_NODE_ID_KEY: ray.get_runtime_context().get_node_id()}
        variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"} | get_env_vars_to_propagate()
        as_actor = ray.remote(num_cpus=0, label_selector=this_node, runtime_env={"env_vars": variables})
        controller: Any = as_actor(TrainController).remote(**arguments)
        try:
            self._await(controller.run.remote())
            return self._await(controller.get_result.remote())
        except BaseException:
            ray.kill(controller)  # its workers go with it
            raise

    def _await(self, result: ray.ObjectRef) -> Any:
        while not ray.wait([result], timeout=_LOOK_SECONDS)[0]:
            self._look()
        return ray.get(result)

    def _create_default_callbacks(self) -> list[Any]:
        # Each of these starts a process. One serves Ray Data, which a run does not use. The other needs the
        # dashboard, and `release` does its job.
        unwanted = (DatasetsCallback, PlacementGroupCleanerCallback)
        wanted = [each for each in super()._create_default_callbacks() if not isinstance(each, unwanted)]
        return [_NoDatasets(), *wanted]


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


def release(folder: str) -> None:
    """Free the resources of a fit whose controller is gone: they would stay reserved until the driver's job ends."""
    with contextlib.suppress(FileNotFoundError, EOFError):
        ray.util.remove_placement_group(pickle.loads(Path(folder, _RESERVATION).read_bytes()))


class _Borrowed(DefaultPlacementGroupHandle):
    """A reservation that its owner frees."""

    def shutdown(self) -> None:
        pass


class ControllerHooks(ControllerCallback, WorkerGroupCallback):
    """Runs in Ray Train's controller, which is on the driver's node."""

    def __init__(
        self,
        folder: str,
        is_abandoned: Callable[[], bool],
        before_resize: Callable[[], None],
        reserved: PlacementGroup | None = None,
    ) -> None:
        self._reserved = reserved
        self._folder = folder
        self._is_abandoned = is_abandoned
        self._before_resize = before_resize

    def after_worker_group_start(self, worker_group: Any) -> None:
        if self._reserved:
            return
        group = worker_group.get_worker_group_state().placement_group_handle.placement_group
        Path(self._folder, _RESERVATION).write_bytes(pickle.dumps(group))

    def after_controller_start(self, train_run_context: Any) -> None:
        if self._reserved:  # Ray Train has no setting for it. This process serves one fit.
            handle = _Borrowed(self._reserved)
            WorkerGroup._create_placement_group = lambda *arguments: handle  # type: ignore[method-assign]
        threading.Thread(target=self._leave_when_abandoned, daemon=True).start()

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        # A resize restarts the workers with no warning.
        if type(current_state).__name__ == "ResizingState":
            self._before_resize()

    def _leave_when_abandoned(self) -> None:
        """For a driver that has lost its lease without noticing. The controller's workers go with it."""
        while not self._is_abandoned():
            time.sleep(1)
        os._exit(0)
