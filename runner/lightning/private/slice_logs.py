"""What `self.log` is given in each slice of a batch, joined so that all ranks log it once, for the whole batch."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from runner.common.log import say_once
from runner.data import batches
from runner.data.micro_batching import MicroBatch
from runner.distributed.group import Group
from runner.lightning.private.logged_values import OPTIONS
from runner.lightning.private.mixins import Mixin
from runner.training.loop import Loop
from runner.watchdog.heartbeat import Phase

Path = tuple[Any, ...]  # the keys that lead to one of training_step's outputs
_OUTPUT = ""  # in the place of a hook's name, for a number that training_step returns


class _Call(NamedTuple):
    """One call of `self.log`, without its value."""

    hook: str
    name: Any
    options: dict[str, Any]
    weight: float
    dtype: torch.dtype | None  # None for a torchmetrics object that has no value for the step


class Record:
    """This rank's calls in one step, in order."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.values: list[torch.Tensor] = []

    def add(self, hook: str, name: Any, value: torch.Tensor | None, options: dict[str, Any], weight: float) -> None:
        self.calls.append(_Call(hook, name, options, weight, None if value is None else value.dtype))
        self.values.append(
            torch.zeros(()) if value is None else value.detach().reshape(()).to(torch.float64, copy=True)
        )

    def add_call(self, hook: str, name: str, value: Any, options: dict[str, Any], samples: int) -> None:
        reduction = options["reduce_fx"]
        own = {key: options[key] for key in OPTIONS} | {"reduce_fx": getattr(reduction, "__name__", reduction)}
        if not torch.is_tensor(value):
            value = value._forward_cache if options["on_step"] else None
            own["reduce_fx"] = "metric"
        self.add(hook, name, value, own, float(options["batch_size"] or samples))

    def add_loss(self, part: MicroBatch, weighted: torch.Tensor) -> None:
        if part.size:
            self.add(_OUTPUT, ("loss",), weighted, {"reduce_fx": "sum"}, part.size)

    def add_output(self, part: MicroBatch, path: Path, value: Any) -> None:
        say_once(
            "Of the numbers that training_step returns, hooks get the sum over the batch's slices for an integer, and "
            "the mean for a float."
        )
        number = torch.as_tensor(value)
        if part.size:
            self.add(_OUTPUT, path, number, {"reduce_fx": "mean" if number.is_floating_point() else "sum"}, part.size)

    def gather(self, group: Group) -> Iterator[tuple[_Call, torch.Tensor]]:
        """All ranks' calls in the order of the slices. A value that is on a GPU stays there."""
        on_host = [each.item() if each.is_cpu else None for each in self.values]
        ranks = group.exchange("joining logged values", list(zip(self.calls, on_host, strict=True)))
        rows = [row for each in ranks for row in each]
        table = torch.zeros(len(rows), dtype=torch.float64, device=group.device.torch)
        for at, value in enumerate(self.values, sum(map(len, ranks[: group.rank]))):
            if not value.is_cpu:
                table[at] = value
        if group.world_size > 1 and any(number is None for _, number in rows):
            with group.heartbeat.during(Phase.COLLECTIVE):
                dist.all_reduce(table)  # the other ranks add zeros
        for (call, number), value in zip(rows, table, strict=True):
            yield call, value if number is None else value.fill_(number)


class SliceResults(Mixin):
    """Every rank holds the whole epoch's sums, so that they outlast a change in the number of ranks."""

    group: Group
    loop: Loop
    trainer: Any
    record: Record | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[Record]:
        self.record = Record()
        try:
            yield self.record
        finally:
            self.record = None

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        step = self.loop.step
        if self.record is not None and step and step.part:
            if step.part.size:
                samples = batches.rows_of_fields(self.batch, step.part.size) or step.part.size
                self.record.add_call(fx, name, value, options, samples)
        elif options["sync_dist"] and not options["rank_zero_only"] and torch.is_tensor(value):
            record = Record()
            if step is None or step.local.size:  # or this rank has only a stand-in
                record.add_call(fx, name, value, options, step.local.size if step else 1)
            self.log_recorded(record)
        else:  # the value is taken to be the same on all ranks
            whole = {"batch_size": step.local.total} if step else {}
            super().log(fx, name, value, **options | whole | {"sync_dist": False})

    def log_recorded(self, record: Record) -> dict[Path, torch.Tensor]:
        """Returns the numbers that training_step returned, joined."""
        by_key = defaultdict(list)
        for call, value in record.gather(self.group):
            by_key[call.hook, call.name].append((call, value))
        outputs = {}
        for (hook, name), pairs in by_key.items():
            calls, values = zip(*pairs, strict=True)
            value = _reduce(calls, values)
            if hook == _OUTPUT:
                outputs[name] = value.to(calls[0].dtype if calls[0].dtype.is_floating_point else torch.int64)
            else:
                self._log_whole(calls[0], value, sum(each.weight for each in calls))
        return outputs

    def _log_whole(self, call: _Call, value: torch.Tensor, weight: float) -> None:
        options = call.options | {"batch_size": int(weight) if weight.is_integer() else weight}
        value = value.to(call.dtype if call.dtype and call.dtype.is_floating_point else torch.get_default_dtype())
        logged: Any = value
        if options["reduce_fx"] == "metric":
            logged = self.trainer.lightning_module.get_submodule(options["metric_attribute"])
            logged._forward_cache = None if call.dtype is None else value
            options["reduce_fx"] = "mean"
        super().log(call.hook, call.name, logged, **options, sync_dist=False, rank_zero_only=False)


def _reduce(calls: tuple[_Call, ...], values: tuple[torch.Tensor, ...]) -> torch.Tensor:
    reduction = calls[0].options["reduce_fx"].lower()
    stacked = torch.stack(values)
    if reduction in ("sum", "max", "min"):
        return getattr(stacked, reduction)()
    # Around the first value, so that a constant, such as the learning rate, keeps its bits.
    first = values[0].nan_to_num(0, 0, 0)
    spread = torch.stack([(value - first) * call.weight for call, value in zip(calls, values, strict=True)])
    return first + spread.sum() / (sum(call.weight for call in calls) or 1)
