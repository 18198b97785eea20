"""The weights among a checkpoint's items: which there are, which are marked as frozen, and each one's checksum."""

import hashlib
from collections.abc import Hashable
from typing import Any

import torch

from runner.checkpoint.files import Item
from runner.common.nested import Key
from runner.device import dtensors, serialization
from runner.distributed.group import Group
from runner.watchdog.heartbeat import Phase

Weights = dict[Key, torch.Tensor]  # a key begins with the kept name
Index = dict[Key, tuple[str, int]]  # each tensor's SHA-256 and bytes
_LIGHTNING_WEIGHTS = ("state_dict", "current_model_state")  # WeightAveraging adds the second


def weights_in(items: dict[str, Item]) -> Weights:
    found: dict[Key, Any] = {}
    for name, item in items.items():
        if item.kind == "parameter":
            found[(name,)] = item.state
        elif item.kind == "module" and isinstance(item.state, dict):
            found |= {(name, key): value for key, value in item.state.items()}
        elif item.kind == "lightning":
            for part in _LIGHTNING_WEIGHTS:
                found |= {(name, part, key): value for key, value in item.state.get(part, {}).items()}
    return {key: value for key, value in found.items() if _is_plain(value)}


def marked_frozen(items: dict[str, Item], weights: Weights) -> set[Key]:
    """The parameters that require no gradient, as a module's `Attributes` list them, and all that are tied to those."""
    names = {name: set(item.state.get("frozen", ())) for name, item in items.items() if name.endswith(".attributes")}
    marked = {_memory(each) for key, each in weights.items() if key[-1] in names.get(f"{key[0]}.attributes", ())}
    return {key for key, each in weights.items() if _memory(each) in marked}


def index_of(weights: Weights, group: Group) -> Index:
    """Every rank must call it. The tensors that are not sharded are rank 0's, and only its result has them."""
    digests = _sharded_digests({key: each for key, each in weights.items() if dtensors.is_sharded(each)}, group)
    if group.is_main:
        by_memory: dict[Hashable, str] = {}  # tied weights are read once
        for key, tensor in weights.items():
            if key in digests:
                continue
            if _memory(tensor) not in by_memory:
                by_memory[_memory(tensor)] = _digest(tensor, "whole")
                group.heartbeat.tick()
            digests[key] = by_memory[_memory(tensor)]
    return {key: (digests[key], each.numel() * each.element_size()) for key, each in weights.items() if key in digests}


def size(index: Index) -> int:
    return sum(count for _, count in index.values())


def _sharded_digests(weights: Weights, group: Group) -> dict[Key, str]:
    """Of the whole tensors, so that they hold at any worker count. Each rank has one of them at a time."""
    if group.mesh is None:
        return {}
    keys = list(weights)
    digests: dict[Key, str] = {}
    for start in range(0, len(keys), group.world_size):
        mine = {}
        with group.heartbeat.during(Phase.COLLECTIVE):
            for rank, key in enumerate(keys[start : start + group.world_size]):
                whole = dtensors.whole(weights[key])
                if rank == group.rank:
                    mine[key] = whole
        digests |= {key: _digest(tensor, "sharded") for key, tensor in mine.items()}
        group.heartbeat.tick()
    return {key: digest for theirs in group.exchange("checksumming weights", digests) for key, digest in theirs.items()}


def _digest(tensor: torch.Tensor, form: str) -> str:
    """`form` keeps whole and sharded tensors apart, so that a checkpoint's bases are in the form that it is in."""
    digest = hashlib.sha256(repr((form, tensor.dtype, *tensor.shape)).encode())
    digest.update(serialization.host_bytes(tensor))
    return digest.hexdigest()


def _memory(tensor: torch.Tensor) -> Hashable:
    part = dtensors.local(tensor)
    return part.device, part.data_ptr(), part.dtype, part.shape, part.stride(), part.is_conj()


def _is_plain(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)
