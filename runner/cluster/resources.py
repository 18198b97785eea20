"""What a worker needs, and how many such workers a cluster has room for."""

import contextlib
import math
from collections.abc import Collection

import ray

from runner.cluster import autoscaler
from runner.cluster.autoscaler import Growth
from runner.cluster.nodes import ACCELERATOR, DATA_CPUS, Need, Node, Resources, describe
from runner.cluster.private import elastic
from runner.cluster.private.gcs import HEAD
from runner.common.errors import ConfigError
from runner.common.format import listing, plural
from runner.common.log import warn
from runner.config import placement
from runner.config.schema import Workers

_PROBE = 8  # workers beyond today's to ask for, where nobody says how far a cluster grows
_ACCELERATOR_SHARE = 0.001  # as Ray itself asks for a model: so little that it limits nothing


def need(workers: Workers, embedded: bool) -> Need:
    """Refuses a worker that no node could ever hold."""
    if embedded:
        return need_here(workers, gpu_count())
    return need_on_cluster(workers, nodes().values(), autoscaler.growth())


def need_here(workers: Workers, supply: int) -> Need:
    """`supply` is this machine's GPUs. Its Ray was started with the CPUs that the workers need."""
    placement.say_unused(workers.placed_by)
    gpus = workers.gpus
    if gpus == "auto":  # more workers than GPUs share them, and Ray counts in ten-thousandths
        gpus = math.floor(1e4 / math.ceil(workers.fewest / supply)) / 1e4 if supply else 0
    if gpus and workers.fewest > Node({"GPU": supply}).holds(Need({"GPU": gpus})):
        raise ConfigError(
            f"{workers.fewest} workers with {gpus:g} GPU each do not fit on this machine's {supply:g}. "
            "Lower workers.count or workers.gpus, or set workers.gpus=auto."
        )
    return Need(_nonzero({"CPU": workers.cpus, "GPU": gpus}))


def need_on_cluster(workers: Workers, running: Collection[Node], growth: Growth) -> Need:
    gpus = _automatic_gpus(workers, running, growth) if workers.gpus == "auto" else workers.gpus
    resources: Resources = {"CPU": workers.cpus, "GPU": gpus}
    if workers.accelerator and gpus:
        resources[ACCELERATOR + workers.accelerator] = _ACCELERATOR_SHARE
    elif workers.accelerator:
        warn(f"workers.accelerator is {workers.accelerator}, but workers.gpus is 0, so it is not applied.")
    wanted = Need(_nonzero(resources | {"memory": workers.memory or 0} | workers.resources), workers.labels)
    if growth.known:
        _check(wanted, running, growth)
    return wanted


def _automatic_gpus(workers: Workers, running: Collection[Node], growth: Growth) -> float:
    """One, if any of the nodes that the config chooses has some."""
    if workers.accelerator:
        return 1
    choice = Need(workers.resources, workers.labels)
    chosen = [node for node in _all(running, growth) if node.suits(choice)]
    chosen = chosen or [kind.stated for kind in growth.types if kind.might_suit(choice)]
    if any(node.resources.get("GPU") for node in chosen):
        return 1
    if not growth.known:
        which = " on the chosen nodes" if choice.is_choosy else ""
        warn(f"The cluster has no GPU{which} now, so none is asked for. If it can add some, set workers.gpus=1.")
    return 0


def _check(wanted: Need, running: Collection[Node], growth: Growth) -> None:
    every = _all(running, growth)
    if any(node.suits(wanted) for node in every):
        return
    if possible := [kind for kind in growth.types if kind.might_suit(wanted)]:
        unstated = _lacking(wanted, [possible[0].stated])
        warn(
            f"A worker needs {wanted}, and no node has that now. The autoscaler adds a node only for what its type "
            f"states, and the type {possible[0].name} states nothing that meets {listing(unstated)}. "
            "Unless such a node is starting, add that to the type's resources or labels."
        )
        return
    kinds = sorted({node.compared_with(wanted) for node in every})
    grows = "can add only" if growth.types else "does not autoscale, and has only"
    advice = "Lower workers.cpus or workers.gpus, or add a larger node."
    if wanted.is_choosy:
        lacking = _lacking(wanted, every)
        keys = listing(lacking) if lacking else f"one of {listing(list(wanted.parts()))}"
        advice = f"Change {keys}, or add such a node."
    raise ConfigError(f"A worker needs {wanted}, but the cluster {grows} nodes with {'; '.join(kinds)}. {advice}")


def _lacking(wanted: Need, among: list[Node]) -> list[str]:
    """The settings that none of these nodes meets, even taken alone."""
    return [key for key, part in wanted.parts().items() if not any(node.suits(part) for node in among)]


def gpu_count() -> int:
    return int(sum(node.resources.get("GPU", 0) for node in nodes().values()))


def free_gpu_count() -> int:
    return int(ray.available_resources().get("GPU", 0))


def room(wanted: Need) -> int:
    """How many such workers the cluster holds at its largest."""
    return room_among(wanted, nodes().values(), autoscaler.growth())


def ceiling(wanted: Need) -> int | None:
    """The most workers that the autoscaler can provide for, or an embedded Ray, where that is known."""
    with contextlib.suppress(ray.exceptions.RayError):
        if is_embedded() or autoscaler.growth().types:
            return room(wanted)
    return None


def room_among(wanted: Need, running: Collection[Node], growth: Growth) -> int:
    now = sum(node.holds(wanted) for node in running)
    if not growth.known:
        return now + _PROBE
    added = sorted((kind.stated.holds(wanted) for kind in growth.types for _ in range(kind.most)), reverse=True)
    on_the_head = sum(node.holds(wanted) for node in running if HEAD in node.resources)
    return max(now, on_the_head + sum(added[: growth.most]))


def describe_supply(wanted: Need, may_grow: bool = True) -> str:
    free = ray.available_resources()
    total = ray.cluster_resources()
    counted = [name for name in wanted.resources if not name.startswith(ACCELERATOR)]
    # Only the second amount is followed by its unit.
    now = [
        f"{describe(name, free.get(name, 0)).split()[0]} of {describe(name, total.get(name, 0))}" for name in counted
    ]
    grows = may_grow and autoscaler.growth().types
    growth = f", and can grow to hold {plural(room(wanted), 'such worker')}" if grows else ""
    text = f"The cluster has {listing(now)} free{growth}."
    if not wanted.is_choosy:
        return text
    running = nodes().values()
    suitable = sum(node.suits(wanted) for node in running)
    return f"{text} Of its {plural(len(running), 'node')}, {suitable} could hold such a worker."


def nodes() -> dict[str, Node]:
    """Those that are running, by id, with what they have for workers."""
    return {node["NodeID"]: _for_workers(node["Resources"], node["Labels"]) for node in ray.nodes() if node["Alive"]}


def _for_workers(resources: Resources, labels: dict[str, str]) -> Node:
    if DATA_CPUS in labels:
        resources = resources | {"CPU": resources["CPU"] - int(labels[DATA_CPUS])}
    return Node(resources, labels)


def is_embedded() -> bool:
    return any(DATA_CPUS in node.labels for node in nodes().values())


def unreserved_cpus() -> float:
    """The most that workers and trials leave of any one node."""
    left = elastic.left_over(nodes(), ray.util.placement_group_table(), Need({}))
    return max((each.get("CPU", 0) for each in left.values()), default=0)


def _all(running: Collection[Node], growth: Growth) -> list[Node]:
    return [*running, *(kind.stated for kind in growth.types)]


def _nonzero(resources: Resources) -> Resources:
    return {name: amount for name, amount in resources.items() if amount}
