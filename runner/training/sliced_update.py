"""`run.update` under `train.virtual_workers`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from runner.common.errors import ConfigError
from runner.data.micro_batching import MicroBatch
from runner.distributed.virtual import TreeAverager
from runner.training import counting
from runner.training.context import Context
from runner.training.counting import Pair
from runner.training.slicing import Slicing
from runner.training.update import MIXED_LOSSES, Loss, LossFn, Update
from runner.watchdog.heartbeat import Phase


@dataclass
class SlicedUpdate(Update):
    """Nothing that it computes, logs or returns depends on which slices share a rank."""

    slicing: Slicing

    def _accumulate(self, loss_fn: LossFn, batch: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the global batch's loss, so that a loop may steer by it."""
        assert isinstance(self.averager, TreeAverager)
        self.slicing.check_function(loss_fn)
        sums = _Sums(self.context)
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
                loss = counting.divided(loss.counted_total, count, divisor, self.parameters[0])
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


class _Sums:
    """The loss and the count of each pass, whose totals are the same on any number of ranks."""

    def __init__(self, context: Context) -> None:
        self._group = context.group
        slices = context.settings.train.virtual_workers
        assert slices
        # Each slice has a row. The other ranks add zeros to it, which is exact in any order.
        self._table = torch.zeros(slices, 2, dtype=torch.float64, device=context.device.torch)
        self._transfer: dist.Work | None = None

    def add(self, part: MicroBatch, loss: torch.Tensor, count: torch.Tensor | float) -> None:
        """For every pass, before its backward pass, which the last one's transfer then overlaps."""
        if part.slice is not None:
            self._table[part.slice, 0].add_(loss.detach())
            self._table[part.slice, 1].add_(count)
        if part.is_last and self._group.world_size > 1:
            self._transfer = dist.all_reduce(self._table, async_op=True)

    def totals(self) -> torch.Tensor:
        if self._transfer:
            with self._group.heartbeat.during(Phase.COLLECTIVE):
                self._transfer.wait()
        return self._table.sum(0)
