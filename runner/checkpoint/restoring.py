"""Putting a checkpoint's state in place without holding it twice, on the device or on the host."""

import contextlib
import copy
import ctypes
import mmap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from runner.checkpoint.private import objects
from runner.device import dtensors
from runner.device.private import pytree, sparse_values

SHARD_STUB = "__runner_shard__"  # the key of what stands for a sharded tensor: its name, shape, type and axis
_COPIES = (torch.Tensor.copy_, torch.Tensor.to, torch.Tensor.clone)


@dataclass
class Origin:
    """Where the tensors of a saved state are, and were. Each storage is held, so that its address stays its own."""

    mapped: dict[int, torch.UntypedStorage] = field(default_factory=dict)  # still in their file, and read on use
    on_gpu: dict[int, torch.UntypedStorage] = field(default_factory=dict)  # when they were saved
    # Reads the sharded tensors that a state has stubs for, into those of a second state where they fit.
    fill: Callable[[Any, Any], Any] = field(default=lambda state, live: state)

    def was_on_gpu(self, tensor: torch.Tensor) -> bool:
        parts = sparse_values(tensor) if tensor.is_sparse else tensor
        return _address(parts) in self.on_gpu

    def is_mapped(self, tensor: torch.Tensor) -> bool:
        return _address(tensor) in self.mapped

    def keep_shared_pages(self, state: Any) -> None:
        """Where tensors are tied, a load hook's change to one would be lost with the pages of another."""
        for address, users in Counter(map(_address, tensors_in(state))).items():
            if users > 1:
                self.mapped.pop(address, None)

    def note_on_gpu(self, tensor: torch.Tensor) -> None:
        if address := _address(tensor):
            self.on_gpu[address] = tensor.untyped_storage()

    def drop_pages(self, tensor: torch.Tensor) -> None:
        """They would count as this process's memory. The kernel reads them again if they are used again."""
        storage = self.mapped.get(_address(tensor))
        if storage is None or not objects.is_as_loaded(tensor):  # a load hook's change would go with the pages
            return
        # Only whole pages, since a neighbour may lie on those at the ends.
        start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _address(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


class _Streaming(TorchFunctionMode):
    """Drops a saved tensor's pages as soon as it has been copied."""

    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self.origin = origin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _COPIES:
            for each in filter(torch.is_tensor, args):
                self.origin.drop_pages(each)
        return result


def streaming(origin: Origin) -> contextlib.AbstractContextManager[object]:
    """Meanwhile a saved tensor takes host memory only while it is being copied."""
    return _Streaming(origin) if origin.mapped else contextlib.nullcontext()


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    return filter(torch.is_tensor, pytree.tree_leaves(value))


def sharing_tensors(state: Any, shared: Any) -> Any:
    """A deep copy, but for the tensors that are in `shared`."""
    return copy.deepcopy(state, {id(each): each for each in tensors_in(shared)})


def own_copy(state: Any, origin: Origin, device: torch.device, live: Any = None) -> Any:
    """For something that may keep what it loads, and change it. A tensor that was on a GPU goes back to the device.

    So does one that takes the place of a tensor on the device in the state `live`.
    """
    paths = {path for path, each in pytree.tree_leaves_with_path(live) if getattr(each, "device", None) == device}
    replacing = {id(each) for path, each in pytree.tree_leaves_with_path(state) if path in paths}
    return _copied(state, origin, lambda each: device if origin.was_on_gpu(each) or id(each) in replacing else None)


def _copied(state: Any, origin: Origin, destination: Callable[[torch.Tensor], torch.device | None]) -> Any:
    """A deep copy. As in any other, tensors that shared memory still do."""
    copies: dict[int, Any] = {}
    storages: dict[tuple[int, torch.device], torch.UntypedStorage] = {}
    for each in tensors_in(state):
        if dtensors.is_sharded(each):  # just read, so nothing else has it
            copies[id(each)] = each
            continue
        device = destination(each) or each.device
        address = _address(each)
        if not address or type(each) is not torch.Tensor or each.is_quantized or each.is_conj() or each.is_neg():
            copies[id(each)] = _moved_alone(each, device)
        elif id(each) not in copies:
            if (address, device) not in storages:
                whole = torch.empty(0, dtype=torch.uint8, device=each.device).set_(each.untyped_storage())
                storages[address, device] = whole.to(device, copy=True).untyped_storage()
                origin.drop_pages(each)
            view = torch.empty(0, dtype=each.dtype, device=device)
            view.set_(storages[address, device], each.storage_offset(), each.shape, each.stride())
            copies[id(each)] = view.requires_grad_(each.requires_grad)
    return copy.deepcopy(state, copies)


def _moved_alone(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device == tensor.device:
        return copy.deepcopy(tensor)
    moved = tensor.detach().to(device).requires_grad_(tensor.requires_grad)
    return torch.nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else moved


def follow_parameters(optimizer: Optimizer) -> None:
    """Some optimizers have state from the start, which a load moves to the device that its parameters are on now."""
    if _has_state_elsewhere(optimizer):
        optimizer.load_state_dict(optimizer.state_dict())


def _has_state_elsewhere(optimizer: Optimizer) -> bool:
    for parameter, state in optimizer.state.items():
        if not torch.is_tensor(parameter):
            continue
        for key, each in state.items():
            if torch.is_tensor(each) and key != "step" and each.device != parameter.device:
                return True
    return False


def make_room(optimizer: Optimizer) -> None:
    """Frees what a load would replace."""
    if _loads_as_torch_does(optimizer):
        optimizer.state.clear()


def has_no_weights(optimizer: Optimizer) -> bool:
    """In its state. ASGD keeps averaged ones there, and other libraries' optimizers may."""
    return type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.ASGD)


def load_optimizer(optimizer: Optimizer, state: dict[str, Any], origin: Origin) -> None:
    devices = {each.device for group in optimizer.param_groups for each in group["params"]}
    # Straight to the device, where torch would put all but the counts of steps.
    device = devices.pop() if len(devices) == 1 and _loads_as_torch_does(optimizer) else None
    large = {id(each) for each in tensors_in(state.get("state")) if each.numel() > 1}
    optimizer.load_state_dict(_copied(state, origin, lambda each: device if id(each) in large else None))


def _loads_as_torch_does(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is Optimizer.load_state_dict
