"""Changes of shape during training that a fresh `main` has not made yet: parameter groups and pruning."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.utils import prune
from torch.optim import Optimizer


def group_names(optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> list[list[str | None]]:
    names = {parameter: name for name, parameter in parameters.items()}
    return [[names.get(each) for each in group["params"]] for group in optimizer.param_groups]


def inner_key(state: Mapping[str, Any]) -> str | None:
    """Where an optimizer around another, such as Lookahead, has that one's state."""
    if "param_groups" in state:
        return None
    return next((key for key, each in state.items() if isinstance(each, dict) and "param_groups" in each), None)


def has_groups(optimizer: Optimizer, saved: list[list[str | None]]) -> bool:
    return [len(group["params"]) for group in optimizer.param_groups] == list(map(len, saved))


def regroup(optimizer: Optimizer, saved: list[list[str | None]], parameters: Mapping[str, nn.Parameter]) -> None:
    """Each group's settings then come with the state that is loaded."""
    if group_names(optimizer, parameters) != saved and all(name in parameters for group in saved for name in group):
        groups = [{"params": [parameters[str(name)] for name in group]} for group in saved]
        optimizer.param_groups[:] = [optimizer.defaults | group for group in groups]


def _pruned(state: Mapping[str, Any]) -> set[str]:
    masked = (key.removesuffix("_mask") for key in state if key.endswith("_mask"))
    return {key for key in masked if f"{key}_orig" in state}


def is_pruned_alike(module: nn.Module, saved: Mapping[str, Any]) -> bool:
    return _pruned(module.state_dict()) == _pruned(saved)


def prune_alike(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """The masks then come with the state that is loaded."""
    ours = _pruned(module.state_dict())
    theirs = _pruned(saved)
    for key in sorted(ours ^ theirs):
        path, _, name = key.rpartition(".")
        layer = module.get_submodule(path)
        if key in theirs:
            prune.identity(layer, name)
        else:
            prune.remove(layer, name)
