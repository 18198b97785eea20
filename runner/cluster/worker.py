"""The function that Ray Train runs on each worker."""

import dataclasses
import os
import socket
from typing import Any

import psutil
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from runner.cluster.data import attempt as with_ray_data
from runner.common.errors import ConfigError, StorageError
from runner.lifecycle import node_checks
from runner.lifecycle.job import Job
from runner.lifecycle.placement import Placement
from runner.records.attempts import Attempt, AttemptFailed, Failure
from runner.storage import open_store
from runner.training.main import Worker, begin_attempt
from runner.watchdog.signals import let_children_hear_sigterm

_Rendezvous = str | tuple[str, int]


def work(task: dict[str, Any]) -> dict[str, Any]:
    job: Job = dataclasses.replace(task["job"], config=task["job"].config.on_this_node())
    context = ray.train.get_context()
    rank = context.get_world_rank()
    greeting: tuple[int, _Rendezvous] | None = None
    listener = None
    try:
        if job.has_attempts:
            node_checks.check_storage(open_store(job.location), job.lease)
        node_checks.check_files(job.config, job.paths)
        number = begin_attempt(job).number if rank == 0 and job.has_attempts else 0
    except ConfigError as error:
        raise AttemptFailed(Failure("usage", str(error), rank)) from None
    except StorageError as error:
        raise AttemptFailed(Failure("transient" if error.may_pass else "storage", str(error), rank)) from None
    if rank == 0:
        rendezvous, listener = _open_rendezvous(f"{task['scratch']}/rendezvous-{number}")
        greeting = (number, rendezvous)
    number, rendezvous = broadcast_from_rank_zero(greeting)
    _use_rays_network()
    placement = Placement(
        rank=rank,
        world_size=context.get_world_size(),
        local_rank=context.get_local_rank(),
        node_rank=context.get_node_rank(),
        node=ray.get_runtime_context().get_node_id(),
        gpu=own_gpu(),
        rendezvous=rendezvous,
        listener=listener,
    )
    let_children_hear_sigterm()
    return with_ray_data.run(Worker(job, placement, Attempt(open_store(job.location), number)))


def _open_rendezvous(file: str) -> tuple[_Rendezvous, int | None]:
    """Where the ranks meet, and the socket that listens there. On one machine the file will do."""
    host = ray.util.get_node_ip_address()
    if host in ("127.0.0.1", "::1"):
        return file, None
    # Bound here, because torch's store would listen on every interface.
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = server.getsockname()[1]
    return (host, port), server.detach()


def _use_rays_network() -> None:
    """gloo would go by the host's name, which on many machines means loopback. NCCL would take the first card."""
    host = ray.util.get_node_ip_address()
    for card, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", card)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={card}")  # or it would be a prefix


def own_gpu() -> int | None:
    """Each worker sees all of its group's GPUs on the node, which NCCL needs."""
    mine = [str(each) for each in ray.get_gpu_ids()]
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(mine[0]) if mine else None
