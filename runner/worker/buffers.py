"""Keeping what is not finite out of a module's buffers, and out of checkpoints."""

import cmath
from collections.abc import Iterable

import torch
from torch import nn

from runner.core.errors import Diverged
from runner.worker import dtensors
from runner.worker.meter import to_numbers

_MOST_ELEMENTS = 1 << 16  # larger buffers are nearly always constants, and too costly to copy at each step


class Rollback:
    """A NaN batch has passed through BatchNorm or a codebook before its step is skipped, and would spoil them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.before: torch.Tensor | None = None
        self._slots: list[tuple[nn.Module, str]] = []
        self._sizes: list[int] = []

    def watch(self, modules: Iterable[nn.Module]) -> None:
        layers = dict.fromkeys(layer for module in modules for layer in module.modules())
        self._slots = [
            (layer, name)
            for layer in layers
            for name, buffer in layer.named_buffers(recurse=False)
            if name not in layer._non_persistent_buffers_set
            and not nn.parameter.is_lazy(buffer)
            and buffer.is_floating_point()
            and buffer.device == self.device
            and buffer.layout == torch.strided
            and buffer.numel() <= _MOST_ELEMENTS
        ]

    def remember(self) -> None:
        if buffers := self._buffers():
            now, self._sizes = _flat(buffers), [buffer.numel() for buffer in buffers]
            fits = self.before is not None and (self.before.shape, self.before.dtype) == (now.shape, now.dtype)
            self.before = self.before.copy_(now) if fits else now  # type: ignore[union-attr]  # a graph knows its place

    def undo_if(self, bad: torch.Tensor) -> None:
        buffers = self._buffers()
        if buffers and self.before is not None and self._sizes == [buffer.numel() for buffer in buffers]:
            values = torch.where(bad.to(self.before.device), self.before, _flat(buffers)).split(self._sizes)
            torch._foreach_copy_(buffers, [new.view(old.shape) for new, old in zip(values, buffers, strict=True)])

    def _buffers(self) -> list[torch.Tensor]:
        # .data, because a graph that is still to be used may hold these buffers.
        return [buffer.data for layer, name in self._slots if (buffer := layer._buffers.get(name)) is not None]


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class Soundness:
    """Weights that are not finite must never displace a good checkpoint, nor end a run as a success."""

    def __init__(self) -> None:
        self._exempt: set[str] = set()

    def mark(self, modules: dict[str, nn.Module]) -> None:
        """What is not finite after set-up is so on purpose, as a mask of -inf is."""
        self._exempt = set(_unsound(modules))

    def check(self, modules: dict[str, nn.Module], step: int) -> None:
        for name in _unsound(modules):
            if name not in self._exempt:
                raise Diverged(f"Training diverged: '{name}' is not finite at step {step}, so it was not saved.")


def _unsound(modules: dict[str, nn.Module]) -> list[str]:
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
