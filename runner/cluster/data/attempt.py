"""Running an attempt with Ray Data at hand. A program that never imports Ray pays nothing for that."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from runner.cluster import connection
from runner.common import processes
from runner.common.imported import once_imported
from runner.config.load import Config
from runner.lifecycle import pipelines
from runner.training.main import Worker


def run(worker: Worker, *, lasting: bool = False) -> dict[str, Any]:
    """`Worker.run_attempt`. Afterwards none of the attempt's pipelines is running."""
    with own_ray_on_demand(worker.job.config, lasting=lasting), contextlib.ExitStack() as stack:

        def provide() -> None:
            from runner.cluster.data import execution, waiting

            executors.append(stack.enter_context(execution.executor(worker.job.config)))
            stack.enter_context(waiting.explained(thread, lambda: worker.heartbeat.ticks))

        thread = threading.get_ident()
        executors: list[pipelines.Executor] = []
        token = pipelines.executor.set(lambda dataset, splits: executors[0](dataset, splits))
        stack.callback(pipelines.executor.reset, token)
        stack.enter_context(once_imported("ray.data", provide))
        return worker.run_attempt()


@contextlib.contextmanager
def own_ray_on_demand(config: Config, *, lasting: bool = False) -> Iterator[None]:
    """Where Ray would start by itself, with its dashboard and its calls to the cloud, the embedded one starts.

    In a user's own process it must be `lasting`, as Ray's would be: their data sets live in it, and later runs join it.
    """
    runs = processes.cores() if lasting else 1
    with contextlib.ExitStack() as stack:

        def take_over() -> None:
            from runner.cluster.private import auto_start

            stack.enter_context(auto_start.replaced(lambda: connection.connected(config, runs), lasting=lasting))

        stack.enter_context(once_imported("ray", take_over))
        yield
