"""`train.graph`: replaying an update for as long as it is sure to do what the eager one would."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from runner.common.errors import RunnerError
from runner.common.log import say, warn
from runner.data.training_data import TrainingData
from runner.device.private import pytree
from runner.introspection.change_detection import StepSnapshot
from runner.training.context import Context
from runner.training.cuda_graph.backward import StepTrace
from runner.training.cuda_graph.capture import Capture
from runner.training.cuda_graph.optimizers import Settings, is_capturable
from runner.training.cuda_graph.replayable import Replayable
from runner.training.cuda_graph.trace import Trace
from runner.training.stages import Stages
from runner.training.update import LossFn
from runner.training.user_view import UserView

CHECK_EVERY = 200  # replays between two eager steps that are compared with the capture
_WORTHWHILE = 50  # replays that pay for a capture
_STRIKES = 8  # false starts that are borne


class Surroundings(NamedTuple):
    """What a loss_fn depends on."""

    root: object  # through which it reaches the user's values
    facts: Callable[[], dict[str, object]] = dict  # other values, by name, that must stay equal
    may_step: bool = True  # the optimizers' step can be a part of the graph


class Graphs:
    """Sends each update to the replayer of its loss_fn."""

    def __init__(self, context: Context, data: TrainingData, stages: Stages, view: UserView) -> None:
        self._context = context
        self._data = data
        self._stages = stages
        self._view = view
        self._replayers: dict[tuple[str, object], _Replayer] = {}

    def run(
        self, name: str, update: Replayable, loss_fn: LossFn, batch: Any, around: Surroundings | None = None
    ) -> Any:
        if reason := self.obstacle():
            warn(f"train.graph is off, because {reason}.")
            return update.run(loss_fn, batch)
        key = name, getattr(loss_fn, "__code__", None)
        if key not in self._replayers:
            self._replayers[key] = _Replayer(name, self._context, self._stages, self._view)
        is_short = update.step.local.total < self._data.batch_size
        return self._replayers[key].run(update, loss_fn, batch, around or Surroundings(loss_fn), is_short=is_short)

    @property
    def has_refused(self) -> bool:
        return any(each.refused for each in self._replayers.values())

    def obstacle(self) -> str | None:
        if not self._context.device.graph_kind:
            return "it needs a GPU"
        if self._context.group.world_size > 1:
            return "it needs a single worker"
        if self._context.job.debug:
            return "this is --debug"
        return None


class _Broken(RunnerError):
    """Unlike the error behind it, this is never charged to `guards.bad_batches`."""


class _Replayer:
    """For one loss_fn. Two eager steps that make the same calls, with nothing changed between them, earn a capture."""

    def __init__(self, name: str, context: Context, stages: Stages, view: UserView) -> None:
        self.name = name
        self._device = context.device
        self._stages = stages
        self._view = view
        self._step = 0  # that is under way
        self.capture: Capture | None = None
        self.refused = False
        self._values: StepSnapshot | None = None
        self._optimizers: list[Optimizer] = []
        self._settings: Settings | None = None
        self._facts: dict[str, Any] = {}
        self._read: set[str] = set()
        self._form: Any = None
        self._trace: StepTrace | None = None
        self._agreed = self._announced = False
        self._steady = True  # the optimizers' settings have stayed as they were
        self._strikes = self._checked = 0

    def run(self, update: Replayable, loss_fn: LossFn, batch: Any, around: Surroundings, *, is_short: bool) -> Any:
        self._step = update.step.number
        leaves, structure = pytree.tree_flatten(batch)
        form = structure, [_form(each) for each in leaves]
        if self.refused or update.guard.spoiled or is_short:
            self._make_room(update)
            return update.run(loss_fn, batch)
        if change := self._change(update, around, form):
            self._start_again(f"{change} keeps changing")
        if around.may_step and not self.refused:
            self._follow_settings(update)
        if self._agreed and not self.capture:
            self._capture(update, loss_fn, batch, may_step=around.may_step)
        if self.capture and self.capture.since_check < CHECK_EVERY:
            return self.capture.replay(update, leaves)
        return update.run(loss_fn, batch) if self.refused else self._run_traced(update, loss_fn, batch, around)

    def _change(self, update: Replayable, around: Surroundings, form: Any) -> str | None:
        trained = list(map(id, update.parameters)), update.parallelism.averaged_updates, update.guard.memory
        facts = {
            "the batch's shape, or something in it that is no tensor,": form,
            "run.step": self._step if "step" in self._read else None,
            "run.epoch": self._view.epoch if "epoch" in self._read else None,
            "run.scores": self._view.scores if "scores" in self._read else None,
            "cfg": self._stages.index,
            "train.micro_batch": update.step.micro_limit,
            "what is trained": trained,
            "the optimizer": [(each, each.zero_grad) for each in update.optimizers],  # which a graph always holds
            **around.facts(),
        }
        before, self._facts = self._facts, facts
        if self._values is None:
            self._values = StepSnapshot(around.root)
        elif name := self._values.change(around.root):
            return f"'{name}'"
        if self.capture and not self.capture.has_its_gradients():
            return "the gradient of a tensor that the optimizer does not train"
        return next((name for name in before if before[name] != facts[name]), None)

    def _follow_settings(self, update: Replayable) -> None:
        """A rate is a constant in a graph. As a tensor it would be rounded, and the bits would no longer be eager's."""
        optimizers = list(update.optimizers)
        if optimizers != self._optimizers:
            self._optimizers = optimizers
            self._settings = None
            self._steady = True
        if self._steady and self._trace:
            self._settings = self._settings or Settings(optimizers)
            self._steady = self._settings.hold()
            if not self._steady and self.capture and self.capture.steps:
                self.capture = None

    def _run_traced(self, update: Replayable, loss_fn: LossFn, batch: Any, around: Surroundings) -> Any:
        assert self._values
        earlier = self._trace
        trace = StepTrace(self._device)
        has_replayed = self.capture is not None
        self._make_room(update)
        self._view.take_reads()
        with self._device.graph_kind.listening() as obstacles, trace.backward.listening():
            loss, verdict = update.gradients(trace.forward.around(loss_fn), batch)
        self._read |= self._view.take_reads()
        changed = self._values.change(around.root)  # other code may undo it before the next step
        update.guard.note(verdict)
        update.apply(verdict)
        if update.guard.spoiled:  # its trace was cut short
            return loss
        difference = trace.difference(earlier) if earlier else None
        if has_replayed and difference:
            self._refuse(
                f"it reads something that has changed unseen: {difference}. Steps {self._checked + 1} to "
                f"{self._step - 1} may have used the earlier value"
            )
        elif reason := trace.obstacle or next(iter(obstacles), None):
            self._start_again(reason)  # a first step may do what no later one does
        elif changed:
            self._start_again(f"'{changed}' keeps changing")
        elif difference:
            self._start_again(f"it differs from step to step: {difference}")
            self._trace = trace
        else:
            self._trace = trace
            self._agreed = earlier is not None
            self._checked = self._step
            if self.capture:
                self.capture.note_check()
        return loss

    def _capture(self, update: Replayable, loss_fn: LossFn, batch: Any, *, may_step: bool) -> None:
        assert self._trace and self._values
        steps = may_step and self._steady and all(map(is_capturable, update.optimizers))
        trace = Trace(self._device.torch)
        traced = _strict(trace.around(loss_fn))
        try:
            capture = Capture(self._device.graph_kind(), update, traced, batch, self._values.tensors, steps=steps)
        except Exception as error:
            return self._refuse(f"the capture failed: {str(error).strip().splitlines()[0]}")
        if difference := trace.difference(self._trace.forward):
            return self._refuse(f"it differs from step to step: {difference}")
        capture.hold(trace.outside)
        self.capture = capture
        if not self._announced:
            self._announced = True
            outside = ""
            if may_step and not steps:
                outside = " Its optimizer steps outside it, since it is not fused, has hooks or changes its settings."
            say(f"The update of '{self.name}' now runs as a CUDA graph.{outside}")

    def _make_room(self, update: Replayable) -> None:
        """An eager step needs as much memory again as the graph holds. Where there is less, it is captured anew."""
        if self.capture and self.capture.graph.is_in_the_way():
            self.capture = None
            for optimizer in update.optimizers:
                optimizer.zero_grad()  # gradients lie in the graph's memory

    def _start_again(self, reason: str) -> None:
        self._strikes = 0 if self.capture and self.capture.replays >= _WORTHWHILE else self._strikes + 1
        self.capture = self._trace = None
        self._agreed = False
        if self._strikes >= _STRIKES:
            self._refuse(reason)

    def _refuse(self, reason: str) -> None:
        self.refused = True
        self.capture = self._trace = self._values = self._settings = None
        self._optimizers = []  # or one that the loop replaces would keep its memory
        self._facts = {}
        warn(f"train.graph is off for '{self.name}' from step {self._step}, because {reason}.")


def _form(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        # Gradients could not flow out of a graph, to wherever such a tensor came from.
        return object() if leaf.requires_grad else (leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
    return leaf if isinstance(leaf, str | int | float | None) else object()


def _strict(loss_fn: LossFn) -> LossFn:
    def call(batch: Any) -> Any:
        try:
            return loss_fn(batch)
        except Exception as error:
            raise _Broken(f"{type(error).__name__}: {error}") from None

    return call
