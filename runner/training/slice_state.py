"""The buffers that a forward pass changes, which must not pass from one slice of a batch to the next."""

from collections import defaultdict

import torch
from torch import nn

from runner.common.errors import ConfigError
from runner.device.private import copy_all
from runner.distributed.group import Group
from runner.training import private

Layers = dict[str, nn.Module]  # by their full names


def layers_of(modules: dict[str, nn.Module]) -> Layers:
    found = {layer: path for name, module in modules.items() for path, layer in module.named_modules(prefix=name)}
    return {path: layer for layer, path in found.items()}


class Buffers:
    """Every slice starts from the step's buffers, and all ranks end with slice 0's."""

    def __init__(self, layers: Layers, group: Group) -> None:
        self._group = group
        self._places = [
            (path, layer, name)
            for path, layer in layers.items()
            for name, buffer in layer.named_buffers(recurse=False)
            if private.is_persistent(layer, name) and buffer.layout == torch.strided
        ]
        self._buffers: list[torch.Tensor] = []
        self._before: _Copy | None = None
        self._first: _Copy | None = None  # after slice 0

    def begin(self) -> None:
        self._buffers = [getattr(layer, name) for _, layer, name in self._places]
        if not (self._before and self._before.fits(self._buffers)):
            self._before = _Copy(self._buffers)
            self._first = _Copy(self._buffers)
        self._before.take(self._buffers)

    def end_slice(self, number: int | None) -> None:
        assert self._before and self._first
        now = [getattr(layer, name) for _, layer, name in self._places]
        for (path, layer, name), buffer, original, copy in zip(
            self._places, now, self._buffers, self._before.parts, strict=True
        ):
            if buffer is None or (buffer.shape, buffer.dtype) != (copy.shape, copy.dtype):
                raise ConfigError(
                    f"The buffer '{path}.{name}' changes its shape or type in a training pass, which "
                    "train.virtual_workers cannot follow. If it is a cache, register it with persistent=False."
                )
            if buffer is not original:
                setattr(layer, name, original)
        if number == 0:
            self._first.take(now)
        self._before.put(self._buffers)

    def end(self) -> None:
        assert self._first
        self._group.share_tensors([self._first.memory] if self._buffers else [])
        self._first.put(self._buffers)


class _Copy:
    """Of some tensors, in one piece of memory, so that one message carries them all."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        sizes = [-(-each.nbytes // 16) * 16 for each in tensors]  # so that any type may start at each
        self.memory = torch.zeros(sum(sizes), dtype=torch.uint8, device=tensors[0].device if tensors else None)
        pairs = zip(self.memory.split(sizes) if tensors else (), tensors, strict=True)
        self.parts = [memory[: each.nbytes].view(each.dtype).view(each.shape) for memory, each in pairs]
        self._by_type: dict[torch.dtype, list[int]] = defaultdict(list)  # each type takes one kernel
        for at, each in enumerate(tensors):
            self._by_type[each.dtype].append(at)

    def fits(self, tensors: list[torch.Tensor]) -> bool:
        return all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in zip(self.parts, tensors, strict=True))

    def take(self, tensors: list[torch.Tensor]) -> None:
        for places in self._by_type.values():
            copy_all([self.parts[at] for at in places], [tensors[at].data for at in places])

    def put(self, tensors: list[torch.Tensor]) -> None:
        for places in self._by_type.values():
            copy_all([tensors[at].data for at in places], [self.parts[at] for at in places])
