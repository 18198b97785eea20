"""Under `train.shard`, weights are gathered in bf16 or fp16. Code that needs fp32 weights gets them widened again."""

from typing import Any

import torch
from torch import nn

from runner.device.dtensors import is_sharded
from runner.distributed import private
from runner.distributed.layers import is_called

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_Slot = tuple[nn.Module, str]


def can_narrow(module: nn.Module, dtype: torch.dtype) -> bool:
    """FSDP would cast any floating type, and autocast leaves float64 alone."""
    return all(each.dtype in (torch.float32, dtype) for each in module.parameters() if each.is_floating_point())


def widen_where_needed(module: nn.Module, device: str) -> None:
    """Before the module is sharded, so that these hooks run inside FSDP's."""
    for layer in filter(is_called, module.modules()):
        slots = [
            (owner, name)
            for owner in layer.modules()
            for name, each in owner.named_parameters(recurse=False)
            if each.dtype == torch.float32 and not is_sharded(each)
        ]
        if slots:
            is_norm = all(each.ndim == 1 for each in layer.parameters()) and not list(layer.children())
            widening = _Widening(slots, device, always=is_norm)
            layer.register_forward_pre_hook(widening.begin)
            layer.register_forward_hook(widening.end, always_call=True)


class _Widening:
    """For a call outside autocast, whose inputs are fp32, and for a norm, whose inputs and statistics may be."""

    def __init__(self, slots: list[_Slot], device: str, *, always: bool) -> None:
        self._slots = slots
        self._device = device
        self._always = always
        self._narrow: list[tuple[_Slot, torch.Tensor]] = []

    def begin(self, layer: nn.Module, inputs: object) -> None:
        if self._always or not torch.is_autocast_enabled(self._device):
            for owner, name in self._slots:
                weight = private.parameter_at(owner, name)
                if weight is not None and weight.dtype != torch.float32:  # one that is not gathered is still fp32
                    self._narrow.append(((owner, name), weight))
                    private.put_parameter(owner, name, weight.float())

    def end(self, layer: nn.Module, inputs: object, output: Any) -> None:
        while self._narrow:
            (owner, name), weight = self._narrow.pop()
            private.put_parameter(owner, name, weight)
