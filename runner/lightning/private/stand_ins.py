"""Standing between a LightningModule's step and its Trainer, in Lightning 2.6."""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


class StandIns:
    """Every property and method of a module that reaches the Trainer does so through its `_trainer`."""

    def __init__(self, pl: ModuleType, module: Any, trainer: object, log: Callable[..., None]) -> None:
        owners = [each for each in module.modules() if isinstance(each, pl.LightningModule) and each._trainer]
        self._places: list[tuple[dict[str, Any], str]] = [(vars(each), "_trainer") for each in owners]
        self._places.append((vars(module), "log"))
        self._waiting: list[object] = [*(trainer for _ in owners), log]

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Puts the stand-ins in place. Inside that, it puts the real ones back."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for at, (attributes, name) in enumerate(self._places):
            coming, self._waiting[at] = self._waiting[at], attributes.get(name)
            if coming is None:
                del attributes[name]
            else:
                attributes[name] = coming
