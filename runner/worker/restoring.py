"""Putting a checkpoint's state in place without holding it twice, on the device or on the host."""

import contextlib
import copy
import ctypes
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from runner.worker import dtensors

_COPIES = (torch.Tensor.copy_, torch.Tensor.to, torch.Tensor.clone)


@dataclass
class Origin:
    """Where the tensors of a saved state are, and were. Each storage is held, so that its address stays its own."""

    mapped: dict[int, torch.UntypedStorage] = field(default_factory=dict)  # still in their file, and read on use
    on_gpu: dict[int, torch.UntypedStorage] = field(default_factory=dict)  # when they were saved
    # Reads the sharded tensors that a state has stubs for, into those of a second state where they fit.
    fill: Callable[[Any, Any], Any] = field(default=lambda state, live: state)

    def was_on_gpu(self, tensor: torch.Tensor) -> bool:
        parts = tensor._values() if tensor.is_sparse else tensor
        return _address(parts) in self.on_gpu

    def drop_pages(self, tensor: torch.Tensor) -> None:
        """They would count as this process's memory. The kernel reads them again if they are used again."""
        storage = self.mapped.get(_address(tensor))
        # torch.load leaves the version at 1. A later change, by a load hook, would go with the pages.
        if storage is not None and tensor._version <= 1:
            start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
            size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size > 0:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if type(tensor) is torch.Tensor and tensor.layout == torch.strided else 0


class _Streaming(TorchFunctionMode):
    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self.origin = origin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _COPIES:
            for each in filter(torch.is_tensor, args):
                self.origin.drop_pages(each)
        return result


def streaming(origin: Origin) -> contextlib.AbstractContextManager[Any]:
    """Meanwhile a saved tensor takes host memory only while it is being copied."""
    return _Streaming(origin) if origin.mapped else contextlib.nullcontext()


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return filter(torch.is_tensor, pytree.tree_leaves(value))


def sharing_tensors(state: Any, shared: Any) -> Any:
    """A deep copy, but for the tensors that are in `shared`."""
    return copy.deepcopy(state, {id(each): each for each in tensors_in(shared)})


def own_copy(state: Any, origin: Origin, device: torch.device, live: Any = None) -> Any:
    """For something that may keep what it loads, and change it. A tensor that was on a GPU goes back to the device.

    So does one that takes the place of a tensor on the device in the state `live`.
    """
    moved = {path for path, each in pytree.tree_leaves_with_path(live) if getattr(each, "device", None) == device}
    copies: dict[int, Any] = {}
    for path, each in pytree.tree_leaves_with_path(state):
        if dtensors.is_sharded(each):  # just read, so nothing else has it
            copies[id(each)] = each
        elif torch.is_tensor(each) and id(each) not in copies:
            copies[id(each)] = each.to(device if origin.was_on_gpu(each) or path in moved else each.device, copy=True)
            origin.drop_pages(each)
    return copy.deepcopy(state, copies)


def make_room(optimizer: Optimizer, state: dict[str, Any], *, scoring: bool) -> dict[str, Any]:
    """Frees what a load would replace, and returns the part of the saved state that is worth loading.

    `scoring` where no step will follow. Some optimizers then swap their state into the weights, but not torch's own.
    """
    if not _loads_as_torch_does(optimizer):
        return state
    optimizer.state.clear()
    return state | {"state": {}} if scoring and type(optimizer).__module__.startswith("torch.optim") else state


def load_optimizer(optimizer: Optimizer, state: dict[str, Any], origin: Origin) -> None:
    on_gpu = not any(each.is_cpu for group in optimizer.param_groups for each in group["params"])
    if on_gpu and _loads_as_torch_does(optimizer):
        # torch then copies all to the device but the counts of steps.
        state = sharing_tensors(state, [each for each in tensors_in(state["state"]) if each.numel() > 1])
    else:
        state = own_copy(state, origin, torch.device("cpu"))
    with streaming(origin):
        optimizer.load_state_dict(state)


def _loads_as_torch_does(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is Optimizer.load_state_dict
