"""A process that imports Ray and torch once, and forks workers.

Ray would start two interpreters in turn for every worker, and each would import everything again. So a replacement
for a dead worker is warm, and shares the server's memory. An embedded Ray has one server, which imports while Ray
starts. A cluster has one for each job on each node (see on_a_node.py). If one ends, workers start in Ray's own way.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from runner.cluster.private import fork_client, node
from runner.common import collector, hashing
from runner.common.processes import IMPORT_THIS_RUNNER, end_with_parent

_ROOT = Path(__file__).parents[3]  # the folder that holds the package
_START = (
    f"{IMPORT_THIS_RUNNER}; "
    "from runner.cluster.warm import fork_server; getattr(fork_server, sys.argv[1])(*sys.argv[2:])"
)


def is_wanted() -> bool:
    return sys.platform == "linux" and os.environ.get("RUNNER_FORK_WORKERS") != "0"


@contextlib.contextmanager
def running(folder: str, modules: list[str], cpus: float, users_folders: Sequence[str] = ()) -> Iterator[None]:
    """For an embedded Ray, whose own folder this is. A worker looks for modules in `users_folders` first."""
    if not is_wanted():
        yield
        return
    arguments = [folder, os.pathsep.join(users_folders), *modules]
    with start(f"{folder}/forks", "serve_a_driver", arguments, cpus) as server:
        try:
            yield
        finally:
            server.kill()


def start(path: str, function: str, arguments: list[str], cpus: float) -> subprocess.Popen[bytes]:
    """Requests wait on the socket until the imports are done. It raises an OSError if the path is taken."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(1024)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, function, str(listener.fileno()), *arguments, str(_ROOT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            # Ray sets the first before a worker's imports. The second keeps a library's look for GPUs off CUDA.
            env={"OMP_NUM_THREADS": str(max(1, int(cpus))), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
            | os.environ
            | hashing.environment(),
        )


def serve_a_driver(descriptor: str, folder: str, users_folders: str, *modules: str) -> None:
    """It ends with the driver, and its workers with it. The clean-up knows it by `folder` among its arguments."""
    if not _warm_up(modules) or _has_other_copies(users_folders.split(os.pathsep)):
        return
    client = _fork_for_clients(socket.socket(fileno=int(descriptor)), sys.stdin.fileno())
    if client:
        end_with_parent()
        _become_worker(client)


def serve_a_job(descriptor: str, gcs_address: str, folders: str, *modules: str) -> None:
    """It ends with the job or the node. Its workers are the raylet's to end."""
    if os.fork():  # or it would be ended with the children of the worker that has started it
        os._exit(0)
    if not _warm_up(modules) or _has_other_copies(folders.split(os.pathsep)):
        return
    listener = socket.socket(fileno=int(descriptor))
    over, still_running = os.pipe()
    if os.fork() == 0:
        listener.close()
        end_with_parent()
        try:
            node.wait_for_the_jobs_end(gcs_address)
        finally:
            os._exit(0)
    os.close(still_running)
    client = _fork_for_clients(listener, over)
    if client:
        os.close(over)
        _become_worker(client)


def _warm_up(modules: Sequence[str]) -> bool:
    """Returns whether this process can fork workers. One that has touched a GPU's driver cannot."""
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    collector.freeze()
    gc.enable()
    return not any(os.path.realpath(each).startswith("/dev/nvidia") for each in Path("/proc/self/fd").iterdir())


def _has_other_copies(folders: list[str]) -> bool:
    """Whether an unforked worker would take a module from these folders, such as a patched Lightning, and not ours."""
    for name, module in list(sys.modules.items()):
        if name.isidentifier() and name != "__main__":
            theirs = PathFinder.find_spec(name, [folder for folder in folders if folder])
            if theirs and theirs.origin and theirs.origin != getattr(module, "__file__", None):
                return True
    return False


def _fork_for_clients(listener: socket.socket, until: int) -> socket.socket | None:
    """Returns a client in each fork, and None in the server once the descriptor `until` has been closed."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the workers
    with listener:
        while until not in select.select([listener.fileno(), until], [], [])[0]:
            client = listener.accept()[0]
            if fork_client.is_our_users(client) and os.fork() == 0:
                return client
            client.close()
    return None


def _become_worker(client: socket.socket) -> None:
    """The client stays until this process closes the connection, by ending."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray ends a worker's children by their group
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as stream:
        request: dict[str, Any] = json.loads(stream.readline())
    client.sendall(b"+")  # which fails if the client has stopped waiting
    for target, source in enumerate(streams):
        os.dup2(source, target)
        os.close(source)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv = request["arguments"]
    runpy.run_path(sys.argv[0], run_name="__main__")
