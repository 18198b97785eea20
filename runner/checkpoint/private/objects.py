"""The private parts of torch's modules, schedulers and loaded tensors."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from runner.device.private import version_of
from runner.introspection import variables

LAST_RATES = "_last_lr"  # in a scheduler's state, with one rate for each parameter group
PARTS = "_schedulers"  # likewise, with the states of its `inner_schedulers`
SWITCHES = "_milestones"  # likewise, with its `switching_steps`
# By the names of their classes, since torch.compile's takes seconds to import. WeightedDDP is the runner's own.
_WRAPPERS = {"DistributedDataParallel": "module", "WeightedDDP": "module", "OptimizedModule": "_orig_mod"}


def unwrapped(thing: Any) -> Any:
    """The module inside what DDP or torch.compile returns, and anything else as it is."""
    while isinstance(thing, nn.Module) and type(thing).__name__ in _WRAPPERS:
        thing = getattr(thing, _WRAPPERS[type(thing).__name__])
    return thing


def is_parameter(owner: object, name: str) -> bool:
    return name in getattr(owner, "_parameters", ())


def is_buffer(owner: object, name: str) -> bool:
    return name in getattr(owner, "_buffers", ())


def set_buffer(layer: nn.Module, name: str, value: torch.Tensor | None) -> None:
    """With none of the checks and hooks of an assignment."""
    layer._buffers[name] = value


def own_tensors(layer: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters, buffers and plain attributes."""
    everything = {**vars(layer), **layer._parameters, **layer._buffers}
    return {name: each for name, each in everything.items() if isinstance(each, torch.Tensor)}


def put_tensor(layer: nn.Module, name: str, value: Any) -> None:
    """In the place of one of those, with none of the checks and hooks of an assignment."""
    if name in layer._parameters:
        layer._parameters[name] = value
    elif name in layer._buffers:
        layer._buffers[name] = value
    else:
        vars(layer)[name] = value


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Of two plain tensors. `swap_tensors` would refuse an RNN's weights, and lose a tensor's own attributes."""
    torch._C._swap_tensor_impl(tensor, other)


@functools.cache
def count_skipped_initialisers() -> None:
    """These return at once on the meta device. From now on they leave the mark of a change there, as the others do."""

    def counting(initialise: Any) -> Any:
        @functools.wraps(initialise)
        def counted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.is_meta:
                torch.autograd.graph.increment_version(tensor)
            return initialise(tensor, *args, **kwargs)

        return counted

    for name in ("_no_grad_trunc_normal_", "orthogonal_", "dirac_", "sparse_"):
        setattr(nn.init, name, counting(getattr(nn.init, name)))


def unsaved_buffers(owner: Any) -> dict[str, torch.Tensor | None]:
    """Those that are not persistent. It takes any object, and runs none of its code unless it is a module."""
    names = variables.own_attributes(owner).get("_non_persistent_buffers_set", ())
    return {name: owner._buffers.get(name) for name in names}


def is_a_cache(name: str, attributes: Mapping[str, Any]) -> bool:
    """Of the weights, in one of torch's own layers. A pruned weight is not: the next pruning goes by it."""
    if name.startswith("_"):
        return True
    parameters = attributes.get("_parameters", ())
    is_derived = f"{name}_g" in parameters or f"{name}_orig" in parameters
    return is_derived and f"{name}_mask" not in attributes["_buffers"]


def has_forward_pre_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_pre_hooks)


def copy_layer_versions(source: object, state: Any) -> None:
    """From one `state_dict` to another. Load hooks go by them to tell an older layout of a layer's tensors."""
    state._metadata = getattr(source, "_metadata", None)


def is_as_loaded(tensor: torch.Tensor) -> bool:
    """Whether nothing has changed it in place since torch.load, which itself counts as one change."""
    return version_of(tensor) <= 1


def inner_schedulers(scheduler: object) -> list[Any]:
    """Of a SequentialLR or a ChainedScheduler."""
    return getattr(scheduler, PARTS, [])


def switching_steps(scheduler: object) -> list[int]:
    """At which a SequentialLR goes on to its next scheduler."""
    return getattr(scheduler, SWITCHES, [])
