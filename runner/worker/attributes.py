"""The state that `state_dict` leaves out: frozen layers, modes, counters, generators and running metrics."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from runner.core.messages import warn
from runner.worker import accessors, restoring, serial

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = (list, tuple, set, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter)
_ABSENT = object()


class Attributes:
    """Tracks the attributes of a module's parts, and of `others`, that change during training.

    Plain data that has not changed since set-up is left out, so that paths and constants follow the code and the
    machine. `managed` are objects that an attribute may hold, but that are saved elsewhere.
    """

    def __init__(
        self,
        module: nn.Module,
        others: Callable[[], dict[str, Any]] = dict,
        managed: Callable[[], Iterable[Any]] = tuple,
        ignore: Iterable[str] = (),
    ) -> None:
        self.module, self.others, self.managed = module, others, managed
        self.ignore = {*vars(nn.Module()), *ignore} - {"training"}
        self.initial: dict[str, Any] | None = None

    def mark(self) -> None:
        """Set-up is over."""
        if self.initial is None:
            self.initial = {key: _summary(value) for key, value in self._attributes() if _is_plain(value)}

    def state_dict(self) -> dict[str, Any]:
        initial = self.initial or {}
        plain = ((key, value) for key, value in self._attributes() if _is_plain(value))
        return {
            "changed": {key: value for key, value in plain if _summary(value) != initial.get(key, _ABSENT)},
            "held": {key: get() for key, (get, _) in self._held().items()},
            "frozen": [name for name, parameter in self.module.named_parameters() if not parameter.requires_grad],
        }

    def load_state_dict(self, state: dict[str, Any], gpu: torch.device | None = None) -> None:
        """`gpu` where the state is from a run on a CPU, so that it says nothing of where its tensors belong."""
        if self.initial is None:
            return
        frozen, owners, held = set(state["frozen"]), self._owners(), self._held()
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        unchanged = {key: value for key, value in self.initial.items() if type(value) in _SCALARS and key not in held}
        for key, value in (unchanged | state["changed"]).items():
            path, _, name = key.rpartition(":")
            if path in owners:
                _assign(owners[path], name, _placed(value, owners[path], name, gpu) if gpu else value)
        for key, value in state["held"].items():
            if key in held:
                get, put = held[key]
                put(restoring.own_copy(value, restoring.Origin(), gpu, get()) if gpu else value)
            else:
                warn(
                    f"'{key.lstrip(':')}' does not exist yet, so it cannot be restored and the resume may not be exact."
                )

    def _owners(self) -> dict[str, Any]:
        return dict(self.module.named_modules()) | self.others()

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for path, owner in self._owners().items():
            loose = {name: owner._buffers.get(name) for name in getattr(owner, "_non_persistent_buffers_set", ())}
            # torch's own layers keep nothing but caches of their weights in other attributes.
            stock = all(
                kind.__module__.startswith("torch.")
                for kind in type(owner).__mro__[:-1]
                if kind.__module__ not in ("abc", "typing")
            )
            for name, value in (getattr(owner, "__dict__", {}) | loose).items():
                if name not in self.ignore and (not stock or type(value) in _SCALARS):
                    yield f"{path}:{name}", value

    def _held(self) -> dict[str, accessors.Accessors]:
        """Generators, and objects with a `state_dict`, such as a callback's average of the network."""
        elsewhere = set(map(id, [*self.module.modules(), *self.managed()]))
        things = ((key, value) for key, value in self._attributes() if id(value) not in elsewhere)
        return {key: pair for key, value in things if not torch.is_tensor(value) and (pair := accessors.of(value))}


def _placed(value: Any, owner: Any, name: str, gpu: torch.device) -> Any:
    """On the GPU if what it replaces is. A torchmetrics object keeps its lists there too, though they start empty."""
    is_metric = hasattr(owner, "compute_on_cpu") and name in owner.metric_state and not owner.compute_on_cpu
    if is_metric or any(each.device == gpu for each in restoring.tensors_in(getattr(owner, name, None))):
        return pytree.tree_map_only(torch.Tensor, lambda each: each.to(gpu), value)
    return value


def _assign(owner: Any, name: str, value: Any) -> None:
    current = vars(owner).get(name)
    if name in getattr(owner, "_buffers", ()):
        owner._buffers[name] = value
    elif isinstance(current, list) and isinstance(value, list):
        current[:] = value  # in place, since others may hold it
    else:
        vars(owner)[name] = value


def _summary(value: Any) -> Any:
    return value if type(value) in _SCALARS else (serial.checksum(value),)


def _is_plain(value: Any) -> bool:
    if type(value) in _SEQUENCES:
        return all(map(_is_plain, value)) and (type(value) is not set or all(type(each) in _SCALARS for each in value))
    if type(value) in _MAPPINGS or (type(value) is collections.defaultdict and serial.has_plain_default(value)):
        return all(type(key) in _SCALARS and _is_plain(item) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return type(value) in _SCALARS or (type(value) is torch.Tensor and not (value.is_leaf and value.requires_grad))
