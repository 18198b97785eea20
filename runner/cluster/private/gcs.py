"""What only Ray's global control service knows or does: drains, notices, and reservations that nobody will free."""

from typing import Any

import ray
from ray.core.generated import autoscaler_pb2, gcs_pb2
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup

_raylet: Any = ray._raylet
HEAD = "node:__internal_head__"  # a resource that only the head has
# The labels that a node gives itself, from its hardware and its environment.
FOUND_LABELS = {
    f"ray.io/{name}"
    for name in ("node-id", "node-group", "accelerator-type", "market-type", "availability-region", "availability-zone")
}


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


def leave_notice(text: str) -> None:
    """For the driver of this job. It replaces one that has not been taken."""
    internal_kv._internal_kv_put(_notice_key(), text)


def take_notice() -> str | None:
    text = internal_kv._internal_kv_get(_notice_key())
    if not text:
        return None
    internal_kv._internal_kv_del(_notice_key())
    return text.decode()


def _notice_key() -> str:
    return f"runner-notice-{ray.get_runtime_context().get_job_id()}"


def release_orphans() -> None:
    """Free what this job's dead controllers had reserved. Ray would hold it until the job ends."""
    job = ray._private.worker.global_worker.current_job_id.binary()
    for data in ray._private.state.state._connect_and_get_accessor().get_placement_group_table():
        group = gcs_pb2.PlacementGroupTableData.FromString(data)  # type: ignore[attr-defined]
        orphan = group.creator_actor_dead and not ray.ActorID(group.creator_actor_id).is_nil()
        if orphan and group.creator_job_id == job and not group.is_detached and group.state != group.REMOVED:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))
