"""What a cluster may grow into. Ray publishes none of it, so this reads the file that its autoscaler was given."""

import contextlib
import functools
import os
import time
from dataclasses import dataclass, field

import psutil
import ray
import yaml

from runner.cluster import private

_FRESH_SECONDS = 60


@dataclass(frozen=True)
class Growth:
    types: list[tuple[dict[str, float], int]] = field(default_factory=list)  # each one's resources and greatest number
    most: int = 0  # nodes beside the head
    known: bool = True  # not where the autoscaler runs elsewhere, as under KubeRay


def growth() -> Growth:
    return _growth(ray.get_runtime_context().gcs_address, int(time.monotonic() // _FRESH_SECONDS))


@functools.lru_cache(maxsize=1)
def _growth(address: str, period: int) -> Growth:
    here = ray.get_runtime_context().get_node_id()
    if any(node["NodeID"] == here and private.HEAD in node["Resources"] for node in ray.nodes()):
        return _read(address)
    return ray.get(ray.remote(num_cpus=0, resources={private.HEAD: 0.001})(_read).remote(address))


def _read(address: str) -> Growth:
    """On the head, where a monitor runs even if it has nothing to scale."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        options = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        is_monitor = any(word.endswith("monitor.py") and "autoscaler" in word for word in words)
        if is_monitor and options.get("--gcs-address", "").rpartition(":")[2] == address.rpartition(":")[2]:
            if "--autoscaling-config" not in options:
                return Growth()
            with contextlib.suppress(OSError, KeyError, TypeError, yaml.YAMLError, psutil.Error):
                return _parse(os.path.join(process.cwd(), os.path.expanduser(options["--autoscaling-config"])))
    return Growth(known=False)


def _parse(path: str) -> Growth:
    with open(path, "rb") as file:
        config = yaml.safe_load(file)
    most, kinds = config["max_workers"], config["available_node_types"]
    types = [(kinds[name]["resources"], kinds[name].get("max_workers", most)) for name in kinds]
    types = [(resources, count) for resources, count in types if count]
    # A type that states no resources gets whatever its machine turns out to have.
    return Growth(types, most, all("CPU" in resources for resources, _ in types))
