"""One optimizer step of `run.update`: micro-batches, autocast, backward, averaging, guards and clipping."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.common.errors import ConfigError
from runner.data.micro_batching import MicroBatch
from runner.device.setup import autocast
from runner.distributed.parallelism import Averager, Parallelism
from runner.training import gradients
from runner.training.context import Context
from runner.training.counting import Counter, Pair
from runner.training.guards import StepGuard, StepVerdict
from runner.training.metrics import Meter, pair, scores_in
from runner.training.step import Step

LossFn = Callable[[Any], Any]
Loss = torch.Tensor | Pair | None  # None where the batch has failed

_SINGLE = (torch.Tensor, float)  # which are told from a pair at once
MIXED_LOSSES = (
    "loss_fn returned a (sum, count) pair for some batches and one number for others. Return the pair every time: "
    "its count may be zero."
)


@dataclass
class Update:
    """`gradients` needs no word from the device, so it can be captured. So can `apply`, for a fused optimizer."""

    context: Context
    parallelism: Parallelism
    guard: StepGuard
    meter: Meter
    step: Step
    prefix: str  # of the keys that it logs
    optimizers: Sequence[Optimizer]
    parameters: list[nn.Parameter]
    averager: Averager
    scaler: torch.amp.GradScaler | None
    is_pair: Callable[[Loss], bool]  # whether the ranks' losses are (sum, count) pairs, given this rank's first

    def run(self, loss_fn: LossFn, batch: Any) -> torch.Tensor:
        loss, verdict = self.gradients(loss_fn, batch)
        self.finish(verdict)
        return loss

    def gradients(self, loss_fn: LossFn, batch: Any) -> tuple[torch.Tensor, StepVerdict | None]:
        clip = self.context.settings.train.clip
        for optimizer in self.optimizers:
            gradients.clear(optimizer)
        loss, empty = self._accumulate(loss_fn, batch)
        scale = None
        if self.scaler:
            scale = gradients.loss_scale(self.scaler, self.context.device.torch)
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            self.scaler.update()
        norm, verdict = self.guard.judge(self.optimizers, scale, bool(clip), empty)
        if clip:
            nn.utils.clip_grads_with_norm_(self.parameters, clip, torch.as_tensor(norm))
            self._log_norm(norm)
        return loss, verdict

    def finish(self, verdict: StepVerdict | None) -> None:
        self.guard.note(verdict)
        self.apply(verdict)

    def apply(self, verdict: StepVerdict | None) -> None:
        self.guard.enforce(self.optimizers, verdict)
        for optimizer in self.optimizers:
            optimizer.step()

    def _accumulate(self, loss_fn: LossFn, batch: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns this worker's loss and, for a `(sum, count)` loss, whether the global count is zero."""
        group = self.context.group
        total: torch.Tensor | None = None
        counter: Counter | None = None
        is_lost = False
        for part in self.step.accumulate(self._cut(batch)):
            loss: Any = self._forward(loss_fn, part)
            weight = part.weight
            if part.number == 1 and self.is_pair(loss):
                counter = Counter(group, loss if isinstance(loss, Pair) else None, weight)
            is_lost = is_lost or loss is None
            if is_lost:  # the step will be skipped, so the weight does not matter
                loss = loss.mean if isinstance(loss, Pair) else loss
            elif isinstance(loss, Pair) != (counter is not None):
                raise ConfigError(MIXED_LOSSES)
            elif counter and part.size:
                loss = counter.add(loss, self.parameters[0])
                weight = 1 / group.weight  # which averaging undoes
            elif counter:
                loss = loss.mean
            prepared = self.averager.prepare(loss, weight, last=part.is_last)
            self.averager.backward(self.scaler.scale(prepared) if self.scaler else prepared)
            total = prepared.detach() if total is None else total + prepared.detach()
        assert total is not None
        if counter is None:
            return total, None
        if is_lost:
            counter.lose()
        empty = counter.settle(self.parameters, was_split=self.step.is_split)
        return total if is_lost else counter.own_mean, empty

    def _cut(self, batch: Any) -> list[tuple[Any, int]]:
        parts = self.step.cut(batch)
        if self.parallelism.is_sharded and self.step.is_split:
            # Each pass is a collective, so a rank with a smaller share may need an idle one.
            most = self.context.group.decide("counting micro-batches", len(parts), max)
            idle = (parts[-1][0], 0)
            parts += [idle] * (most - len(parts))
        return parts

    def _forward(self, loss_fn: LossFn, part: MicroBatch) -> Loss:
        try:
            output = self._call(loss_fn, part.batch)
        except Exception as error:
            if not self.guard.tolerates(error):
                raise
            return None
        if self.guard.reads_freely and type(output) is torch.Tensor and not output.ndim:  # the usual case, in short
            if self._counts_in_logs(part):
                self.meter.average_number(f"{self.prefix}loss", output.item(), self.step.number, part.size)
            return output
        values = _values_in(output, self.context.device.torch)
        loss = values.pop("loss")
        if loss is not None:
            values[f"{self.prefix}loss"] = loss
        if self._counts_in_logs(part):
            self._log(values, part.size)
        if isinstance(loss, torch.Tensor):
            return loss.reshape(()) if loss.ndim else loss
        return loss if isinstance(loss, Pair) else None

    def _call(self, loss_fn: LossFn, batch: Any) -> Any:
        precision = self.context.settings.train.precision
        if precision == "fp32" and not self.parallelism.has_wrappers:
            return loss_fn(batch)
        with autocast(self.context.device, precision), self.parallelism.without_wrappers():
            return loss_fn(batch)

    def _counts_in_logs(self, part: MicroBatch) -> bool:
        return bool(part.size) and not self.guard.spoiled

    def _log_norm(self, norm: torch.Tensor | float) -> None:
        self.meter.average({f"{self.prefix}grad_norm": norm}, self.step.number, 1, {})

    def _log(self, values: dict[str, Any], size: int) -> None:
        counts = {}
        if Pair in map(type, values.values()):
            counts = {key: value.number for key, value in values.items() if isinstance(value, Pair)}
            values = values | {key: values[key].mean for key in counts}
        self.meter.average(values, self.step.number, size, counts)


def _values_in(output: Any, device: torch.device) -> dict[str, Any]:
    """What loss_fn returned, by key. It has a "loss", which is one number, a `Pair` or None."""
    values = scores_in(output) if isinstance(output, Mapping) else {"loss": output}
    if "loss" not in values:
        raise ConfigError(f"loss_fn returned a dict with no 'loss'. It has: {', '.join(map(str, values))}.")
    for key, value in values.items():
        if type(value) not in _SINGLE and (halves := pair(value)):
            values[key] = Pair.of(key, *halves, device)
    loss = values["loss"]
    is_sequence = isinstance(loss, tuple | list) and not isinstance(loss, Pair)
    if is_sequence or (hasattr(loss, "numel") and loss.numel() != 1):
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise ConfigError(
            "loss_fn must return the batch's mean loss as one number, a (sum, count) pair, or a dict with "
            f"'loss', not {found}."
        )
    return values
