"""The state that `state_dict` leaves out: frozen layers, modes, counters and running metrics."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.worker import serial

_SCALARS = (type(None), bool, int, float, str)
_ABSENT = object()


class Attributes:
    """Tracks the plain attributes of a module's parts, and of other objects, that change during training.

    What has not changed since set-up is left out, so that paths and constants follow the code and the machine.
    """

    def __init__(
        self,
        module: nn.Module,
        others: Callable[[], dict[str, Any]] = dict,
        ignore: Iterable[str] = (),
    ) -> None:
        self.module, self.others = module, others
        self.ignore = {*vars(nn.Module()), *ignore} - {"training"}
        self.initial: dict[str, Any] | None = None

    def mark(self) -> None:
        """Set-up is over."""
        if self.initial is None:
            self.initial = {key: _summary(value) for key, value in self._plain()}

    def state_dict(self) -> dict[str, Any]:
        initial = self.initial or {}
        changed = {key: value for key, value in self._plain() if _summary(value) != initial.get(key, _ABSENT)}
        frozen = [name for name, parameter in self.module.named_parameters() if not parameter.requires_grad]
        return {"changed": changed, "frozen": frozen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.initial is None:
            return
        frozen, owners = set(state["frozen"]), self._owners()
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        unchanged = {key: value for key, value in self.initial.items() if type(value) in _SCALARS}
        for key, value in (unchanged | state["changed"]).items():
            path, _, name = key.rpartition(":")
            if path in owners:
                _assign(owners[path], name, value)

    def _owners(self) -> dict[str, Any]:
        return dict(self.module.named_modules()) | self.others()

    def _plain(self) -> Iterator[tuple[str, Any]]:
        for path, owner in self._owners().items():
            loose = {name: owner._buffers.get(name) for name in getattr(owner, "_non_persistent_buffers_set", ())}
            # torch's own layers keep nothing but caches of their weights in other attributes.
            stock = type(owner).__module__.startswith("torch.")
            for name, value in (getattr(owner, "__dict__", {}) | loose).items():
                if name not in self.ignore and (type(value) in _SCALARS or (not stock and _is_plain(value))):
                    yield f"{path}:{name}", value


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
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(type(key) in _SCALARS and _is_plain(item) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return type(value) in _SCALARS or (type(value) is torch.Tensor and not (value.is_leaf and value.requires_grad))
