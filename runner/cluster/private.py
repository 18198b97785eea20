"""Everything that reaches into Ray's private API. Written for 2.61."""

import contextlib
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services
from ray.core.generated import autoscaler_pb2, gcs_pb2
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup

_raylet: Any = ray._raylet
HEAD = "node:__internal_head__"  # a resource that only the head has
_RESERVATION = "placement-group"
_LOOK_SECONDS = 0.25


@contextlib.contextmanager
def starting_on_loopback() -> Iterator[None]:
    """For `ray.init` of an embedded instance.

    The dashboard process asks the cloud metadata service where it is, even with the dashboard and usage
    statistics off, and has no switch for that. Nothing here needs the process, so it is not started.
    """
    with (
        mock.patch.object(services, "start_api_server", lambda *args, **kwargs: (None, None)),
        mock.patch.object(ray._private.node.Node, "start_log_monitor", lambda node: None),  # logs are in the run
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The node's agent then leaves out its dashboard modules, which take seconds to import.
        mock.patch.object(ray._private.utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def starting_workers_with(script: Path) -> contextlib.AbstractContextManager[Any]:
    """For `ray.init`: the script takes the place of Ray's setup_worker.py, with the same arguments."""
    return mock.patch.object(ray_constants, "SETUP_WORKER_FILENAME", str(script))


def shut_down() -> None:
    """An embedded Ray's processes block SIGTERM, and Ray would wait a second for each to heed it."""
    node: Any = ray._private.worker._global_node
    if node and node.head:
        end = node.kill_all_processes
        node.kill_all_processes = lambda **options: end(**options | {"allow_graceful": False})
    ray.shutdown()


@contextlib.contextmanager
def as_a_guest() -> Iterator[None]:
    """For `ray.init`, which would exit on SIGTERM without saving, and print pages of any dying node's log."""
    with (
        mock.patch.object(ray._private.utils, "set_sigterm_handler", lambda handler: None),
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        mock.patch.object(ray._private.worker, "listen_error_messages", lambda *args: None),
    ):
        yield


def scratch() -> str:
    """This node's session folder, which goes when the cluster does."""
    node: Any = ray._private.worker._global_node
    return node.get_session_dir_path()


def draining_nodes() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def worker_nodes(address: str, hosts: set[str]) -> list[str]:
    nodes = _raylet.GcsClient(address).get_all_node_info(timeout=10).values()
    return [
        each.node_id.hex()
        for each in nodes
        if each.state == each.ALIVE and each.node_manager_address in hosts and not each.is_head_node
    ]


def drain(address: str, node: str, deadline: float) -> bool:
    reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]
    return _raylet.GcsClient(address).drain_node(node, reason, "spot interruption", int(deadline * 1000))[0]


def job_client(address: str) -> Any:
    """Ray's client will not try without a token, which a cluster may not need. A variable overrules its address."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            # It has no limit of its own, and a tunnel may stall. An upload is answered only once it is stored.
            return super()._do_request(method, endpoint, timeout=30 if method == "GET" else 300, **options)

    tokens = _raylet.AuthenticationTokenLoader.instance()
    token = tokens.get_raw_token(ignore_auth_mode=True) if tokens.has_token(ignore_auth_mode=True) else "none"
    with mock.patch.dict(os.environ, RAY_API_SERVER_ADDRESS=address):
        return Client(address, headers={"Authorization": f"Bearer {token}"})


def why_it_died(error: str) -> str:
    return " Ray ended it because its machine was running out of memory." * ("running low on memory" in error)


def release_orphans() -> None:
    """Free what this job's dead controllers had reserved. Ray would hold it until the job ends."""
    job = ray._private.worker.global_worker.current_job_id.binary()
    for data in ray._private.state.state._connect_and_get_accessor().get_placement_group_table():
        group = gcs_pb2.PlacementGroupTableData.FromString(data)  # type: ignore[attr-defined]
        orphan = group.creator_actor_dead and not ray.ActorID(group.creator_actor_id).is_nil()
        if orphan and group.creator_job_id == job and not group.is_detached and group.state != group.REMOVED:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


class Trainer(DataParallelTrainer):
    """Not TorchTrainer, which would import torch in the driver and the controller."""

    def fit_watched(self, look: Callable[[], None]) -> Any:
        """`fit`, with a call of `look` several times a second. An error from `look` ends the fit.

        Ray's own `fit` blocks, and on the main thread it takes over Ctrl-C and aborts without saving. Another thread
        is no cure: if it is still inside Ray when Ray shuts down, the process can crash.
        """
        self._look = look
        return self.fit()

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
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
        return [
            _NoDatasets(),
            *(each for each in super()._create_default_callbacks() if not isinstance(each, unwanted)),
        ]


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


def release(folder: str) -> None:
    """Free the resources of a fit whose controller is gone: they would stay reserved until the driver's job ends."""
    with contextlib.suppress(FileNotFoundError, EOFError):
        ray.util.remove_placement_group(pickle.loads(Path(folder, _RESERVATION).read_bytes()))


class ControllerHooks(ControllerCallback, WorkerGroupCallback):
    """Runs in Ray Train's controller, which is on the driver's node."""

    def __init__(self, folder: str, is_abandoned: Callable[[], bool], before_resize: Callable[[], None]) -> None:
        self._folder, self._is_abandoned, self._before_resize = folder, is_abandoned, before_resize

    def after_worker_group_start(self, worker_group: Any) -> None:
        group = worker_group.get_worker_group_state().placement_group_handle.placement_group
        Path(self._folder, _RESERVATION).write_bytes(pickle.dumps(group))

    def after_controller_start(self, train_run_context: Any) -> None:
        threading.Thread(target=self._leave_when_abandoned, daemon=True).start()

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        # A resize restarts the workers with no warning.
        if type(current_state).__name__ == "ResizingState":
            self._before_resize()

    def _leave_when_abandoned(self) -> None:
        """For a driver that has lost its claim without noticing. The controller's workers go with it."""
        while not self._is_abandoned():
            time.sleep(1)
        os._exit(0)
