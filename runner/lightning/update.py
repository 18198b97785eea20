"""Lightning's optimizer step, on the averaging and the guard that `run.update` uses."""

from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.data.micro_batching import MicroBatch
from runner.distributed.parallelism import Averager, Parallelism, trainable
from runner.training.guards import StepGuard
from runner.training.step import Step


class Backward:
    """Prepares each loss of a step, so that Lightning's own backward pass averages the gradients."""

    def __init__(self, parallelism: Parallelism) -> None:
        self._parallelism = parallelism
        self._step: Step | None = None
        self._averager: Averager | None = None
        self._weight = 1.0
        self._is_last = True

    def begin_step(self, step: Step) -> None:
        self._step = step
        self._averager = None
        self._weight = 1.0
        self._is_last = True

    def before_forward(self, module: nn.Module, optimizers: list[Optimizer]) -> None:
        """Also before `toggle_optimizer` can hide any parameter."""
        assert self._step
        if parameters := trainable(optimizers):
            self._averager = self._parallelism.averager("lightning", parameters, [module])
        self._step.note_training()

    def weigh(self, part: MicroBatch) -> None:
        """The next loss is this micro-batch's. Lightning itself differentiates the last one."""
        self._weight = part.weight
        self._is_last = part.is_last

    def prepare(self, loss: torch.Tensor | None) -> torch.Tensor:
        if self._averager is None:
            assert loss is not None
            return loss
        return self._averager.prepare(loss, self._weight, last=self._is_last)


def guard_callback(pl: ModuleType, guard: StepGuard) -> Any:
    class Guard(pl.Callback):  # type: ignore[name-defined]
        """Skips a step whose gradients are not finite. Under fp16, Lightning's scaler does the skipping."""

        def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Optimizer) -> None:
            guard.screen([optimizer], getattr(trainer.precision_plugin, "scaler", None))

    return Guard()
