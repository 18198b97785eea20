"""Starting and ending Ray inside a program that is not Ray's own."""

import contextlib
import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services

from runner.cluster.nodes import DATA_CPUS

_raylet: Any = ray._raylet
_IDLE_AGENT = Path(__file__).with_name("idle_agent.py")
_NODE_SECONDS = 10  # after which Ray's own wait goes on
_AGENTS_PORTS = (
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
)
# Nothing collects these without a dashboard, and every process would wake up to send them.
_NO_REPORTS = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}


def start_embedded(folder: str, cpus: int, worker_script: Path, data_cpus: int, *, shows_output: bool = False) -> None:
    """A Ray of one node on loopback, with its sockets and logs in `folder`. `cpus` are for the workers."""
    with starting_on_loopback(), starting_workers_with(worker_script), _starting_nothing_idle(), _looking_often():
        ray.init(
            "local",
            num_cpus=cpus + data_cpus,
            labels={DATA_CPUS: str(data_cpus)},
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=shows_output,
            _temp_dir=folder,
            _system_config=dict(_NO_REPORTS),
        )
    if shows_output:
        node: Any = ray._private.worker._global_node
        node.start_log_monitor()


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


@contextlib.contextmanager
def _starting_nothing_idle() -> Iterator[None]:
    """For `ray.init`. Each of these takes CPU from the workers, at the start and for as long as they train.

    One machine has no use for an autoscaler, nor for the dashboard's agent. Workers that are started in advance have no
    runtime environment, and so serve none of our actors.
    """
    start = services.start_ray_process

    def start_less(command: list[str], kind: str, *arguments: Any, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            command = _plain_raylet(command)
        return start(command, kind, *arguments, **options)

    with (
        mock.patch.object(services, "start_ray_process", start_less),
        mock.patch.object(ray._private.node.Node, "start_monitor", lambda node: None),
    ):
        yield


def _plain_raylet(command: list[str]) -> list[str]:
    given = {word.partition("=")[0]: word.partition("=")[2] for word in command}
    # The raylet waits until the agent has stored its ports. Ray's own stores -1 for a server that it has not started.
    for port in _AGENTS_PORTS:
        _raylet.persist_port(given["--session_dir"], given["--node_id"], port, -1)
    changed = {
        "--num_prestart_python_workers": "0",
        "--dashboard_agent_command": subprocess.list2cmdline([sys.executable, "-I", "-S", str(_IDLE_AGENT)]),
    }
    kept = [word for word in command if word.partition("=")[0] not in changed]
    return kept + [f"{option}={value}" for option, value in changed.items()]


def _looking_often() -> contextlib.AbstractContextManager[Any]:
    """For `ray.init`, which looks for its new node only once a second."""
    get_node = services.get_node

    def get_it_once_it_is_up(gcs_address: str, node_id: str) -> Any:
        client = _raylet.GcsClient(gcs_address)
        deadline = time.monotonic() + _NODE_SECONDS
        while not client.get_all_node_info(timeout=_NODE_SECONDS) and time.monotonic() < deadline:
            time.sleep(0.02)
        return get_node(gcs_address, node_id)

    return mock.patch.object(services, "get_node", get_it_once_it_is_up)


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
