"""How to read and write the state of each kind of thing that can be kept."""

import random
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def of(target: Any) -> Accessors | None:
    kind = type(target)
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return target.state_dict, target.load_state_dict
    if isinstance(target, torch.Generator | np.random.RandomState):
        return target.get_state, target.set_state
    if isinstance(target, np.random.Generator):
        return lambda: target.bit_generator.state, lambda state: setattr(target.bit_generator, "state", state)
    if isinstance(target, random.Random):
        return target.getstate, target.setstate
    if isinstance(target, torch.Tensor):
        return target.detach, lambda state: target.detach().copy_(state)
    return None


class Gradients:
    """Those that a loop is accumulating by hand: their optimizer did not step on the last batch."""

    def __init__(self, optimizers: Callable[[], Iterable[torch.optim.Optimizer]], stepped: Collection[Any]) -> None:
        self.optimizers, self.stepped = optimizers, stepped

    def state_dict(self) -> dict[int, torch.Tensor] | None:
        waiting = enumerate(self._parameters())
        return {at: p.grad for at, (owner, p) in waiting if owner not in self.stepped and p.grad is not None} or None

    def load_state_dict(self, state: dict[int, torch.Tensor]) -> None:
        for at, (_, parameter) in enumerate(self._parameters()):
            if at in state and state[at].shape == parameter.shape:
                parameter.grad = state[at].to(parameter.device)

    def _parameters(self) -> list[tuple[torch.optim.Optimizer, torch.Tensor]]:
        return [(each, p) for each in self.optimizers() for group in each.param_groups for p in group["params"]]
