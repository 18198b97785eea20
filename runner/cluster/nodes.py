"""What a worker needs of a node, what a node has, and how many such workers it holds. Nothing here asks Ray."""

import math
from dataclasses import dataclass, field
from typing import Any

from runner.common.format import listing
from runner.config.placement import parse_selector

Resources = dict[str, float]
ACCELERATOR = "accelerator_type:"  # Ray gives a node one resource of this name and its GPUs' model
DATA_CPUS = "runner/data-cpus"  # the label of an embedded Ray's node: how many of its CPUs are not for workers
_RAYS_OWN = ("node:", "object_store_memory")


@dataclass(frozen=True)
class Need:
    """One worker's resources, and the selectors that its node's labels must satisfy."""

    resources: Resources
    labels: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        amounts = [describe(name, amount) for name, amount in self.resources.items()]
        return listing([*amounts, *(f"the label {name}={value}" for name, value in self.labels.items())])

    @property
    def is_choosy(self) -> bool:
        """Whether it asks for more than CPUs and GPUs."""
        return bool(self.labels or self.resources.keys() - {"CPU", "GPU"})

    def scaling(self) -> dict[str, Any]:
        """Its part of the arguments of Ray Train's ScalingConfig."""
        return {
            "use_gpu": "GPU" in self.resources,
            "resources_per_worker": self.resources,
            "label_selector": self.labels or None,
        }

    def parts(self) -> dict[str, "Need"]:
        """Each setting, with what it alone asks for."""
        parts = {_setting(name): Need({name: amount}) for name, amount in self.resources.items()}
        return parts | {f"workers.labels.{name}": Need({}, {name: value}) for name, value in self.labels.items()}


@dataclass(frozen=True)
class Node:
    """A node that is running, or one that the autoscaler may add."""

    resources: Resources
    labels: dict[str, str] = field(default_factory=dict)

    def suits(self, need: Need) -> bool:
        has_enough = all(_times(self.resources.get(name, 0), amount) for name, amount in need.resources.items())
        return has_enough and all(_selects(selector, self.labels.get(name)) for name, selector in need.labels.items())

    def holds(self, need: Need) -> int:
        """How many such workers."""
        if not self.suits(need):
            return 0
        return min(_times(self.resources[name], amount) for name, amount in need.resources.items())

    def compared_with(self, need: Need) -> str:
        """What it has of each thing that the worker asks for."""
        words = []
        for name in need.resources:
            if name.startswith(ACCELERATOR):
                models = [describe(each, 1) for each in self.resources if each.startswith(ACCELERATOR)]
                words += models or ["no accelerator named"]
            else:
                words.append(describe(name, self.resources.get(name, 0)))
        for name in need.labels:
            words.append(f"the label {name}={self.labels[name]}" if name in self.labels else f"no label {name}")
        return listing(words)

    def offers(self) -> list[str]:
        """All that a config can choose it by, apart from what only tells one node from another."""
        names = sorted(name for name in self.resources if not name.startswith(_RAYS_OWN))
        chosen = sorted(self.labels.keys() - {"ray.io/node-id", DATA_CPUS})
        labels = [f"the label {name}={self.labels[name]}" for name in chosen]
        return [describe(name, self.resources[name]) for name in names] + labels


def describe(name: str, amount: float) -> str:
    if name.startswith(ACCELERATOR):
        return f"the accelerator {name.removeprefix(ACCELERATOR)}"
    if name == "memory":
        return f"{amount / 2**30:.4g} GiB of memory"
    return f"{amount:g} {name}"


def _setting(resource: str) -> str:
    if resource.startswith(ACCELERATOR):
        return "workers.accelerator"
    own = {"CPU": "workers.cpus", "GPU": "workers.gpus", "memory": "workers.memory"}
    return own.get(resource, f"workers.resources.{resource}")


def _selects(selector: str, value: str | None) -> bool:
    """As in Ray, a negated selector also takes a node that lacks the label."""
    negated, values = parse_selector(selector)
    return (value in values) != negated


def _times(supply: float, amount: float) -> int:
    if amount < 1:  # a share of a GPU cannot span two of them
        return int(supply) * math.floor(1 / amount + 1e-9)
    return math.floor(supply / amount + 1e-9)
