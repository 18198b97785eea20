"""One lap of the user's sampler or batch sampler."""

import itertools
import operator
from typing import Any

import numpy as np
import torch

from runner.common.errors import ConfigError
from runner.common.log import say_once, warn
from runner.common.seeds import derive
from runner.data import contents, own_generators, private
from runner.data.source import Source, Tensors
from runner.device.rng import seed_cpu
from runner.distributed.group import Group
from runner.introspection.accessors import has_state


def prepare(source: Source, lap: int, *seed: int | str) -> None:
    """Checks the samplers, seeds them and tells them the lap."""
    name = type(source.samplers[0]).__name__
    if not hasattr(source.samplers[0], "__len__"):
        raise ConfigError(f"The sampler {name} needs a __len__, which says how long an epoch is.")
    seed_cpu(*seed, lap)
    for each in source.samplers:
        if getattr(each, "num_replicas", 1) != 1 and not source.per_rank:
            raise ConfigError(
                f"The sampler {name} shards by rank, and so does the runner. Give it num_replicas=1, rank=0, or wrap "
                "the loader in runner.Stream(loader, per_rank=True)."
            )
        if private.is_stateful_distributed(each):  # its state is from the end of the last lap's draw
            private.rewind(each)
        if hasattr(each, "set_epoch"):
            each.set_epoch(lap)
        generator = getattr(each, "generator", None)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(derive(*seed, lap))


def draw(source: Source, group: Group) -> list[Any]:
    """Indices, or a list of them for each batch."""
    name = type(source.samplers[0]).__name__
    drawn = _lap(source)
    has_lists = source.batch_sampler is not None or (source.batched and any(map(_is_a_list, drawn)))
    try:
        drawn = [list(map(operator.index, each)) for each in drawn] if has_lists else list(map(operator.index, drawn))
    except TypeError as error:
        raise ConfigError(f"The sampler {name} must yield whole-number indices: {error}.") from None
    indices = np.array(list(itertools.chain(*drawn)) if has_lists else drawn)
    # Any other data set is asked for the index, and may have keys that its length says nothing about.
    if isinstance(source.dataset, Tensors):
        length = len(source.dataset)
        beyond = indices[(indices >= length) | (indices < -length)]
        if len(beyond):
            raise ConfigError(
                f"The sampler {name} gave the index {beyond[0]}, but the data set has {length} samples. "
                "Was the sampler built for another set?"
            )
    if group.world_size == 1 or source.per_rank:
        return drawn
    return _agreed(source, drawn, indices, group)


def _lap(source: Source) -> list[Any]:
    """A whole lap's draw leaves a sampler in the state of a spent iterator, after which the next one begins anew."""
    sampler = source.samplers[0]
    if not any(map(has_state, source.samplers)):
        return list(itertools.islice(sampler, len(sampler)))
    own = own_generators.find(source.samplers)
    own_before = own_generators.states(own)
    global_before = own_generators.global_states()
    if drawn := list(itertools.islice(sampler, len(sampler))):
        return drawn
    own_generators.restore(own, own_before)
    own_generators.put_global(*global_before)
    return list(itertools.islice(sampler, len(sampler)))


def _is_a_list(index: Any) -> bool:
    """A tuple is not, since a data set would take it for one index with several dimensions."""
    return isinstance(index, list | range) or (getattr(index, "ndim", 0) == 1 and len(index) > 1)


def _agreed(source: Source, drawn: list[Any], indices: np.ndarray, group: Group) -> list[Any]:
    """Ranks take their shares of one order, so all need the same one."""
    if len(set(group.exchange("comparing samplers", contents.fingerprint(indices.tobytes())))) == 1:
        return drawn
    name = type(source.samplers[0]).__name__
    members = group.exchange("comparing samplers' indices", contents.fingerprint(np.sort(indices).tobytes()))
    if len(set(members)) == 1 or source.stated:
        say_once(f"The sampler {name} draws another order on each rank, so all ranks follow rank 0's.")
        return group.from_main("sharing a sampler's order", drawn)
    warn(
        f"The sampler {name} differs between ranks, and each rank takes only its share of what it draws. If it shards "
        "by rank, wrap the loader in runner.Stream(loader, per_rank=True). If it draws from the whole set, "
        "runner.Stream(loader) makes all ranks follow rank 0's draw."
    )
    return drawn
