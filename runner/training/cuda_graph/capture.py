"""One captured update."""

from typing import Any

import torch

from runner.device.private import pytree, version_of
from runner.training import private
from runner.training.cuda_graph.replayable import Replayable
from runner.training.guards import StepVerdict
from runner.training.update import LossFn


class Capture:
    """A graph, the tensors that it reads and writes, and what the update logged while it was made."""

    def __init__(
        self, graph: Any, update: Replayable, loss_fn: LossFn, batch: Any, reachable: list[torch.Tensor], *, steps: bool
    ) -> None:
        """`reachable` are the tensors that loss_fn may use. `steps` where the optimizers' step is in the graph."""
        self.graph = graph
        self.steps = steps
        self.replays = 0
        self.since_check = 0
        batch = copied(batch)
        self._inputs = pytree.tree_leaves(batch)
        trained = set(update.parameters)
        others = [each for each in reachable if each.is_leaf and each.requires_grad and each not in trained]
        before = [(each, each.grad, _version(each.grad)) for each in others]
        with update.meter.diverted() as self._logged, private.as_capturable(update.optimizers), graph.capturing():
            self._loss, self._verdict = update.gradients(loss_fn, batch)
            if steps:
                update.apply(self._verdict)
        # The backward pass has made a gradient for these, or added to the one that they had.
        self._found = [(each, had) for each, had, version in before if _version(each.grad) != version]
        self._gradients = [(each, each.grad) for each in (*update.parameters, *(each for each, _ in self._found))]
        # So that no newer state can have these ids.
        self._held: list[object] = [list(state.values()) for each in update.optimizers for state in each.state.values()]
        self._held.append(before)

    def hold(self, tensors: list[torch.Tensor]) -> None:
        """The graph has their addresses."""
        self._held += tensors

    def has_its_gradients(self) -> bool:
        """Whether the gradients that the update does not clear are as the capture found them."""
        return all(each.grad is had for each, had in self._found)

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


def copied(values: Any) -> Any:
    """With a copy of each tensor, which nothing else writes to."""
    return pytree.tree_map_only(torch.Tensor, lambda each: each.detach().clone(), values)


def _version(gradient: torch.Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), version_of(gradient))
