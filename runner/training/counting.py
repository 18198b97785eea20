"""The `(sum, count)` loss: a step minimises the global batch's sum over its count, however the batch is split."""

import math
import numbers
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from runner.common.errors import ConfigError
from runner.device import dtensors
from runner.distributed.group import Group


class Pair(NamedTuple):
    """A sum, and how many things it is over."""

    total: torch.Tensor
    number: torch.Tensor | float  # on the device of `total`, or a plain number

    @classmethod
    def of(cls, key: str, total: Any, number: Any, device: torch.device) -> "Pair":
        for part in (total, number):
            if not (part.numel() == 1 if torch.is_tensor(part) else isinstance(part, numbers.Real)):
                found = f"shape {tuple(part.shape)}" if hasattr(part, "shape") else f"a {type(part).__name__}"
                raise ConfigError(f"Each half of the (sum, count) pair '{key}' must be one number, not {found}.")
        if getattr(number, "requires_grad", False) and key == "loss":
            raise ConfigError(
                "loss_fn returned a (sum, count) pair whose count has a gradient. The sum comes first. If the count "
                "is a sum of learned weights, detach it."
            )
        total = total.reshape(()) if torch.is_tensor(total) else torch.full((), float(total), device=device)
        if total.dtype in (torch.float16, torch.bfloat16):
            total = total.float()
        if torch.is_tensor(number) and number.device == total.device:
            return cls(total, number.detach().reshape(()))
        return cls(total, float(number))

    @property
    def counted_total(self) -> torch.Tensor:
        """Zero where nothing is counted: a mean over no tokens, times their number, is NaN."""
        return self.total.masked_fill(_is_zero(self.number, self.total.device), 0)

    @property
    def mean(self) -> torch.Tensor:
        return self.counted_total / _or_one(self.number)


class Kinds:
    """Whether each update's loss is a pair. A rank whose batch has failed must still join the others' count."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._are_pairs: dict[Hashable, bool] = {}

    def is_pair(self, update: Hashable, loss: Any) -> bool:
        """Every rank asks once in each update, with the loss of its first micro-batch."""
        own = None if loss is None else isinstance(loss, Pair)
        if self.group.world_size == 1:
            return bool(own)
        if update not in self._are_pairs:
            found = set(self.group.exchange("comparing the form of the loss", own)) - {None}
            if not found:
                return False
            self._are_pairs[update] = True in found
        return self._are_pairs[update]


class Counter:
    """One update's count. Gradients are divided by an estimate while micro-batches are still to come."""

    def __init__(self, group: Group, first: Pair | None, fraction: float) -> None:
        """`first` is the loss of the first micro-batch, which is that `fraction` of this rank's share."""
        self.group = group
        self._own_total: Any = torch.zeros((), device=group.device.torch)
        self._own_number: Any = 0.0
        number = first.number if first else math.nan
        self._estimate = self._over_ranks(number if fraction == 1 else number / fraction)

    def add(self, pair: Pair, parameter: torch.Tensor) -> torch.Tensor:
        """This micro-batch's part of the step's loss. `parameter` is any that is trained."""
        total = pair.counted_total
        self._own_total = self._own_total + total.detach()
        self._own_number = self._own_number + pair.number
        return divided(total, pair.number, _or_one(self._estimate), parameter)

    def lose(self) -> None:
        """A micro-batch has no loss, which is a fault and not a count of zero."""
        self._own_number = math.nan

    def settle(self, parameters: Iterable[torch.Tensor], *, was_split: bool) -> torch.Tensor:
        """After the last backward pass. Returns whether the global count is zero."""
        number = self._estimate
        if was_split:
            number = self._over_ranks(self._own_number)
            scale_gradients(parameters, _or_one(self._estimate) / _or_one(number))
        return _is_zero(number, self.group.device.torch)

    @property
    def own_mean(self) -> torch.Tensor:
        return self._own_total / _or_one(self._own_number)

    def _over_ranks(self, number: Any) -> Any:
        if self.group.world_size == 1:
            return number
        return self.group.sum(torch.zeros((), dtype=torch.float64, device=self.group.device.torch) + number)


def divided(
    total: torch.Tensor, number: torch.Tensor | float, divisor: torch.Tensor | float, parameter: torch.Tensor
) -> torch.Tensor:
    """A pair's `counted_total` over a divisor that is not zero. `parameter` is any that is trained."""
    if not total.requires_grad and not dtensors.is_sharded(parameter):
        # A constant is a fair sum of no tokens. Otherwise it is a loss with no gradient, which skips the step.
        nothing = (parameter.sum().real * 0).to(total.device)
        total = nothing + (total * 0).masked_fill(~_is_zero(number, total.device), math.nan)
    return total / (divisor.to(total.device, total.dtype) if torch.is_tensor(divisor) else divisor)


def scale_gradients(parameters: Iterable[torch.Tensor], factor: torch.Tensor | float) -> None:
    for gradient in (dtensors.local(each.grad) for each in parameters if each.grad is not None):
        gradient.mul_(factor.to(gradient.device) if torch.is_tensor(factor) else factor)


def _is_zero(number: Any, device: torch.device) -> torch.Tensor:
    return number == 0 if torch.is_tensor(number) else torch.full((), number == 0, device=device)


def _or_one(number: Any) -> Any:
    if torch.is_tensor(number):
        return number.masked_fill(number == 0, 1)
    return number or 1.0
