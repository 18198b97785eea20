"""Everything in this package that reaches into the private API of torch, and of torchmetrics 1.9."""

import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_pre_hook,
)

__all__ = ["register_optimizer_step_pre_hook"]

_MOST_COMPILED_VERSIONS = 64  # for all modules, modes and shapes together
_TORCH_OPTIM = os.path.dirname(torch.optim.__file__) + os.sep
# What a metric or a collection changes as it works, apart from its states.
METRIC_BOOKKEEPING = frozenset(
    {"_update_count", "_computed", "_forward_cache", "_state_is_copy", "_enable_compute_groups", "_cache"}
)


def is_persistent(layer: nn.Module, buffer: str) -> bool:
    return buffer not in layer._non_persistent_buffers_set


def buffer_table(layer: nn.Module) -> Any:
    """The layer's own buffers by name, as they are at any time. `getattr` is too slow to do for each in each step."""
    return layer._buffers


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def skip_step_if(optimizer: Optimizer, bad: torch.Tensor) -> None:
    """As a GradScaler tells a fused optimizer, which then decides on the device."""
    optimizer.found_inf = bad.float()  # type: ignore[attr-defined]


def is_told_whether_to_skip(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "found_inf")


def stop_skipping(optimizer: Optimizer) -> None:
    vars(optimizer).pop("found_inf", None)


def step_hook_tables(optimizer: Optimizer) -> list[dict[int, Any]]:
    """Its own, and those for all optimizers."""
    own: list[dict[int, Any]] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def has_stock_step(optimizer: Optimizer) -> bool:
    """torch wraps `step` itself, and so do its schedulers. A wrapper copies the names, so only its code tells."""
    step: Any = optimizer.step
    while step is not None:
        if not hasattr(step, "__code__") or not step.__code__.co_filename.startswith(_TORCH_OPTIM):
            return False
        step = getattr(step, "__wrapped__", None)
    return True


@contextlib.contextmanager
def as_capturable(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """For a fused optimizer the flag changes nothing but torch's permission."""
    groups = [group for each in optimizers for group in each.param_groups if group.get("capturable") is False]
    for group in groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False


@contextlib.contextmanager
def backward_passes_through(run: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Meanwhile a backward pass is `run(outputs, differentiate)`. A mode around `backward()` is off inside that."""
    engine = vars(torch.autograd)["_engine_run_backward"]

    def through(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        return run(outputs, functools.partial(engine, outputs, *args, **kwargs))

    with method_replaced(torch.autograd, "_engine_run_backward", through):
        yield


def has_compiled_part(outputs: Sequence[Any]) -> bool:
    """Whether the backward pass from these tensors, or gradient edges, would run code of `torch.compile`."""
    waiting = [each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if node.name() == "CompiledFunctionBackward":
            return True
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
    return False


@contextlib.contextmanager
def compiler_settings(deterministic: bool) -> Iterator[None]:
    import torch._dynamo.config
    import torch._inductor.config

    # Inductor otherwise times several kernels and takes the fastest, which may be another after a restart.
    with (
        torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED_VERSIONS),
        torch._inductor.config.patch(deterministic=deterministic),
    ):
        yield


def replace_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """`module(...)` becomes `call(module, ...)`, as with `nn.Module.compile`. A copy of the module is plain again."""
    module._compiled_call_impl = types.MethodType(call, module)


def original_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The module's hooks and its `forward`."""
    return module._call_impl(*args, **kwargs)


@functools.cache
def compiled_call() -> Callable[..., Any]:
    # Not nn.Module.compile, which leaves torch's own classes, such as Sequential, uncompiled. Shapes are static,
    # or else the kernels would depend on which shapes this attempt happened to see first.
    return torch.compile(lambda module, *args, **kwargs: module._call_impl(*args, **kwargs), dynamic=False)


def is_metric(value: object) -> bool:
    """A torchmetrics object, or a collection of them. Importing the package for a run without any would be slow."""
    package = sys.modules.get("torchmetrics")
    return package is not None and issubclass(type(value), package.Metric | package.MetricCollection)


def state_reductions(metric: Any) -> dict[str, str | None]:
    """For each state, the word that `add_state` was given, or "custom" for a function."""
    words = {f"dim_zero_{word}": word for word in ("sum", "mean", "min", "max", "cat")}
    reductions = vars(metric).get("_reductions", {})
    return {name: each and words.get(getattr(each, "__name__", ""), "custom") for name, each in reductions.items()}


def state_default(metric: Any, name: str) -> Any:
    default = metric._defaults[name]
    return default.clone().to(getattr(metric, name).device) if torch.is_tensor(default) else []


def update_count(metric: Any) -> int:
    return vars(metric).get("_update_count", 0)


def set_update_count(metric: Any, count: int) -> None:
    if "_update_count" in vars(metric):
        metric._update_count = count
        metric._computed = None


@contextlib.contextmanager
def groups_left_as_they_are(metric: Any) -> Iterator[None]:
    """A collection takes members whose states agree after its first batch for alike. Each rank has another first."""
    wanted = vars(metric).get("_enable_compute_groups")
    if not wanted or metric._groups_checked:
        yield
        return
    metric._enable_compute_groups = False
    try:
        yield
    finally:
        metric._enable_compute_groups = wanted


@contextlib.contextmanager
def method_replaced(kind: type | types.ModuleType, name: str, method: Callable[..., Any]) -> Iterator[None]:
    original = vars(kind)[name]
    setattr(kind, name, method)
    try:
        yield
    finally:
        setattr(kind, name, original)
