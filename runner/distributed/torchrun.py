"""The environment that torchrun gives its processes, for the libraries that read it."""

import socket

from runner.distributed.group import Group


def variables(group: Group, run_name: str, restarts: int, most_restarts: int) -> dict[str, str]:
    """Every rank calls this. The group has set RANK, LOCAL_RANK and WORLD_SIZE.

    A single worker gets none, like a plain `python train.py`: they would make a library set up a group of its own.
    """
    if group.world_size == 1:
        return {}
    placement = group.placement
    address = _free_address(placement.rendezvous) if group.is_main else None
    ranks = group.exchange("starting", (placement.node_rank, address))
    nodes = [node for node, _ in ranks]
    host, port = ranks[0][1] or ("", 0)
    values = {
        "LOCAL_WORLD_SIZE": nodes.count(placement.node_rank),
        "GROUP_RANK": placement.node_rank,
        "GROUP_WORLD_SIZE": len(set(nodes)),
        "ROLE_NAME": "default",
        "ROLE_RANK": group.rank,
        "ROLE_WORLD_SIZE": group.world_size,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": run_name,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": most_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in values.items()}


def _free_address(rendezvous: str | tuple[str, int]) -> tuple[str, int]:
    """The ranks have met already, so nothing listens there unless a library opens a store of its own."""
    host = "127.0.0.1" if isinstance(rendezvous, str) else rendezvous[0]
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]
