"""Whether an optimizer's step can be a part of a graph, which would freeze its options, its state and its Python."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from runner.introspection.ownership import is_ours
from runner.introspection.sameness import Sameness
from runner.introspection.variables import is_dense
from runner.training import private
from runner.training.gradients import skips_on_device

_CAPTURABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def is_capturable(optimizer: Optimizer) -> bool:
    # A scheduler changes a tensor in place, and a kernel takes one on the host as a constant.
    has_tensors = any(map(torch.is_tensor, _options(optimizer)))
    return _steps_as_stock(optimizer) and skips_on_device(optimizer) and not has_tensors


def _steps_as_stock(optimizer: Optimizer) -> bool:
    """Whether its step runs only torch's Python. The runner's own hook has nothing to do during an update."""
    hooks = [hook for table in private.step_hook_tables(optimizer) for hook in table.values()]
    is_hooked = not all(is_ours(getattr(hook, "__self__", None)) for hook in hooks)
    return type(optimizer) in _CAPTURABLE and private.has_stock_step(optimizer) and not is_hooked


class Settings:
    """Some optimizers' options, groups, hooks and tensors of state, as they were when it was made."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(optimizers)
        self._watch()

    def hold(self) -> bool:
        if self._sameness.holds():
            return True
        held = self._sameness  # so that no new tensor can have the id of an earlier one
        before = self._values
        self._watch()  # a scheduler may have set a rate to an equal number
        del held
        return self._values == before

    def _watch(self) -> None:
        self._values = [_values(each) for each in self._optimizers]
        self._sameness = Sameness()
        for optimizer in self._optimizers:
            self._watch_step(optimizer)
            self._watch_groups(optimizer)
            self._watch_state(optimizer)

    def _watch_step(self, optimizer: Optimizer) -> None:
        self._sameness.kind(optimizer)
        self._sameness.place(functools.partial(dict.get, vars(optimizer), "step"))
        self._sameness.place(functools.partial(getattr, type(optimizer), "step"))
        for table in private.step_hook_tables(optimizer):
            self._sameness.length(table)

    def _watch_groups(self, optimizer: Optimizer) -> None:
        self._sameness.place(functools.partial(getattr, optimizer, "param_groups"))
        self._watch_items(optimizer.param_groups)
        for group in optimizer.param_groups:
            self._watch_items(group)
            self._sameness.length(group["params"])  # the replayer sees which they are, but not in which group
            for option in _named_options(group):
                if isinstance(option, list):
                    self._watch_items(option)

    def _watch_state(self, optimizer: Optimizer) -> None:
        self._sameness.place(functools.partial(getattr, optimizer, "state"))
        self._watch_items(optimizer.state)
        for state in optimizer.state.values():
            self._watch_items(state)
        for tensor in _dense_state(optimizer):
            self._sameness.address(tensor)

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
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    state = [id(each) for state in optimizer.state.values() for each in state.values()]
    addresses = [each.data_ptr() for each in _dense_state(optimizer)]
    return _steps_as_stock(optimizer), options, sizes, state, addresses


def _dense_state(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for state in optimizer.state.values() for each in state.values() if is_dense(each)]


def _options(optimizer: Optimizer) -> Iterator[Any]:
    for group in optimizer.param_groups:
        for value in _named_options(group):
            yield from value if isinstance(value, tuple | list) else [value]


def _named_options(group: dict[str, Any]) -> list[Any]:
    return [value for key, value in group.items() if key not in ("params", "param_names")]
