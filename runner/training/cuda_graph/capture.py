"""One captured update."""

from typing import Any

import torch

from runner.device.private import pytree
from runner.training import private
from runner.training.cuda_graph.replayable import Replayable
from runner.training.guards import StepVerdict
from runner.training.update import LossFn


class Capture:
    """A graph, the tensors that it reads and writes, and what the update logged while it was made."""

    def __init__(self, graph: Any, update: Replayable, loss_fn: LossFn, batch: Any, *, steps: bool) -> None:
        """`steps` where the optimizers' step is a part of the graph."""
        self.graph = graph
        self.steps = steps
        self.replays = 0
        self.since_check = 0
        batch = pytree.tree_map_only(torch.Tensor, lambda each: each.detach().clone(), batch)
        self._inputs = pytree.tree_leaves(batch)
        with update.meter.diverted() as self._logged, private.as_capturable(update.optimizers), graph.capturing():
            self._loss, self._verdict = update.gradients(loss_fn, batch)
            if steps:
                update.apply(self._verdict)
        self._gradients = [(each, each.grad) for each in update.parameters]
        # So that no newer state can have these ids.
        self._held: list[object] = [list(state.values()) for each in update.optimizers for state in each.state.values()]

    def hold(self, tensors: list[torch.Tensor | None]) -> None:
        """The graph has their addresses."""
        self._held += tensors

    def note_check(self) -> None:
        self.since_check = 0

    def replay(self, update: Replayable, leaves: list[Any]) -> Any:
        for ours, theirs in zip(self._inputs, leaves, strict=True):
            if isinstance(ours, torch.Tensor):
                ours.copy_(theirs)
        self.graph.replay()
        self.replays += 1
        self.since_check += 1
        for parameter, gradient in self._gradients:
            if parameter.grad is not gradient:
                parameter.grad = gradient
        for log in self._logged:
            log(update.step.number)
        verdict = None
        if self._verdict:  # the next replay writes over the graph's own
            verdict = StepVerdict(*(each.clone() if torch.is_tensor(each) else each for each in self._verdict))
        update.guard.note(verdict)
        if not self.steps:
            update.apply(verdict)
        if isinstance(self._loss, torch.Tensor):
            return self._loss.clone()
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, self._loss)
