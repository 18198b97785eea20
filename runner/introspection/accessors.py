"""How to read and write the state of each kind of thing that can be kept."""

import random
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.introspection import variables

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL = (torch.default_generator, np.random.rand.__self__, random.seed.__self__)  # type: ignore[attr-defined]


def is_own_generator(value: object) -> bool:
    """One whose state can be set, other than the global ones, which the runner seeds."""
    if not isinstance(value, GENERATORS) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is each for each in _GLOBAL)


def has_state(thing: object) -> bool:
    """A wrapper may forward the methods. Ask about `type(thing)` where none of an object's code may run."""
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def is_scheduler(thing: object, *, is_kept: bool = False) -> bool:
    """Of any library. A kept thing need only have an optimizer. Any other might be a trainer, and must say more."""
    if is_kept:
        return isinstance(getattr(thing, "optimizer", None), Optimizer)
    has_optimizer = isinstance(variables.own_attributes(thing).get("optimizer"), Optimizer)
    return has_optimizer and (isinstance(thing, LRScheduler) or "schedul" in type(thing).__name__.lower())


def of(target: Any) -> Accessors | None:
    """A function that reads its state and one that writes it, or None if it cannot be kept."""
    if has_state(type(target)):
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


def required(target: object) -> Accessors:
    """Of something that is known to have them."""
    pair = of(target)
    assert pair
    return pair


class Gradients:
    """The gradients that a later step may still add to or apply."""

    def __init__(self, uses: Callable[[], list[tuple[torch.Tensor, bool]]]) -> None:
        """`uses` lists the parameters in a fixed order, each with whether its gradient may still be used."""
        self.uses = uses

    def state_dict(self) -> dict[int, torch.Tensor] | None:
        gradients = {}
        for at, (parameter, is_used) in enumerate(self.uses()):
            if is_used and parameter.grad is not None:
                gradients[at] = parameter.grad
        return gradients or None

    def load_state_dict(self, state: dict[int, torch.Tensor]) -> None:
        for at, (parameter, _) in enumerate(self.uses()):
            fits = at in state and state[at].shape == parameter.shape
            parameter.grad = state[at].to(parameter.device) if fits else None


class InnerOptimizers:
    """The optimizers that a wrapper such as SAM steps, and leaves out of its `state_dict`."""

    def __init__(self, optimizers: Callable[[], Iterable[Optimizer]]) -> None:
        self.optimizers = optimizers

    def state_dict(self) -> dict[str, Any] | None:
        return {key: each.state_dict() for key, each in self._inner().items()} or None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, inner in self._inner().items():
            groups = inner.param_groups  # which the wrapper may share, and a load replaces
            if key in state and len(groups) == len(state[key]["param_groups"]):
                inner.load_state_dict(state[key])
                for group, loaded in zip(groups, inner.param_groups, strict=True):
                    group.update({name: value for name, value in loaded.items() if name not in group})
                inner.param_groups = groups

    def _inner(self) -> dict[str, Optimizer]:
        found = {}
        for at, outer in enumerate(self.optimizers()):
            if type(outer).state_dict is not Optimizer.state_dict:  # its own method is taken to save them
                continue
            for name, inner in vars(outer).items():
                if isinstance(inner, Optimizer) and inner.state is not outer.state:
                    found[f"{at}.{name}"] = inner
        return found


def gradient_uses(optimizers: Iterable[Optimizer], cleared: Collection[Optimizer]) -> list[tuple[torch.Tensor, bool]]:
    """`cleared` are the optimizers whose gradients are sure to be cleared before their next step."""
    uses = []
    for optimizer in optimizers:
        is_used = optimizer not in cleared
        for group in optimizer.param_groups:
            uses += [(parameter, is_used) for parameter in group["params"]]
    return uses
