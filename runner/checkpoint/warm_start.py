"""Starting from another run's weights, or a file's, by name and shape."""

import contextlib
import fnmatch
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from runner.checkpoint import unread
from runner.checkpoint.private import objects
from runner.common.errors import ConfigError
from runner.common.log import say, warn
from runner.common.nested import dotted, leaves
from runner.config.schema import Init
from runner.device import dtensors
from runner.records import references

_MOST_LINES = 40  # of the report


class WarmStart:
    """The weights that `init.from` names, and an account of which of them were loaded."""

    def __init__(self, init: Init) -> None:
        assert init.source
        self.init = init
        self.label = f"init.from={init.source.partition('?')[0]}"  # a URL's query may hold a secret
        store, what = references.find(init.source)
        self._file: dict[str, Any] | None = None
        if isinstance(what, str):
            self._file = unread.in_file(store, what)
            self.weights = {dotted(key): each for key, each in leaves(self._file) if isinstance(each, torch.Tensor)}
        else:
            self.weights = unread.weights(store, what)
        if init.into:
            self.weights = {f"{init.into}.{key}": value for key, value in self.weights.items()}
        self.loaded: list[str] = []
        self.skipped: dict[str, str] = {}
        self.used: set[str] = set()

    def apply(self, module: nn.Module, prefix: str, *, in_parts: bool) -> list[torch.Tensor]:
        """Through `load_state_dict`, whose hooks may rename what the source has. Returns the tensors that it filled.

        `in_parts` reads one layer's tensors at a time.
        """
        state = module.state_dict(keep_vars=True)
        own = {key: each for key, each in state.items() if isinstance(each, torch.Tensor)}
        their_prefix = self._their_prefix(own, prefix)
        theirs = {key.removeprefix(their_prefix): v for key, v in self.weights.items() if key.startswith(their_prefix)}
        taken = {key: self._takes(prefix + key, own[key], theirs[key]) for key in own if key in theirs}
        filled = []

        def screen(layer: nn.Module, given: dict[str, Any], path: str, *_: object) -> None:
            """After the layer's other hooks, when each tensor has the name that it will be loaded under."""
            for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
                key = path + name
                # BatchNorm's hook makes up for a missing count with the layer's own.
                if key in own and key not in taken and torch.is_tensor(given.get(key)) and given[key] is not tensor:
                    taken[key] = self._takes(prefix + key, tensor, given[key])
                if not taken.get(key, True):
                    given.pop(key, None)
                elif torch.is_tensor(given.get(key)) and given[key] is not tensor:
                    given[key] = dtensors.split_like(tensor, unread.read(given[key]))
                    filled.append(tensor)

        with contextlib.ExitStack() as hooks:
            for layer in module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_load_state_dict_pre_hook(screen))
            offered = OrderedDict((key, each) for key, each in theirs.items() if taken.get(key, True))
            if not in_parts:
                offered.update({key: unread.read(each) for key, each in offered.items()})
            # A file has the layers' versions for its own names only.
            is_whole_file = self._file is not None and theirs.keys() == self._file.keys()
            objects.copy_layer_versions(self._file if is_whole_file else state, offered)
            result = module.load_state_dict(offered, strict=False)
        unexpected = set(getattr(result, "unexpected_keys", theirs))
        self.used |= {their_prefix + key for key in theirs if key in own or key not in unexpected}
        for key in own:
            if key not in taken:
                self._takes(prefix + key, own[key], None)
        return filled

    def fill(self, parameter: nn.Parameter, name: str) -> None:
        """A kept Parameter. A source that lacks it still matches exactly, since many hold only a network."""
        if name in self.weights:
            self.used.add(name)
            if self._takes(name, parameter, self.weights[name]):
                parameter.detach().copy_(unread.read(self.weights[name]))

    def _their_prefix(self, own: Iterable[str], prefix: str) -> str:
        """A file of one module's weights has no kept name in its keys."""
        if any(prefix + key in self.weights for key in own):
            return prefix
        is_renamed = not any(key in self.weights for key in own) and any(key.startswith(prefix) for key in self.weights)
        return prefix if is_renamed else ""

    def _takes(self, name: str, ours: torch.Tensor, theirs: torch.Tensor | None) -> bool:
        """Decides about one tensor, and notes it for the report."""
        if any(_matches(name, pattern) for pattern in self.init.skip):
            self.skipped[name] = "init.skip"
        elif self.init.into and not _matches(name, self.init.into):
            return False
        elif theirs is None:
            self.skipped[name] = "not in the source"
        elif not nn.parameter.is_lazy(ours) and theirs.shape != ours.shape:
            self.skipped[name] = f"shape {tuple(theirs.shape)} there, {tuple(ours.shape)} here"
        else:
            self.loaded.append(name)
        return name not in self.skipped

    def finish(self) -> None:
        unused = [name for name in self.weights if name not in self.used]
        lines = [f"  skipped {name}: {reason}" for name, reason in self.skipped.items()]
        lines += [f"  unused {name}" for name in unused]
        if len(lines) > _MOST_LINES:
            lines = [*lines[:_MOST_LINES], f"  and {len(lines) - _MOST_LINES} more"]
        report = "".join(f"\n{line}" for line in lines)
        if not self.loaded:
            raise ConfigError(f"{self.label} has no tensor whose name and shape match a kept module's.{report}")
        if self.init.match == "exact" and (unused or set(self.skipped.values()) - {"init.skip"}):
            raise ConfigError(
                f"{self.label} does not match exactly. Set init.match=shape, or add to init.skip.{report}"
            )
        for pattern in self.init.skip:
            if not any(_matches(name, pattern) for name in self.skipped):
                warn(f"The init.skip pattern '{pattern}' matches no tensor. Names look like '{self.loaded[0]}'.")
        say(f"Warm start from {self.label}: loaded {len(self.loaded)} tensors, skipped {len(self.skipped)}.{report}")


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")
