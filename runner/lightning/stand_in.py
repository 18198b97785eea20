"""What Lightning holds in place of a loader that the runner reads."""

from collections.abc import Iterator
from typing import Any


class StandIn:
    """Has the runner's length, and the loader's attributes for hooks that look at them."""

    def __init__(self, loader: Any, length: int | None) -> None:
        self.loader = loader
        self._length = length
        self._is_set_up = False

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the data has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        # Lightning's own batches are replaced by the runner's. From a stream it would take one ahead.
        return iter(self.loader if self._is_set_up else ())

    def end_set_up(self) -> None:
        """From now on, whoever iterates it is the user."""
        self._is_set_up = True

    def __getattr__(self, name: str) -> Any:
        if name in ("loader", "state_dict", "load_state_dict", "sampler", "batch_sampler"):
            raise AttributeError(name)  # the runner keeps the position, and calls set_epoch
        return getattr(self.loader, name)
