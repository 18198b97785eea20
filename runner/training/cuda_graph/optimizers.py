"""Whether an optimizer's step can be a part of a graph, which would freeze its options and its state's places."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from runner.introspection.sameness import Sameness
from runner.training import private
from runner.training.gradients import skips_on_device

_CAPTURABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def is_capturable(optimizer: Optimizer) -> bool:
    hooked = private.has_step_hooks(optimizer)
    # A scheduler changes a tensor in place, and a kernel takes one on the host as a constant.
    has_tensors = any(map(torch.is_tensor, _options(optimizer)))
    return type(optimizer) in _CAPTURABLE and skips_on_device(optimizer) and not hooked and not has_tensors


class Settings:
    """The optimizers' options and the tensors of their state, as they were when it was made."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._watch(optimizers)

    def are_those_of(self, optimizers: Sequence[Optimizer]) -> bool:
        if self._sameness.holds():
            return True
        held = self._sameness  # so that no new tensor can have the id of an earlier one
        before = self._values
        self._watch(optimizers)  # a scheduler may have set a rate to an equal number
        del held
        return self._values == before

    def _watch(self, optimizers: Sequence[Optimizer]) -> None:
        self._values = [_values(each) for each in optimizers]
        self._sameness = Sameness()
        for optimizer in optimizers:
            for name in ("param_groups", "state"):
                self._sameness.place(functools.partial(getattr, optimizer, name))
            options = [value for group in optimizer.param_groups for value in _named_options(group)]
            lists = [each for each in options if isinstance(each, list)]
            for container in (*optimizer.param_groups, *optimizer.state.values(), *lists):
                self._watch_items(container)
            self._watch_items(optimizer.param_groups)
            self._watch_items(optimizer.state)

    def _watch_items(self, container: dict[Any, Any] | list[Any]) -> None:
        self._sameness.length(container)
        if isinstance(container, list):
            for at in range(len(container)):
                self._sameness.place(functools.partial(operator.getitem, container, at))
        else:
            for key in container:
                self._sameness.place(functools.partial(dict.get, container, key))


def _values(optimizer: Optimizer) -> object:
    options = [each for each in _options(optimizer) if not torch.is_tensor(each)]
    return options, [id(each) for state in optimizer.state.values() for each in state.values()]


def _options(optimizer: Optimizer) -> Iterator[Any]:
    for group in optimizer.param_groups:
        for value in _named_options(group):
            yield from value if isinstance(value, tuple | list) else [value]


def _named_options(group: dict[str, Any]) -> list[Any]:
    return [value for key, value in group.items() if key not in ("params", "param_names")]
