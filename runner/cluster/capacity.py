"""What a worker needs, and how many such workers a cluster has room for."""

import math

import ray

from runner.cluster import private
from runner.core.errors import ConfigError
from runner.core.settings import Workers

Resources = dict[str, float]
_NAMES = ("CPU", "GPU")


def need(workers: Workers, embedded: bool) -> Resources:
    """Refuses a worker that no node could ever hold."""
    shapes = [shape for shape, _ in _nodes() + private.node_types()]
    supply, gpus = sum(shape.get("GPU", 0) for shape in shapes), workers.gpus
    if gpus == "auto":
        # On one machine, more workers than GPUs share them. A cluster may yet grow.
        gpus = 0 if not supply else math.floor(1e4 / math.ceil(workers.fewest / supply)) / 1e4 if embedded else 1
    if embedded and gpus and workers.fewest > supply * _fit(1, gpus):
        raise ConfigError(
            f"{workers.fewest} workers with {gpus:g} GPU each do not fit on this machine's {supply:g}. "
            "Lower workers.count or workers.gpus, or set workers.gpus=auto."
        )
    resources = {"CPU": workers.cpus, "GPU": gpus} if gpus else {"CPU": workers.cpus}
    if not room(resources):
        kinds = sorted({describe({name: shape.get(name, 0) for name in resources}) for shape in shapes})
        grows = "can add only" if private.node_types() else "does not autoscale, and has only"
        raise ConfigError(
            f"A worker needs {describe(resources)}, but the cluster {grows} nodes with {'; '.join(kinds)}. "
            "Lower workers.cpus or workers.gpus, or add a larger node."
        )
    return resources


def room(resources: Resources) -> int:
    """How many such workers the cluster holds at its largest."""

    def count(nodes: list[tuple[Resources, int]]) -> int:
        return sum(
            number * min(_fit(shape.get(name, 0), each) for name, each in resources.items()) for shape, number in nodes
        )

    return max(count(_nodes()), count(private.node_types()))


def describe(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())


def describe_supply(resources: Resources) -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    now = " and ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in resources)
    growth = f", and can grow to hold {room(resources)} such workers" if private.node_types() else ""
    return f"The cluster has {now} free{growth}."


def _nodes() -> list[tuple[Resources, int]]:
    return [({name: node["Resources"].get(name, 0) for name in _NAMES}, 1) for node in ray.nodes() if node["Alive"]]


def _fit(supply: float, each: float) -> int:
    # Shares of a GPU cannot span two of them.
    return int(supply) * math.floor(1 / each + 1e-9) if each < 1 else math.floor(supply / each + 1e-9)
