"""Starting and ending Ray inside a program that is not Ray's own."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services

from runner.cluster.nodes import DATA_CPUS


def start_embedded(folder: str, cpus: int, worker_script: Path, data_cpus: int, *, shows_output: bool = False) -> None:
    """A Ray of one node on loopback, with its sockets and logs in `folder`. `cpus` are for the workers."""
    with starting_on_loopback(), starting_workers_with(worker_script), _prestarting(cpus):
        ray.init(
            "local",
            num_cpus=cpus + data_cpus,
            labels={DATA_CPUS: str(data_cpus)},
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=shows_output,
            _temp_dir=folder,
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


def _prestarting(count: int) -> contextlib.AbstractContextManager[Any]:
    """For `ray.init`, which would start a process for each CPU."""
    option = "--num_prestart_python_workers="
    start = services.start_ray_process

    def start_with_fewer(command: list[str], *arguments: Any, **options: Any) -> Any:
        command = [f"{option}{count}" if word.startswith(option) else word for word in command]
        return start(command, *arguments, **options)

    return mock.patch.object(services, "start_ray_process", start_with_fewer)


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
