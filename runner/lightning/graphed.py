"""`train.graph` for automatic optimization: `training_step` and its backward pass are replayed as one graph.

The hooks, the guard, clipping and the optimizer stay Lightning's, and run at every step. So does `self.log`, with the
values that the graph has left.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.common.log import warn
from runner.device.private import pytree
from runner.distributed.parallelism import Parallelism, trainable
from runner.introspection.places import SCALARS
from runner.lightning.bridge import Bridge
from runner.lightning.private.stand_ins import StandIns
from runner.lightning.update import Backward
from runner.training.assembly import Parts
from runner.training.cuda_graph import trace
from runner.training.cuda_graph.capture import copied
from runner.training.cuda_graph.replay import Graphs, Surroundings
from runner.training.gradients import parameters_of
from runner.training.guards import StepGuard, StepVerdict
from runner.training.metrics import Meter
from runner.training.step import Step
from runner.training.update import LossFn

_NAME = "training_step"
_BETWEEN_THE_PASSES = ("on_before_zero_grad", "on_before_backward")
_OF_THE_MODULE = (*_BETWEEN_THE_PASSES, "optimizer_zero_grad", "backward")


class GraphedSteps:
    """The strategy hands it each `training_step`, and later asks whether the backward pass has been made already."""

    def __init__(self, parts: Parts, bridge: Bridge, backward: Backward) -> None:
        self._parts = parts
        self._bridge = bridge
        self._backward = backward
        self._graphs = Graphs(parts.context, parts.data, parts.stages, parts.view)
        self._trainer = _WatchedTrainer(bridge.trainer)
        self._logs: _Logs | None = None
        self._is_off = False
        self._last: Step | None = None
        self._made: list[tuple[nn.Parameter, torch.Tensor | None]] | None = None

    def training_step(self, eagerly: LossFn, batch: Any, *others: Any) -> Any:
        """`eagerly` is the step as it is without a graph, and `others` are its arguments after the batch."""
        step, module, optimizers = self._parts.loop.step, self._bridge.module, self._bridge.trainer.optimizers
        assert step
        self._made = None
        parameters = trainable(optimizers)
        logs = self._prepared(step)
        is_again, self._last = step is self._last, step  # a replay would overwrite the first pass's gradients
        if logs is None or not parameters or is_again:
            return eagerly(batch)
        passes = _Passes(
            step=step,
            guard=self._parts.guard,
            parallelism=self._parts.parallelism,
            optimizers=optimizers,
            parameters=parameters,
            meter=logs,
            precision=self._bridge.trainer.precision_plugin,
            backward=self._backward,
            eagerly=eagerly,
        )
        around = Surroundings(module.training_step, self._trainer.facts, may_step=False)
        with logs.stand_ins.swapped():
            output = self._graphs.run(_NAME, passes, lambda batch: module.training_step(batch, *others), batch, around)
        if passes.is_differentiated:
            self._made = [(each, each.grad) for each in parameters_of(optimizers)]  # the step may have unfrozen some
            for parameter, _ in self._made:
                parameter.grad = None  # or an optimizer that zeroes in place would wipe them
        return output

    def restore_gradients(self) -> bool:
        """Whether this step has its gradients already. Lightning clears them between its two passes."""
        made, self._made = self._made, None
        for parameter, gradient in made or ():
            parameter.grad = gradient
        return made is not None

    def _prepared(self, step: Step) -> "_Logs | None":
        """None once it is known that the steps cannot be replayed."""
        if self._is_off:
            return None
        reason = "train.micro_batch splits a Trainer's step" if step.is_split else None
        if self._logs is None:
            reason = self._graphs.obstacle() or reason or _obstacle(self._bridge)
            self._logs = _Logs(self._bridge, self._trainer, self._parts.logbook.meter)
        if reason:
            warn(f"train.graph is off, because {reason}.")
        self._is_off = bool(reason) or self._graphs.has_refused
        return None if self._is_off else self._logs


class _WatchedTrainer:
    """What `self.trainer` is during a step. A graph would freeze whatever is read from it, such as the epoch."""

    def __init__(self, trainer: Any) -> None:
        vars(self).update(_watched=trainer, _names=set())

    def __getattr__(self, name: str) -> Any:
        self._names.add(name)
        return getattr(self._watched, name)

    def __setattr__(self, name: str, value: object) -> None:
        trace.note_obstacle(f"it sets trainer.{name}")
        setattr(self._watched, name, value)

    def facts(self) -> dict[str, object]:
        """Anything but a plain value may change inside, so it never counts as the same."""
        values = {f"trainer.{name}": getattr(self._watched, name, None) for name in self._names}
        return {name: value if isinstance(value, SCALARS) else object() for name, value in values.items()}


class _Logs:
    """What `self.log` is during a step. Lightning's own keeps count in Python, so it stays outside the graph."""

    def __init__(self, bridge: Bridge, trainer: _WatchedTrainer, meter: Meter) -> None:
        self.stand_ins = StandIns(bridge.pl, bridge.module, trainer, self)
        self._module = bridge.module
        self._meter = meter
        self._listed: list[Callable[[int], None]] | None = None

    def __call__(self, *args: Any, **options: Any) -> None:
        with trace.aside("self.log", (args, options)):
            if self._listed is None:
                self._log(args, options)
            else:  # the step may go on to change a logged tensor in place
                self._listed.append(functools.partial(self._log, *copied((args, options))))

    @contextlib.contextmanager
    def diverted(self) -> Iterator[list[Callable[[int], None]]]:
        with self._meter.diverted() as self._listed:
            try:
                yield self._listed
            finally:
                self._listed = None

    def _log(self, args: Any, options: Any, step: int = 0) -> None:
        with self.stand_ins.swapped():
            self._module.log(*args, **options)


@dataclass
class _Passes:
    """One step's forward and backward pass, as a `Replayable`."""

    step: Step
    guard: StepGuard
    parallelism: Parallelism
    optimizers: Sequence[Optimizer]
    parameters: list[nn.Parameter]
    meter: _Logs
    precision: Any
    backward: Backward
    eagerly: LossFn
    is_differentiated: bool = False

    def run(self, loss_fn: LossFn, batch: Any) -> Any:
        with self.meter.stand_ins.swapped():
            return self.eagerly(batch)

    def gradients(self, loss_fn: LossFn, batch: Any) -> tuple[Any, StepVerdict | None]:
        output = None
        try:
            with self.precision.train_step_context():
                output = loss_fn(batch)
        except Exception as error:
            if not self.guard.tolerates(error):
                raise
        loss = output.get("loss") if isinstance(output, Mapping) else output
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        if isinstance(loss, torch.Tensor) or output is None:  # Lightning itself refuses anything else
            loss = self.backward.prepare(loss)
            scaler = getattr(self.precision, "scaler", None)
            (scaler.scale(loss) if scaler else loss).backward()
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, output), None

    def apply(self, verdict: StepVerdict | None) -> None:
        self.is_differentiated = True


def _obstacle(bridge: Bridge) -> str | None:
    module = bridge.module
    hooks = [(module, hook) for hook in _OF_THE_MODULE]
    hooks += [(callback, hook) for callback in bridge.trainer.callbacks for hook in _BETWEEN_THE_PASSES]
    for owner, hook in hooks:
        if bridge.overrides(owner, hook):
            return f"{type(owner).__name__}.{hook} would have to run inside the graph"
    return _use_of_batch_idx(module.training_step)


def _use_of_batch_idx(training_step: Any) -> str | None:
    """By its code, since a step may act on it only rarely. Passing it on counts as a use."""
    arguments = list(inspect.signature(training_step, follow_wrapped=False).parameters.values())
    code = getattr(training_step, "__code__", None)
    if code is None or arguments[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return "a decorator or *args hides whether training_step uses batch_idx, which a graph would freeze"
    used: set[object] = set()
    for each in dis.get_instructions(code):
        if each.opname != "STORE_FAST":
            used.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
    if len(arguments) > 1 and used & {arguments[1].name, "locals"}:
        return "training_step uses batch_idx, which a graph would freeze"
    return None
