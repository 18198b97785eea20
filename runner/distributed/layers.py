"""Choosing the layers whose weights FSDP gathers together."""

import fnmatch
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from runner.common.errors import ConfigError, nearest
from runner.device.dtensors import is_sharded


class Layers:
    """`train.shard_layers`, and an account of which of its entries have named a layer."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._unmatched = list(patterns)
        self._known: dict[str, None] = {}  # names and classes, for a suggestion

    def of(self, module: nn.Module, prefix: str) -> list[nn.Module]:
        """Inner ones first. A module in which the setting names nothing gets the default."""
        uses = _uses(module)
        named = {}
        for path, layer in module.named_modules(prefix=prefix):
            self._known |= {path: None, type(layer).__name__: None}
            matching = [each for each in self._patterns if _matches(each, path, layer)]
            self._unmatched = [each for each in self._unmatched if each not in matching]
            if matching and _has_whole_parameters(layer):
                named[path] = layer
        if not named:
            return list(_members_of_lists(module, uses))
        for path, layer in named.items():
            if layer is not module:
                _check(path, layer, uses)
        return [layer for layer in reversed(named.values()) if layer is not module]

    def check_all_matched(self) -> None:
        if self._unmatched:
            entry = self._unmatched[0]
            raise ConfigError(
                f"'{entry}' in train.shard_layers is neither the class nor the name of a layer of a kept module."
                f"{nearest(entry, self._known)}"
            )


def is_called(layer: nn.Module) -> bool:
    """A list or a dict of layers never is."""
    return type(layer).forward is not nn.Module.forward


def _matches(pattern: str, path: str, layer: nn.Module) -> bool:
    """A star stands for one part of a name, so `blocks.*` does not name what is inside each block."""
    if pattern == type(layer).__name__:
        return True
    return pattern.count(".") == path.count(".") and fnmatch.fnmatchcase(path, pattern)


def _check(path: str, layer: nn.Module, uses: Counter[nn.Parameter]) -> None:
    if not is_called(layer):
        raise ConfigError(
            f"train.shard_layers names '{path}', a {type(layer).__name__}, which is never called, so nothing would "
            f"gather its weights. Name its members, as in '{path}.*'."
        )
    if _shares_a_weight(layer, uses):
        raise ConfigError(
            f"train.shard_layers names '{path}', which shares a weight with a layer outside it. Leave it out, or name "
            "a layer that holds both."
        )


def _members_of_lists(module: nn.Module, uses: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """Of each outermost list of layers. One that shares a weight stays with its parent."""
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and is_called(child)
        if is_member and _has_whole_parameters(child) and not _shares_a_weight(child, uses):
            yield child
        else:
            yield from _members_of_lists(child, uses)


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(each for _, each in module.named_parameters(remove_duplicate=False))


def _shares_a_weight(layer: nn.Module, uses: Counter[nn.Parameter]) -> bool:
    return any(uses[each] != count for each, count in _uses(layer).items())


def _has_whole_parameters(layer: nn.Module) -> bool:
    parameters = list(layer.parameters())
    return bool(parameters) and not any(map(is_sharded, parameters))
