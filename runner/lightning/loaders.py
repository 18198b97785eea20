"""What Lightning is given in place of the user's loaders."""

from collections.abc import Generator, Iterator
from typing import Any

from runner.core import order
from runner.worker.evaluation import Batches
from runner.worker.loop import Loop
from runner.worker.source import Source


class StandIn:
    """Has the runner's length, and the loader's attributes for hooks that look at them."""

    def __init__(self, loader: Any, length: int | None) -> None:
        self.loader, self._length = loader, length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the data has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        # A generator, because Lightning makes an iterator that it never uses.
        yield from self.loader

    def __getattr__(self, name: str) -> Any:
        if name in ("loader", "state_dict", "load_state_dict", "sampler", "batch_sampler"):
            raise AttributeError(name)  # the runner keeps the position, and calls set_epoch
        return getattr(self.loader, name)


class WholeSet(StandIn):
    """Every sample of a validation or test loader, with the same randomness each time."""

    def __init__(self, loader: Any, loop: Loop) -> None:
        source = Source.of(loader)
        size = loop.settings.validate.batch_size or source.batch_size or 1
        self._batches = Batches(source, size, order.derive(loop.settings.seed, "evaluation"), loop.group, divide=False)
        self._open: list[Generator[Any, None, None]] = []
        super().__init__(loader, None if self._batches.plan is None else len(self._batches.plan))

    def __iter__(self) -> Iterator[Any]:
        self._open.append(batches := iter(self._batches))
        return (loaded.batch for loaded in batches)

    def close(self) -> None:
        """Lightning stops at the length, so it never runs an iterator to its end."""
        while self._open:
            self._open.pop().close()
