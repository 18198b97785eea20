"""`train.virtual_workers` inside one of Lightning 2.6's optimizer steps."""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from runner.common.errors import ConfigError
from runner.data import batches
from runner.data.micro_batching import MicroBatch
from runner.data.slices import Joined, Slice
from runner.distributed.parallelism import Parallelism, trainable
from runner.distributed.virtual import TreeAverager
from runner.lightning.private import slice_logs
from runner.lightning.private.mixins import Mixin, mix_in
from runner.lightning.private.slice_logs import Path
from runner.training.context import Context
from runner.training.loop import Loop
from runner.training.slicing import Slicing
from runner.training.step import Step


def take_over(trainer: Any, *, context: Context, loop: Loop, slicing: Slicing, parallelism: Parallelism) -> None:
    """After the other mixins, since these come before them."""
    epoch_loop = trainer.fit_loop.epoch_loop
    shared = {"context": context, "loop": loop, "slicing": slicing}
    mix_in(epoch_loop, _Transfers, **shared)
    mix_in(epoch_loop.automatic_optimization, _Passes, **shared, parallelism=parallelism)
    mix_in(epoch_loop._results, slice_logs.SliceResults, trainer=trainer)


class _Transfers(Mixin):
    """The hooks around a batch's move to the device often augment it, so they run for each slice."""

    context: Context
    loop: Loop
    slicing: Slicing

    def advance(self, data_fetcher: Any) -> None:
        module, strategy, step = self.trainer.lightning_module, self.trainer.strategy, self.loop.step
        assert step
        if not module.automatic_optimization:
            raise ConfigError(
                "train.virtual_workers cannot be used with manual optimization, where training_step makes its own "
                "backward passes and steps."
            )
        own = [each._replace(batch=self._transfer(step, each)) for each in step.local.slices]
        data_fetcher.batch = self.slicing.join(step, own, self.trainer.current_epoch)
        _skip_once(module, "_on_before_batch_transfer")
        _skip_once(strategy, "batch_to_device")
        super().advance(data_fetcher)

    def _transfer(self, step: Step, piece: Slice) -> Any:
        self.context.seed("transfer", step.number, piece.number or 0)
        batch = batches.pinned(piece.batch, self.context.device)
        batch = self.trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def _skip_once(owner: object, method: str) -> None:
    def unchanged(batch: Any, dataloader_idx: int) -> Any:
        del vars(owner)[method]
        return batch

    vars(owner)[method] = unchanged


class _Passes(Mixin):
    """Lightning sees one closure, with the global batch's loss and gradients."""

    context: Context
    loop: Loop
    slicing: Slicing
    parallelism: Parallelism

    def _make_closure(self, kwargs: dict[str, Any], optimizer: Optimizer, batch_idx: int) -> Any:
        trainer = self.trainer
        closure = super()._make_closure(kwargs, optimizer, batch_idx)
        zero_grad, closure._zero_grad_fn = closure._zero_grad_fn, None

        def make_passes() -> Any:
            zero_grad()
            with _refusing_to_gather(trainer.strategy), trainer._results.recording() as logged:
                return self._make_passes(kwargs, optimizer, logged)

        closure._step_fn = make_passes
        closure._backward_fn = lambda loss: trainer.precision_plugin.post_backward(loss, trainer.lightning_module)
        return closure

    def _make_passes(self, kwargs: dict[str, Any], optimizer: Optimizer, logged: slice_logs.Record) -> Any:
        module, precision, step = self.trainer.lightning_module, self.trainer.precision_plugin, self.loop.step
        results = self.trainer._results
        parameters = trainable([optimizer])
        if not parameters:
            raise ConfigError("There is nothing to train: every parameter of the optimizer is frozen.")
        averager = self.parallelism.averager("lightning", parameters, [module])
        assert step and isinstance(averager, TreeAverager)
        outputs = []
        for part in self.slicing.passes(step, kwargs["batch"], averager):
            results.batch = part.batch
            results.batch_size = None
            result = self._training_step(kwargs | {"batch": part.batch})
            outputs.append(Slice(part.slice, _without_numbers(result.extra, (), part, logged), part.size or 1))
            loss = averager.prepare(result.closure_loss, part.weight, last=part.is_last)
            logged.add_loss(part, loss)
            precision.backward(precision.pre_backward(loss, module), module, optimizer)
        results.batch = kwargs["batch"]
        results.batch_size = step.local.total
        result.extra = _joined(outputs, results.log_recorded(logged))
        result.loss = result.closure_loss = result.extra.pop("loss")
        return result


def _without_numbers(output: Any, path: Path, part: MicroBatch, logged: slice_logs.Record) -> Any:
    """What training_step returned besides its loss. Single numbers are left to `logged`, which joins all ranks'."""
    if type(output) is dict:
        return {key: _without_numbers(each, (*path, key), part, logged) for key, each in output.items()}
    if isinstance(output, Real) or (torch.is_tensor(output) and not output.ndim):
        logged.add_output(part, path, output)
        return None
    return output.detach() if torch.is_tensor(output) else output


def _joined(outputs: list[Slice], numbers: dict[Path, torch.Tensor]) -> dict[str, Any]:
    keys = dict.fromkeys(key for each in outputs for key in each.batch)
    columns = {key: [each._replace(batch=each.batch[key]) for each in outputs if key in each.batch] for key in keys}
    joined = {key: Joined(column, stacked=False).batch for key, column in columns.items()}
    for (*outer, name), value in numbers.items():
        table = joined
        for key in outer:
            if not isinstance(table.get(key), dict):
                table[key] = {}
            table = table[key]
        table[name] = value
    return joined


@contextlib.contextmanager
def _refusing_to_gather(strategy: object) -> Iterator[None]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(
            "train.virtual_workers cannot be used with self.all_gather in training_step, since the slices of a batch "
            "are not computed at the same time."
        )

    vars(strategy)["all_gather"] = refuse
    try:
        yield
    finally:
        del vars(strategy)["all_gather"]
