"""Keeping what is not finite out of a module's buffers, and out of checkpoints."""

import cmath
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from runner.common.errors import Diverged
from runner.device import dtensors
from runner.device.private import copy_all
from runner.training import private
from runner.training.metrics import to_numbers

_MOST_ELEMENTS = 1 << 16  # larger buffers are nearly always constants, and too costly to copy at each step


class Rollback:
    """A NaN batch has passed through BatchNorm or a codebook before its step is skipped, and would spoil them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._slots: list[tuple[Any, str]] = []  # a layer's table of buffers, and a name in it
        self._copies: _Copies | None = None
        self._modules: list[nn.Module] = []
        self._tables: list[Any] = []  # every layer's
        self._entries = 0  # in all of those
        self._unset: list[tuple[Any, str]] = []  # slots that a forward pass may yet fill

    @property
    def memory(self) -> int | None:
        """Where the buffers are as they were before the step."""
        return self._copies.before.data_ptr() if self._copies else None

    def watch(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        layers = dict.fromkeys(layer for module in self._modules for layer in module.modules())
        self._tables = [private.buffer_table(layer) for layer in layers]
        self._entries = sum(map(len, self._tables))
        self._unset = [(table, name) for table in self._tables for name, each in table.items() if not _is_set(each)]
        self._slots = [
            (private.buffer_table(layer), name)
            for layer in layers
            for name, buffer in layer.named_buffers(recurse=False)
            if private.is_persistent(layer, name)
            and not nn.parameter.is_lazy(buffer)
            and buffer.is_floating_point()
            and buffer.device == self.device
            and buffer.layout == torch.strided
            and buffer.numel() <= _MOST_ELEMENTS
        ]

    def remember(self) -> None:
        if self._has_new_buffers():
            self.watch(self._modules)
        if not self._slots:
            return
        buffers = self._buffers()
        if buffers:
            if not (self._copies and self._copies.follow(buffers)):
                self._copies = _Copies(buffers)
            self._copies.take(self._copies.before)

    def undo_if(self, bad: torch.Tensor) -> None:
        copies = self._copies
        if copies and copies.follow(self._buffers()):
            copies.take(copies.now)
            torch.where(bad.to(self.device), copies.before, copies.now, out=copies.now)
            copies.put_back()

    def _has_new_buffers(self) -> bool:
        if sum(map(len, self._tables)) != self._entries:
            return True
        return bool(self._unset) and any(_is_set(table.get(name)) for table, name in self._unset)

    def _buffers(self) -> list[torch.Tensor]:
        """Those that are set."""
        found = [table[name] for table, name in self._slots if name in table]
        return [each for each in found if each is not None]


def _is_set(buffer: torch.Tensor | None) -> bool:
    return buffer is not None and not nn.parameter.is_lazy(buffer)


class _Copies:
    """Two flat copies of the buffers. Their views are kept, since making them costs more than a step's copying."""

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        self._forms = [(each.shape, each.dtype) for each in buffers]
        self._addresses: list[int] = []
        self.follow(buffers)
        self.before = torch.cat([each.reshape(-1) for each in self.buffers])
        self.now = torch.empty_like(self.before)
        self.now_parts = self._parts(self.now)

    def follow(self, buffers: list[torch.Tensor]) -> bool:
        """A module may replace a buffer. Returns whether the copies still fit."""
        addresses = list(map(torch.Tensor.data_ptr, buffers))
        if addresses != self._addresses:
            if [(each.shape, each.dtype) for each in buffers] != self._forms:
                return False
            self._addresses = addresses
            # .data, because an autograd graph that is still to be used may hold these buffers.
            self.buffers = [each.data for each in buffers]
            is_flat = all(each.is_contiguous() for each in self.buffers)
            self._flat = [each.view(-1) for each in self.buffers] if is_flat else None
        return True

    def take(self, copy: torch.Tensor) -> None:
        """On a CPU, joining them is several times as fast as copying each."""
        torch.cat(self._flat or [each.reshape(-1) for each in self.buffers], out=copy)

    def put_back(self) -> None:
        """From `now`. An expanded buffer cannot be written to."""
        if self._flat:
            copy_all(self.buffers, self.now_parts)
            return
        places = [at for at, each in enumerate(self.buffers) if each.is_contiguous() or 0 not in each.stride()]
        if places:
            copy_all([self.buffers[at] for at in places], [self.now_parts[at] for at in places])

    def _parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([shape.numel() for shape, _ in self._forms])
        return [part.view(shape) for part, (shape, _) in zip(parts, self._forms, strict=True)]


class FiniteCheck:
    """Weights that are not finite must never displace a good checkpoint, nor end a run as a success."""

    def __init__(self) -> None:
        self._exempt: set[str] = set()

    def mark(self, modules: dict[str, nn.Module]) -> None:
        """What is not finite after set-up is so on purpose, as a mask of -inf is."""
        self._exempt = set(_not_finite(modules))

    def check(self, modules: dict[str, nn.Module], step: int) -> None:
        for name in _not_finite(modules):
            if name not in self._exempt:
                raise Diverged(f"Training diverged: '{name}' is not finite at step {step}, so it was not saved.")


def _not_finite(modules: dict[str, nn.Module]) -> list[str]:
    tensors = {
        f"{name}.{key}": (dtensors.local(tensor.detach()), tensor.requires_grad)
        for name, module in modules.items()
        for key, tensor in (*module.named_parameters(), *module.named_buffers())
        if not nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and (tensor.is_floating_point() or tensor.is_complex())
        and tensor.element_size() > 1
    }
    # A sum takes one pass and no memory, and clears nearly all.
    # A frozen parameter or a buffer may hold an infinity as a bound.
    sums = to_numbers([own.sum() for own, _ in tensors.values()])
    return [
        name
        for (name, (own, trained)), total in zip(tensors.items(), sums, strict=True)
        if not cmath.isfinite(total) and (~own.isfinite() if trained else own.isnan()).any()
    ]
