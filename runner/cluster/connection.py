"""Reaching Ray: the one that is already connected, the one that RAY_ADDRESS names, or an embedded one."""

import contextlib
import importlib
import logging
import math
import os
import sys
from collections.abc import Iterator

import psutil

from runner.cluster.embedded import cleanup
from runner.cluster.private import variables
from runner.cluster.private.processes import FORK_CLIENT, WORKERS_PARENT
from runner.cluster.warm import environment, fork_server
from runner.common import hashing, processes
from runner.common.errors import ConfigError
from runner.config.load import Config
from runner.config.schema import Settings, Workers

_WORKER_BYTES = 1 << 30  # the least that a process with torch and a small model should count on
_NEVER_SECONDS = 10**7
DATA_CPUS_VARIABLE = "RUNNER_DATA_CPUS"
_DATA_CPUS = 8  # for a run: enough for a small pool of actors in training, one in validation, and their reads


def names_cluster() -> bool:
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


@contextlib.contextmanager
def connected(config: Config, runs: int = 1, *, for_a_tuner: bool = False) -> Iterator[bool]:
    """Yields whether Ray is embedded, and so ours alone. An embedded one has room for this many runs at once.

    `for_a_tuner` of the user's own, Tune's settings stay, the actors' output is shown, and every CPU is for trials.
    """
    refuse_ray_client()
    settings = config.settings
    with contextlib.ExitStack() as stack:
        wanted = variables.NO_UV_ENVIRONMENT
        if not for_a_tuner:
            wanted = wanted | train_variables(settings) | variables.FOR_A_SWEEP
        unset = {key: value for key, value in wanted.items() if key not in os.environ}
        stack.enter_context(processes.environment(unset))
        embedded = not names_cluster() and not is_connected()
        folder = None
        if embedded:
            data_cpus = 0 if for_a_tuner else _cpus_for_data(runs)
            stack.enter_context(
                processes.environment(variables.EMBEDDED | environment.RAY_FORKS | hashing.environment())
            )
            folder = stack.enter_context(cleanup.scratch(WORKERS_PARENT))
            modules = environment.to_preload(config, trials=runs > 1)
            users_folders = [*map(str, config.folders), *sys.path[:1]]  # the last is a calling script's own
            with processes.blocking(processes.JOB_SIGNALS_BUT_CTRL_C):
                stack.enter_context(fork_server.running(folder, modules, settings.workers.cpus, users_folders))
            # Ray's start waits for the fork server's imports. The driver's own belong beside those, not after them.
            importlib.import_module("runner.cluster.train")
        import ray

        from runner.cluster.private import startup

        if not ray.is_initialized():
            stack.callback(startup.shut_down)
            with startup.as_a_guest():
                if folder:
                    cpus = _cpus_for(settings.workers, runs)
                    with processes.blocking(processes.JOB_SIGNALS_BUT_CTRL_C):
                        startup.start_embedded(folder, cpus, FORK_CLIENT, data_cpus, shows_output=for_a_tuner)
                else:
                    _join()
        yield embedded


def refuse_ray_client() -> None:
    client = sys.modules.get("ray.util.client")
    if client and client.ray.is_connected():
        raise ConfigError(
            "This program is connected by Ray Client (ray://), but a run's driver has to be on a node of the cluster. "
            "Send the run with `runner submit`, or this script with `ray job submit`."
        )


def train_variables(settings: Settings) -> dict[str, str]:
    guards = settings.guards
    silence: float = _NEVER_SECONDS
    if guards.hang and guards.startup:  # our watchdog comes first
        silence = max(guards.hang.seconds, guards.startup.seconds) + 60
    # An elastic run may ask for nodes that have just gone, and asks for fewer only once that try has failed.
    is_elastic = settings.workers.fewest < settings.workers.most
    return variables.for_a_driver(silence, start_seconds=10 if is_elastic else 60)


def local_room(workers: Workers) -> int:
    """How many workers this machine's cores and memory have room for."""
    return min(int(processes.cores() / workers.cpus + 1e-9), psutil.virtual_memory().available // _WORKER_BYTES)


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _join() -> None:
    import ray

    address = os.environ["RAY_ADDRESS"]
    if address.startswith(("ray://", "http://", "https://")):
        raise ConfigError(
            f"RAY_ADDRESS is {address}. Run on a node of the cluster, with the head's host:port or 'auto'."
        )
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from None


def _cpus_for_data(runs: int) -> int:
    """They cost nothing until Ray Data uses them, while too few would stop a pipeline for good."""
    stated = os.environ.get(DATA_CPUS_VARIABLE)
    if not stated:
        return max(processes.cores(), _DATA_CPUS * runs)
    if not stated.isdecimal() or int(stated) < 1:
        raise ConfigError(f"{DATA_CPUS_VARIABLE} is '{stated}': expected a number of CPUs, from 1 up.")
    return int(stated)


def _cpus_for(workers: Workers, runs: int) -> int:
    """Exactly what the workers need: these decide how many run at once, and a process is started for each."""
    count = runs * workers.most if runs > 1 else max(workers.fewest, min(workers.most, local_room(workers)))
    if workers.cpus < 1:
        per_cpu = 1 // workers.cpus
        return math.ceil(count / per_cpu)
    return math.ceil(count * workers.cpus)
