"""Measuring and cancelling an optimizer's gradients without waiting for the device."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from runner.device import dtensors
from runner.device.private import norms_of
from runner.training import private

_AS_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_READ_BACK = (torch.optim.Adafactor, torch.optim.ASGD)
_STOCK_ZERO_GRAD = Optimizer.zero_grad
_gradient_of = operator.attrgetter("grad")


def parameters_of(optimizers: Sequence[Optimizer]) -> list[nn.Parameter]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def dense_values(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    """Every gradient that there is, and of a sparse one its values."""
    gradients = map(_gradient_of, parameters_of(optimizers))
    return [each.coalesce().values() if each.is_sparse else each for each in gradients if each is not None]


def clear(optimizer: Optimizer) -> None:
    """torch's own `zero_grad` spends most of its time on telling the profiler and the compiler."""
    if getattr(optimizer.zero_grad, "__func__", None) is not _STOCK_ZERO_GRAD:
        optimizer.zero_grad(set_to_none=True)
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def total_norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    widened = [each.float() if each.dtype == torch.float16 else each for each in gradients]
    if all(type(each) is torch.Tensor and each.is_cuda and each.dtype is torch.float32 for each in widened):
        return torch.linalg.vector_norm(torch.stack(norms_of(widened)))  # torch's own kernels, with half the Python
    return dtensors.whole(nn.utils.get_total_norm(widened))


def quick_norm(gradients: list[torch.Tensor]) -> float:
    """On a CPU a dot product is several times as fast as torch's norm."""
    total = 0.0
    for gradient in gradients:
        flat = gradient.ravel()
        if flat.dtype is torch.float32:
            total += flat.dot(flat).item()
        else:
            flat = flat.float() if flat.element_size() < 4 else flat
            total += flat.vdot(flat).item().real
    return math.sqrt(total)


def loss_scale(scaler: torch.amp.GradScaler | None, device: torch.device) -> torch.Tensor | None:
    """`get_scale` would read it back."""
    return scaler.scale(torch.ones((), device=device)) if scaler else None


def zero_if(bad: torch.Tensor, gradients: list[torch.Tensor]) -> None:
    """As integers, since NaN times zero is NaN. Times one, every bit stays."""
    by_size = defaultdict(list)
    for gradient in gradients:
        real = dtensors.local(torch.view_as_real(gradient) if gradient.is_complex() else gradient)
        by_size[real.element_size()].append(real.detach().view(_AS_INTEGERS[real.element_size()]))
    for size, integers in by_size.items():
        private.multiply_all(integers, (~bad).to(_AS_INTEGERS[size]))


def skips_on_device(optimizer: Optimizer) -> bool:
    # Fused SGD leaves its momentum uninitialised when it skips its first step.
    unready = not optimizer.state and any(group.get("momentum") for group in optimizer.param_groups)
    return is_fused(optimizer) and not unready


def is_fused(optimizer: Optimizer) -> bool:
    return all(group.get("fused") for group in optimizer.param_groups)


def why_a_step_waits(optimizers: Sequence[Optimizer], gradients: list[torch.Tensor]) -> str | None:
    for each in optimizers:
        if type(each) in _READ_BACK and not each.defaults.get("capturable"):
            return f"torch's {type(each).__name__} reads values back. Adam, AdamW and SGD do not"
    if any(each.is_sparse for each in gradients):
        return "it has sparse gradients. Dense ones would not"
    if any(each.is_cpu for each in gradients):
        return "it trains a tensor that is on the host. Make that one on run.device"
    return None
