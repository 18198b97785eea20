"""`run.update`, and the protection that a loop with its own `opt.step()` gets in its place."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.checkpoint.state import State
from runner.checkpoint.unkept import Unkept
from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.distributed.parallelism import Parallelism, trainable
from runner.introspection.accessors import Gradients, InnerOptimizers, gradient_uses
from runner.training.context import Context
from runner.training.counting import Kinds
from runner.training.cuda_graph.replay import Graphs
from runner.training.guards import StepGuard
from runner.training.metrics import Meter
from runner.training.progress import Progress
from runner.training.sliced_update import SlicedUpdate
from runner.training.slicing import Slicing
from runner.training.stages import Stages
from runner.training.step import Step
from runner.training.update import LossFn, Update


class Updater:
    """What `run.update` remembers between calls. Each call makes one `Update`."""

    def __init__(
        self,
        context: Context,
        progress: Progress,
        stages: Stages,
        state: State,
        unkept: Unkept,
        parallelism: Parallelism,
        guard: StepGuard,
        meter: Meter,
        graphs: Graphs | None,
        slicing: Slicing | None,
    ) -> None:
        self._context = context
        self._progress = progress
        self._stages = stages
        self._state = state
        self._unkept = unkept
        self._parallelism = parallelism
        self._guard = guard
        self._meter = meter
        self._graphs = graphs
        self._slicing = slicing
        self.is_active = False
        self._scalers: dict[str, torch.amp.GradScaler] = {}
        self._kinds = Kinds(context.group)
        self._seen: set[str] = set()
        self._stand_in_names: dict[Optimizer, str] = {}  # of optimizers that were not kept
        self._labels: dict[tuple[int, ...], tuple[str, str]] = {}  # by the ids of an update's optimizers
        self._labelled_among: object = None  # the kept optimizers, when those were made
        self._last_step = 0  # that had an update
        self._last_optimizers: set[Optimizer] = set()  # which were updated in it
        state.track("unapplied.gradients", Gradients(self._gradients_in_use))
        state.track("inner.optimizers", InnerOptimizers(lambda: state.optimizers.values()))

    def update(self, step: Step | None, optimizers: Sequence[Optimizer], loss_fn: LossFn, batch: Any) -> torch.Tensor:
        name, prefix = self._label(optimizers)
        if step is None or self.is_active:
            raise ConfigError("run.update belongs in the body of `for batch in run.batches(...)`, outside any loss_fn.")
        step.note_training()
        self._note_use(optimizers, step.number)
        for optimizer in optimizers:
            self._parallelism.adopt(optimizer)  # it may have a new group
        parameters = trainable(optimizers)
        if not parameters:
            raise ConfigError(f"run.update has nothing to train: every parameter of '{name}' is frozen.")
        if name not in self._seen:
            self._seen.add(name)
            self._check_modes(parameters)
        kind = functools.partial(SlicedUpdate, slicing=self._slicing) if self._slicing else Update
        update = kind(
            self._context,
            self._parallelism,
            self._guard,
            self._meter,
            step,
            prefix=prefix,
            optimizers=optimizers,
            parameters=parameters,
            scaler=self._scaler(name),
            averager=self._parallelism.averager(name, parameters, self._state.modules.values()),
            is_pair=functools.partial(self._kinds.is_pair, (name, self._stages.index)),
        )
        self.is_active = True
        try:
            if self._graphs:
                return self._graphs.run(name, update, loss_fn, batch)
            return update.run(loss_fn, batch)
        finally:
            self.is_active = False

    def before_own_step(self, step: Step | None, optimizer: Optimizer, *, has_closure: bool) -> None:
        """A loop that calls `opt.step()` itself gets the same protection from non-finite gradients."""
        if self.is_active or step is None:
            return
        step.note_training()
        if not self._state.holds(optimizer):
            if not self._state.optimizers:  # otherwise it may be a part of a kept one, or a throwaway
                self._unkept.named.add(optimizer)
                kind = type(optimizer).__name__
                warn(f"The loop's {kind} was not given to run.keep, so a resume will lose its state.")
            return
        self._parallelism.check_own_step()
        train = self._context.settings.train
        settings = {"clip": train.clip, "micro_batch": train.micro_batch, "precision": train.precision != "fp32"}
        for key, is_set in settings.items():
            if is_set:
                warn(f"train.{key} applies to run.update, and not to an optimizer that the loop steps itself.")
        if not has_closure and not self._guard.has_own_verdict(optimizer):
            self._guard.screen([optimizer])

    def _note_use(self, optimizers: Sequence[Optimizer], step: int) -> None:
        if step != self._last_step:
            self._last_step = step
            self._last_optimizers.clear()
        self._last_optimizers.update(optimizers)

    def _gradients_in_use(self) -> list[tuple[torch.Tensor, bool]]:
        """run.update begins by clearing its gradients. What a loop does with its own cannot be known."""
        cleared = self._last_optimizers if self._last_step == self._progress.attempted_step else set()
        uses = gradient_uses(self._state.optimizers.values(), cleared=cleared)
        if self._parallelism.averaged_updates:
            return uses
        optimized = {parameter for parameter, _ in uses}
        return uses + [(each, True) for each in self._state.parameters.values() if each not in optimized]

    def _check_modes(self, parameters: list[nn.Parameter]) -> None:
        """Hubs hand out their models in eval mode."""
        for name, module in self._state.modules.items():
            if not any(each.training for each in module.modules()) and set(parameters) & set(module.parameters()):
                warn(f"'{name}' is being trained in eval mode, with no dropout. Unless you mean to, call train().")

    def _label(self, optimizers: Sequence[Optimizer]) -> tuple[str, str]:
        """An update's name, and the prefix of its keys. They stay until the run has another optimizer."""
        if self._labelled_among is not self._state.optimizers:
            self._labelled_among = self._state.optimizers
            self._labels.clear()
        key = tuple(map(id, optimizers))
        if key not in self._labels:
            name = self._name(optimizers)
            self._labels[key] = name, self._prefix(name)
        return self._labels[key]

    def _name(self, optimizers: Sequence[Optimizer]) -> str:
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise ConfigError("The first argument of run.update is an optimizer, or a list of them.")
        if any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
            raise ConfigError(
                "run.update cannot step LBFGS, which needs a closure. Call opt.step(closure) in the loop."
            )
        names = {optimizer: name for name, optimizer in self._state.optimizers.items()}
        for optimizer in optimizers:
            if optimizer not in names:
                self._unkept.named.add(optimizer)
                warn("run.update was given an optimizer that run.keep was not, so a resume will lose its state.")
                if optimizer not in self._stand_in_names:
                    self._labels.clear()
                stand_in = f"optimizer{len(self._stand_in_names) + 1}"
                names[optimizer] = self._stand_in_names.setdefault(optimizer, stand_in)
        return "+".join(names[each] for each in optimizers)

    def _prefix(self, name: str) -> str:
        """Losses are told apart by their optimizer's name only where there are several."""
        has_others = len(self._state.optimizers) + len(self._stand_in_names) > name.count("+") + 1
        return f"{name}/" if has_others else ""

    def _scaler(self, name: str) -> torch.amp.GradScaler | None:
        if self._context.settings.train.precision == "fp16" and name not in self._scalers:
            self._scalers[name] = torch.amp.GradScaler(self._context.device.torch.type)
            self._state.track(f"{name}.scaler", self._scalers[name])
        return self._scalers.get(name)
