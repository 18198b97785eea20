"""Sending values that hold many small tensors to all ranks."""

import io
import pickle
from collections import defaultdict
from typing import Any, TypeVar

import torch

from runner.distributed.group import Group

T = TypeVar("T")
_Kind = tuple[bool, torch.dtype]  # whether on the host, and the type


def exchange(group: Group, purpose: str, value: T) -> list[T]:
    """As `Group.exchange`. Another rank's tensors arrive on this rank's device, unless they were on the host."""
    if group.world_size == 1:
        return [value]
    parcels = group.exchange(purpose, _packed(value))
    return [value if rank == group.rank else _unpacked(*each, group.device.torch) for rank, each in enumerate(parcels)]


def _packed(value: object) -> tuple[bytes, dict[_Kind, bytes]]:
    """Tensors of a kind are copied together. Pickling each alone is slow, and waits for the device each time."""
    alike: dict[_Kind, list[torch.Tensor]] = defaultdict(list)
    sizes: dict[_Kind, int] = defaultdict(int)

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            if not torch.is_tensor(thing) or thing.layout != torch.strided:
                return None
            kind = thing.is_cpu, thing.dtype
            alike[kind].append(thing.detach().reshape(-1))
            sizes[kind] += thing.numel()
            return kind, sizes[kind] - thing.numel(), tuple(thing.shape)

    outline = io.BytesIO()
    Pickler(outline).dump(value)
    flat = {kind: torch.cat(tensors).cpu().view(torch.uint8).numpy().tobytes() for kind, tensors in alike.items()}
    return outline.getvalue(), flat


def _unpacked(outline: bytes, contents: dict[_Kind, bytes], device: torch.device) -> Any:
    flat = {}
    for (is_on_host, dtype), data in contents.items():
        values = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
        flat[is_on_host, dtype] = values if is_on_host else values.to(device)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> torch.Tensor:
            kind, start, shape = place
            return flat[kind][start : start + torch.Size(shape).numel()].reshape(shape).clone()

    return Unpickler(io.BytesIO(outline)).load()
