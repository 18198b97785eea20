"""Starting from another run's weights, or a file's, by name and shape."""

import fnmatch
import pickle

import safetensors.torch
import torch
from torch import nn

from runner.core import references
from runner.core.errors import ConfigError
from runner.core.messages import say, warn
from runner.core.settings import Init
from runner.core.storage import Store
from runner.worker import checkpoint_files


class WarmStart:
    def __init__(self, init: Init) -> None:
        assert init.source
        self.init, self.label = init, f"init.from={init.source.partition('?')[0]}"
        store, what = references.find(init.source)
        self.weights = _read_file(store, what) if isinstance(what, str) else checkpoint_files.weights(store, what)
        if init.into:
            self.weights = {f"{init.into}.{key}": value for key, value in self.weights.items()}
        self.loaded: list[str] = []
        self.skipped: dict[str, str] = {}
        self.used: set[str] = set()

    def apply(self, module: nn.Module, prefix: str) -> None:
        # A file of one module's weights has no kept name in its keys.
        own = {key: value for key, value in module.state_dict().items() if isinstance(value, torch.Tensor)}
        their_prefix = prefix if any(prefix + key in self.weights for key in own) else ""
        chosen = {}
        for key, tensor in own.items():
            name, theirs = prefix + key, self.weights.get(their_prefix + key)
            self.used.add(their_prefix + key)
            if any(_matches(name, pattern) for pattern in self.init.skip):
                self.skipped[name] = "init.skip"
            elif self.init.into and not _matches(name, self.init.into):
                continue
            elif theirs is None:
                self.skipped[name] = "not in the source"
            elif not nn.parameter.is_lazy(tensor) and theirs.shape != tensor.shape:
                self.skipped[name] = f"shape {tuple(theirs.shape)} there, {tuple(tensor.shape)} here"
            else:
                chosen[key] = theirs
                self.loaded.append(name)
        module.load_state_dict(chosen, strict=False)

    def finish(self) -> None:
        unused = [name for name in self.weights if name not in self.used]
        lines = [f"  skipped {name}: {reason}" for name, reason in self.skipped.items()]
        lines += [f"  unused {name}" for name in unused]
        report = "".join(f"\n{line}" for line in lines[:40]) + f"\n  and {len(lines) - 40} more" * (len(lines) > 40)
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


def _read_file(folder: Store, name: str) -> dict[str, torch.Tensor]:
    try:
        with folder.reader(name) as file:
            if name.endswith(".safetensors"):
                return safetensors.torch.load(file.read())
            content = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, safetensors.SafetensorError) as error:
        cause = (
            "it is damaged, or holds objects that the safe loader refuses"
            if isinstance(error, pickle.UnpicklingError)
            else error
        )
        raise ConfigError(f"init.from cannot read weights from {folder.child(name).label}: {cause}.") from None
    return _tensors(content.get("state_dict", content) if isinstance(content, dict) else {})


def _tensors(tree: dict[str, object], prefix: str = "") -> dict[str, torch.Tensor]:
    found = {}
    for key, value in tree.items():
        if isinstance(value, torch.Tensor):
            found[f"{prefix}{key}"] = value
        elif isinstance(value, dict):
            found |= _tensors(value, f"{prefix}{key}.")
    return found
