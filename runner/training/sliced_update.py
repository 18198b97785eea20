"""`run.update` under `train.virtual_workers`."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from runner.common.errors import ConfigError
from runner.data.micro_batching import MicroBatch
from runner.distributed.virtual import TreeAverager
from runner.training import counting
from runner.training.counting import Pair
from runner.training.slicing import Slicing
from runner.training.update import MIXED_LOSSES, Loss, LossFn, Update


@dataclass
class SlicedUpdate(Update):
    """Nothing that it computes, logs or returns depends on which slices share a rank."""

    slicing: Slicing

    def _accumulate(self, loss_fn: LossFn, batch: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the global batch's loss, so that a loop may steer by it."""
        assert isinstance(self.averager, TreeAverager)
        self.slicing.check_function(loss_fn)
        sums = self.slicing.new_sums(2)
        divisor: torch.Tensor | None = None  # of a (sum, count) loss, until the count is known
        for part in self.slicing.passes(self.step, batch, self.averager):
            loss: Any = self._forward(loss_fn, part)
            if part.number == 1 and self.is_pair(loss):
                divisor = self._estimate_count(loss, part)
            count: torch.Tensor | float = math.nan
            weight = part.weight
            if loss is not None and isinstance(loss, Pair) != (divisor is not None):
                if not self.guard.spoiled:
                    raise ConfigError(MIXED_LOSSES)
                loss = None
            elif loss is not None and divisor is not None:
                count = loss.number
                loss = counting.divided(loss, divisor, self.parameters[0])
                weight = 1
            prepared = self.averager.prepare(loss, weight, last=part.is_last)
            sums.add(part, prepared, math.nan if self.guard.spoiled else count)
            self.averager.backward(self.scaler.scale(prepared) if self.scaler else prepared)
        total, number = sums.totals()
        if divisor is None:
            return total.to(prepared.dtype), None
        correction = divisor / number.masked_fill(number == 0, 1)
        counting.scale_gradients(self.parameters, correction)
        return (total * correction).to(prepared.dtype), number == 0

    def _estimate_count(self, first: Loss, part: MicroBatch) -> torch.Tensor:
        """From the first pass of slice 0, which every number of ranks has."""
        estimate = torch.zeros((), dtype=torch.float64, device=self.context.device.torch)
        if part.slice == 0 and isinstance(first, Pair):
            estimate = (estimate + first.number) / part.weight
        self.context.group.share_tensors([estimate])
        return estimate.masked_fill(estimate == 0, 1)

    def _counts_in_logs(self, part: MicroBatch) -> bool:
        """A fault in one slice leaves the others' values in, whichever rank they are on."""
        return bool(part.size) and not part.fault

    def _log_norm(self, norm: torch.Tensor | float) -> None:
        """Once, since a period's mean would otherwise weigh each step by its number of ranks."""
        if self.context.group.is_main:
            super()._log_norm(norm)
