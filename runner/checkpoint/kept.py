"""One thing that a run keeps, and how each kind of thing takes its saved state back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from runner.checkpoint import restoring
from runner.checkpoint.files import WEIGHT_KINDS, Item
from runner.checkpoint.module_state import Attributes
from runner.common.nested import Key
from runner.distributed.parallelism import Parallelism
from runner.introspection.accessors import is_scheduler


@dataclass
class Kept:
    """A thing, with the functions that read and write its state. `kind` is as for an `Item`."""

    target: Any
    get: Callable[[], Any]  # None means that there is nothing to save
    put: Callable[..., object]  # takes a state, or for a LightningModule the whole Item and whether to reshape
    kind: str = "other"

    @property
    def is_scheduler(self) -> bool:
        return self.kind == "other" and is_scheduler(self.target, is_kept=True)

    @property
    def has_settings(self) -> bool:
        """Such as a rate, which a sweep may mutate."""
        return self.kind == "optimizer" or self.is_scheduler

    @property
    def turn(self) -> int:
        """In a load: weights, then optimizers, whose groups name them, then what may depend on either."""
        if self.kind in WEIGHT_KINDS:
            return 0
        return 2 if self.kind == "other" else 1

    def replicated(self) -> set[Key]:
        """Where its parameters are in its state."""
        if self.kind == "parameter":
            return {()}
        if self.kind not in WEIGHT_KINDS:
            return set()
        prefix = ("state_dict",) if self.kind == "lightning" else ()
        return {(*prefix, key) for key, _ in self.target.named_parameters(remove_duplicate=False)}

    def load(self, item: Item, parallelism: Parallelism, *, reshape: bool, weights_only: bool, from_cpu: bool) -> None:
        """The last two are described in `state.Beginning`."""
        target = self.target
        origin = item.origin
        device = parallelism.group.device.torch
        if self.kind == "optimizer":
            restore_optimizer(target, item.state, origin, parallelism, weights_only)
            return
        with restoring.streaming(origin):
            if self.kind == "lightning":
                self.put(item, reshape)
            elif self.kind == "module" or torch.is_tensor(target):  # which copy what they load
                state = origin.fill(item.state, self.get() if self.kind == "module" else None)
                self.put(parallelism.fit_state(target, state))
            elif isinstance(target, Attributes):
                target.load_state_dict(item.copy(device), device if from_cpu else None)
            else:
                self.put(item.copy(device, self.get() if from_cpu else None))


def restore_optimizer(
    optimizer: Optimizer, state: dict[str, Any], origin: restoring.Origin, parallelism: Parallelism, weights_only: bool
) -> None:
    restoring.make_room(optimizer)
    if weights_only and restoring.has_no_weights(optimizer):
        state = state | {"state": {}}
    with restoring.streaming(origin):
        restoring.load_optimizer(optimizer, parallelism.fit_state(optimizer, origin.fill(state, None)), origin)
