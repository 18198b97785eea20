"""Everything that the user has named as state, and its restoration."""

import copy
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.core.errors import ConfigError
from runner.core.messages import warn
from runner.worker import serial
from runner.worker.attributes import Attributes
from runner.worker.checkpoint_files import WEIGHT_KINDS, Item
from runner.worker.warm_start import WarmStart

_WRAPPERS = {"DistributedDataParallel": "module", "Parallel": "module", "OptimizedModule": "_orig_mod"}


@dataclass
class Kept:
    target: Any
    get: Callable[[], Any]
    put: Callable[[Any], object]
    kind: str = "other"


class State:
    def __init__(self, device: torch.device, saved: dict[str, Item], warm_start: WarmStart | None) -> None:
        self.device, self.warm_start = device, warm_start
        self.kept: dict[str, Kept] = {}
        self.saved = saved  # a checkpoint's items, until the run has caught up with it
        self._resuming = bool(saved)
        self._training = False

    @property
    def modules(self) -> dict[str, nn.Module]:
        return {name: kept.target for name, kept in self.kept.items() if isinstance(kept.target, nn.Module)}

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {name: kept.target for name, kept in self.kept.items() if isinstance(kept.target, torch.optim.Optimizer)}

    def holds(self, target: Any) -> bool:
        return any(kept.target is target for kept in self.kept.values())

    def keep(self, named: dict[str, Any]) -> None:
        # Modules first: an optimizer's state follows its parameters to their device.
        for name, target in sorted(named.items(), key=lambda item: not isinstance(item[1], nn.Module)):
            if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
                raise ConfigError(
                    f"run.keep cannot use the name '{name}': use letters, digits and _, starting with a letter."
                )
            while isinstance(target, nn.Module) and type(target).__name__ in _WRAPPERS:
                target = getattr(target, _WRAPPERS[type(target).__name__])
            if name in self.kept and self.kept[name].target is not target and not self._training:
                raise ConfigError(f"run.keep was given two different things under the name '{name}'.")
            if isinstance(target, nn.Module):
                self.add_module(
                    name,
                    Kept(target, target.state_dict, target.load_state_dict, "module"),
                    Attributes(target),
                )
            else:
                kind = "optimizer" if isinstance(target, torch.optim.Optimizer) else "other"
                self.add(name, Kept(target, *_accessors(name, target), kind))
            if isinstance(target, torch.optim.Optimizer) and target.state:
                target.load_state_dict(target.state_dict())
        # Building a scheduler sets its optimizer's rate to the first one.
        for name in self.optimizers.keys() & self.saved.keys() - named.keys() if not self._training else ():
            self._restore(name, self.saved[name])

    def add_module(self, name: str, kept: Kept, attributes: Attributes) -> None:
        kept.target.to(self.device)
        if self.warm_start:
            self.warm_start.apply(kept.target, "" if kept.kind == "lightning" else f"{name}.")
        self.add(name, kept)
        if self._training:
            attributes.mark()
        self.add(f"{name}.attributes", Kept(attributes, attributes.state_dict, attributes.load_state_dict))

    def add(self, name: str, kept: Kept) -> None:
        self.kept[name] = kept
        if name in self.saved:
            self._restore(name, self.saved[name] if self._resuming else self.saved.pop(name))
        elif self._resuming and "." not in name and not self._training:
            warn(f"The checkpoint has no '{name}', so it starts afresh.")

    def end_set_up(self) -> None:
        self._training = True
        for kept in self.kept.values():
            if isinstance(kept.target, Attributes):
                kept.target.mark()
        if self.warm_start:
            self.warm_start.finish()
            self.warm_start = None

    def check_storable(self) -> None:
        """Better now than at the first save."""
        for name, kept in self.kept.items():
            if kept.kind not in WEIGHT_KINDS:
                serial.encode(kept.get(), name)

    def reload(self, items: dict[str, Item] | None = None) -> None:
        """Undo whatever set-up, or code that ran again, has done to state since it was restored."""
        items = self.saved if items is None else items
        for name in self.kept:
            if name in items:
                self._restore(name, items[name])

    def catch_up(self) -> None:
        """Hold on only to what nothing has claimed yet, for a later `keep` and for later checkpoints."""
        self._resuming = False
        self.saved = {name: item for name, item in self.saved.items() if name not in self.kept}
        if unclaimed := [name for name in self.saved if "." not in name]:
            warn(f"The checkpoint holds {', '.join(map(repr, unclaimed))}, which this run has not kept.")

    def snapshot(self) -> dict[str, Item]:
        items = dict(self.saved)
        for name, kept in self.kept.items():
            parameters = kept.target.named_parameters(remove_duplicate=False) if kept.kind in WEIGHT_KINDS else ()
            prefix = ("state_dict",) if kept.kind == "lightning" else ()
            items[name] = Item(kept.kind, kept.get(), {(*prefix, key) for key, _ in parameters})
        return items

    def _restore(self, name: str, item: Item) -> None:
        # A module copies what it loads. Anything else may keep the tensors, and then change them.
        state = item.state if item.kind in WEIGHT_KINDS else copy.deepcopy(item.state)
        try:
            self.kept[name].put(state)
        except (RuntimeError, ValueError, KeyError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ConfigError(f"'{name}' no longer fits its checkpoint. Has its code changed?\n{error}") from None


def _accessors(name: str, target: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
        return target.state_dict, target.load_state_dict
    if isinstance(target, torch.Generator | np.random.RandomState):
        return target.get_state, target.set_state
    if isinstance(target, np.random.Generator):
        return lambda: target.bit_generator.state, lambda state: setattr(target.bit_generator, "state", state)
    if isinstance(target, random.Random):
        return target.getstate, target.setstate
    if isinstance(target, torch.Tensor):
        return target.detach, lambda state: target.detach().copy_(state)
    raise ConfigError(
        f"run.keep cannot keep '{name}', a {type(target).__name__}. "
        "It takes anything with state_dict and load_state_dict, a random generator or a tensor."
    )
