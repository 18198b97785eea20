"""Calling the methods with which layers, by one convention or another, give their tensors first values."""

import inspect
from collections.abc import Container
from typing import Any

from torch import nn

from runner.checkpoint import adapters

_OWN = ("reset_parameters", "_reset_parameters")  # torch's
_FOR_EACH_LAYER = "_init_weights"  # transformers' and nanoGPT's, which takes a layer
_FINAL = ("_init_weights", "init_weights")  # timm's and torchtitan's


def run(layer: nn.Module, wanted: Container[nn.Module], peft_config: Any = None) -> list[nn.Module]:
    """Inner layers come first, as in a constructor. Returns those that no `_init_weights` has been given yet."""
    peft_config = getattr(layer, "peft_config", peft_config)
    own_adapters = [each for each in adapters.of(layer) if each in wanted]
    waiting = []
    for child in reversed(list(layer.children())):  # so that a tied weight is left as its first layer makes it
        if child in wanted:
            inside = run(child, wanted, peft_config)
            if child not in own_adapters:
                waiting += inside
    if own_adapters:
        adapters.initialise(layer, peft_config or {})
    waiting.append(layer)
    for name in _OWN:
        if _takes(getattr(layer, name, None), 0):
            getattr(layer, name)()
    for_each_layer: Any = getattr(layer, _FOR_EACH_LAYER, None)
    if _takes(for_each_layer, 1):
        for each in waiting:
            for_each_layer(each)
        waiting = []
    for name in _FINAL:
        method: Any = getattr(layer, name, None)
        # That of transformers only calls `_init_weights`, and marks each layer so that it is never done again.
        if _takes(method, 0) and not method.__module__.startswith("transformers."):
            method()
    return waiting


def is_torchs(layer: nn.Module) -> bool:
    """Whether torch itself has written how this layer is initialised."""
    return any(getattr(getattr(layer, name, None), "__module__", "").startswith("torch.") for name in _OWN)


def _takes(method: Any, count: int) -> bool:
    """Whether it is a method that needs exactly so many arguments."""
    if not inspect.isroutine(method):
        return False
    parameters = inspect.signature(method).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return sum(each.default is each.empty for each in named) == count
