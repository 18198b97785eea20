"""Telling sharded tensors from whole ones, without the half second that their module takes to import."""

import sys
from typing import Any


def is_sharded(tensor: object) -> bool:
    # Another thread may be in the middle of importing the module.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(tensor, kind)


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Any:
    """Every rank must call it."""
    if not is_sharded(tensor):
        return tensor
    from torch.distributed import get_backend
    from torch.distributed.tensor import DeviceMesh, DTensor

    group = tensor.device_mesh.get_group()
    is_gathered = any(each.is_shard() for each in tensor.placements)
    if tensor.device.type == "cpu" or get_backend(group) != "gloo" or not is_gathered:
        return tensor.full_tensor()
    # Ranks that share a card. The gather that DTensor asks of gloo takes a GPU's memory for the host's, and crashes.
    mesh = DeviceMesh.from_group(group, "cpu")
    part = DTensor.from_local(local(tensor).cpu(), mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
    return part.full_tensor().to(tensor.device)


def split_like(target: Any, value: Any) -> Any:
    """A whole tensor that every rank has, split as its target is. Anything else stays as it is."""
    if not is_sharded(target) or is_sharded(value) or getattr(value, "shape", None) != target.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    # The part may be a view of the whole.
    return distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None).clone()
