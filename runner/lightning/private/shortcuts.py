"""Sparing Lightning 2.6 the work that it repeats at each step with the same result."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any

import torch

from runner.lightning.private.mixins import Mixin, mix_in

_READ_SIGNATURES = ("core.module", "loops.training_epoch_loop", "loops.evaluation_loop")


def take_over(trainer: Any, *, pl: ModuleType) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    for each in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        mix_in(each._results, _StayingResults)
    if type(trainer.profiler) is pl.profilers.PassThroughProfiler:
        trainer.profiler.profile = _Unprofiled


@contextlib.contextmanager
def signatures_read_once(pl: ModuleType) -> Iterator[None]:
    """Lightning inspects `training_step` for each batch, and again in each `self.log`."""
    modules: list[Any] = [sys.modules[f"{pl.__name__}.{name}"] for name in _READ_SIGNATURES]
    stock = modules[0].is_param_in_hook_signature
    remembered = functools.lru_cache(stock)

    def has_parameter(hook: Callable[..., Any], *args: Any, **options: Any) -> bool:
        if type(hook) is not MethodType or torch.compiler.is_compiling():  # which would warn of the cache
            return stock(hook, *args, **options)
        return remembered(hook, *args, **options)

    for module in modules:
        module.is_param_in_hook_signature = has_parameter
    try:
        yield
    finally:
        for module in modules:
            module.is_param_in_hook_signature = stock


class _Unprofiled(contextlib.ContextDecorator):
    """With no profiler, each of a step's many hooks would still run inside a generator that does nothing."""

    def __init__(self, action_name: str) -> None:
        self._name = action_name

    def __enter__(self) -> str:
        return self._name

    def __exit__(self, *error: object) -> None:
        pass


class _StayingResults(Mixin):
    def __setitem__(self, key: str, entry: Any) -> None:
        if entry.is_tensor and not isinstance(entry, _StayingEntry):
            entry.__class__ = _staying(entry.__class__)
        super().__setitem__(key, entry)


class _StayingEntry(Mixin):
    """Each `self.log` moves its entry to the value's device, by a walk that takes most of the call's time."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        held = (self.value, self._forward_cache, self._computed, vars(self).get("cumulated_batch_size"))
        tensors = [each for each in (*held, *self._defaults.values()) if isinstance(each, torch.Tensor)]
        is_there = len(args) == 1 and not kwargs and all(each.device == args[0] for each in tensors)
        return self if is_there else super().to(*args, **kwargs)


@functools.cache
def _staying(kind: type) -> type:
    """One class for all entries, of which there may be thousands."""
    return type(kind.__name__, (_StayingEntry, kind), {})
