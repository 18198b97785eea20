"""What a cluster may grow into. Ray publishes none of it, so this reads the file that its autoscaler was given."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil
import ray
import yaml

from runner.cluster.nodes import ACCELERATOR, DATA_CPUS, Need, Node
from runner.cluster.private.gcs import FOUND_LABELS, HEAD
from runner.cluster.private.processes import autoscaler_monitors

T = TypeVar("T")
_FRESH_SECONDS = 60


@dataclass(frozen=True)
class NodeType:
    """A kind of node that the autoscaler may add. On AWS, `ray up` has filled in its memory and its accelerator."""

    name: str
    stated: Node  # the autoscaler goes by this alone
    most: int
    commands: str = ""  # that start Ray on it

    def might_suit(self, need: Need) -> bool:
        """Whether a node of this type could suit once it is up, with what it finds itself or its commands add."""
        resources = {name: amount for name, amount in need.resources.items() if not self._may_gain(name)}
        labels = {name: selector for name, selector in need.labels.items() if not self._may_be_labelled(name)}
        return self.stated.suits(Need(resources, labels))

    def _may_gain(self, resource: str) -> bool:
        stated = self.stated.resources
        if resource in stated or resource in ("CPU", "GPU"):
            return False
        if resource.startswith(ACCELERATOR) and stated.get("GPU"):
            return not any(name.startswith(ACCELERATOR) for name in stated)
        return resource == "memory" or resource.startswith("node:") or resource in self.commands

    def _may_be_labelled(self, name: str) -> bool:
        if name in self.stated.labels:
            return False
        return (
            name in FOUND_LABELS or "--labels-file" in self.commands or f"{name}=" in self.commands.replace('":', "=")
        )


@dataclass(frozen=True)
class Growth:
    """The nodes that an autoscaler may add. By default there are none."""

    types: list[NodeType] = field(default_factory=list)
    most: int = 0  # nodes beside the head
    known: bool = True  # not where the autoscaler runs elsewhere, as under KubeRay


def growth() -> Growth:
    return _growth(ray.get_runtime_context().gcs_address, int(time.monotonic() // _FRESH_SECONDS))


def on_the_head(function: Callable[[Any], T], argument: object, timeout: float | None = None) -> T:
    here = ray.get_runtime_context().get_node_id()
    if any(node["NodeID"] == here and HEAD in node["Resources"] for node in ray.nodes()):
        return function(argument)
    task = ray.remote(num_cpus=0, resources={HEAD: 0.001})(function)
    return ray.get(task.remote(argument), timeout=timeout)


def parse(config: dict[str, Any]) -> Growth:
    most = config["max_workers"]
    commands = " ".join(config.get("worker_start_ray_commands") or ())
    types = [
        NodeType(name, Node(kind["resources"], kind.get("labels") or {}), kind.get("max_workers", most), commands)
        for name, kind in config["available_node_types"].items()
    ]
    types = [kind for kind in types if kind.most]
    # A type that states no resources gets whatever its machine turns out to have.
    return Growth(types, most, all("CPU" in kind.stated.resources for kind in types))


@functools.lru_cache(maxsize=1)
def _growth(address: str, period: int) -> Growth:
    if any(DATA_CPUS in node["Labels"] for node in ray.nodes()):  # an embedded Ray, which has no autoscaler
        return Growth()
    return on_the_head(_read, address)


def _read(address: str) -> Growth:
    """This must run on the head."""
    for monitor, name in autoscaler_monitors(address):
        if name is None:
            return Growth()
        with contextlib.suppress(OSError, KeyError, TypeError, AttributeError, yaml.YAMLError, psutil.Error):
            return parse(yaml.safe_load(Path(monitor.cwd(), os.path.expanduser(name)).read_bytes()))
    return Growth(known=False)
