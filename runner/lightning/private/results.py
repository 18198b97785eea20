"""Sending the values of `self.log` to the history, from where Lightning 2.6 holds them."""

import contextlib
import math
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from runner.common.log import say_once, warn
from runner.data import batches
from runner.device import dtensors
from runner.device.private import pytree
from runner.distributed.group import Group
from runner.lightning.private.logged_values import OPTIONS
from runner.lightning.private.mixins import Mixin, mix_in
from runner.training.context import Context
from runner.training.loop import Loop


def take_over(trainer: Any, *, context: Context, loop: Loop) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    for each in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        mix_in(each._results, _Results, group=context.group, loop=loop)


@contextlib.contextmanager
def numbers_logged_without_a_wait(pl: ModuleType) -> Iterator[None]:
    """`self.log` copies a Python number to the GPU, which makes the host wait. Filling a tensor there does not."""
    to_tensor = pl.LightningModule._LightningModule__to_tensor

    def filled(module: Any, value: Any, name: str) -> torch.Tensor:
        if torch.is_tensor(value) or module.device.type == "cpu":
            return to_tensor(module, value, name)
        on_host = to_tensor(SimpleNamespace(device="cpu"), value, name)
        return torch.full((), on_host.item(), dtype=on_host.dtype, device=module.device)

    pl.LightningModule._LightningModule__to_tensor = filled
    try:
        yield
    finally:
        pl.LightningModule._LightningModule__to_tensor = to_tensor


class _Results(Mixin):
    group: Group
    loop: Loop
    batch_size: int | None
    samples: int | None = None  # in the evaluation batch under way

    def _extract_batch_size(self, value: Any, batch_size: int | None, meta: Any) -> int:
        """A batch's weight in a mean. Lightning takes its first tensor's length, which may be a picture's channels."""
        samples = self.loop.step.samples if self.training and self.loop.step else self.samples
        is_needed = self.batch is not None and value.is_tensor and meta.on_epoch and meta.is_mean_reduction
        if samples and is_needed and batch_size is None and self.batch_size is None:
            # Rows that all fields agree on, as packed tokens are, stay the weight that they are in a stock Trainer.
            self.batch_size = batches.rows_of_fields(self.batch, samples) or samples
            first = next(filter(torch.is_tensor, pytree.tree_leaves(self.batch)), None)
            if first is not None and first.ndim and len(first) != self.batch_size:
                say_once(
                    "A logged mean weighs each batch by its samples. A stock Trainer, like the runner's first release, "
                    "would use the length of the batch's first tensor."
                )
        return super()._extract_batch_size(value, batch_size, meta)

    def log_unshared(self, *args: Any, **options: Any) -> None:
        super().log(*args, **options)

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        options["prog_bar"] = False  # it would read the value back from the device at every step
        value = dtensors.whole(value)  # such as the norm of a sharded gradient
        step = self.loop.step
        if not self.training or step is None:
            if options["on_step"] and not options["on_epoch"] and not self.training:
                warn(
                    f"'{name}' is logged for each evaluation batch only, which the history leaves out. "
                    "Pass on_epoch=True."
                )
            super().log(fx, name, value, **options)
            return
        # Lightning's own sync weighs all ranks alike, and needs as many micro-batches on each.
        super().log(fx, name, value, **{key: options[key] for key in (*OPTIONS, "reduce_fx", "batch_size")})
        entry = self[f"{fx}.{name}"]
        if not entry.meta.on_step or not isinstance(entry._forward_cache, torch.Tensor):
            return
        syncs = options["sync_dist"] and not options["rank_zero_only"] and entry.is_tensor
        if step.is_split and entry.is_tensor and not entry.meta.is_mean_reduction:
            _reduce_over_parts(entry, step.number)
            if step.part and not step.part.is_last:
                return
        elif step.is_split:
            syncs = False
        if syncs:
            _reduce_over_ranks(entry, self.group)
        if entry.meta.logger and name != "step" and entry._forward_cache.numel() == 1:
            self.loop.log({entry.meta.forked_name(on_step=True): entry._forward_cache})


def _reduce_over_parts(entry: Any, step: int) -> None:
    """A sum or an extreme, of all the step's micro-batches so far."""
    earlier_step, earlier = getattr(entry, "so_far", (None, entry._forward_cache))
    if earlier_step == step:
        entry._forward_cache = entry.meta.reduce_fx(torch.stack([earlier, entry._forward_cache]))
    entry.so_far = step, entry._forward_cache


def _reduce_over_ranks(entry: Any, group: Group) -> None:
    is_mean = entry.meta.is_mean_reduction
    entry._forward_cache = entry._forward_cache * (group.weight if is_mean else 1)
    if group.world_size > 1:  # not through the strategy, whose barrier would wait for the device
        operation = "sum" if is_mean else entry.meta.reduce_fx.__name__
        dist.all_reduce(entry._forward_cache, getattr(dist.ReduceOp, operation.upper()))


def join_epoch_sums(group: Group, results: Any) -> None:
    """Give every rank the whole epoch's training values, with or without `sync_dist`."""
    if group.world_size == 1:
        return
    entries = {
        key: each
        for key, each in results.items()
        if each.is_tensor
        and each.meta.on_epoch
        and not each.has_reset
        and not each.meta.fx.startswith("on_train_epoch")
    }
    sums = {key: (float(each.value), float(getattr(each, "cumulated_batch_size", 1))) for key, each in entries.items()}
    ranks = group.exchange("joining an epoch's values", sums)
    for key, entry in entries.items():
        values, counts = zip(*(rank[key] for rank in ranks if key in rank), strict=True)
        entry._computed = entry.value.new_tensor(_joined(entry.meta, values, sum(counts)))


def _joined(meta: Any, values: tuple[float, ...], count: float) -> float:
    if meta.is_max_reduction:
        return max(values)
    if meta.is_min_reduction:
        return min(values)
    if meta.is_mean_reduction:
        return sum(values) / (count or math.nan)
    return sum(values)
