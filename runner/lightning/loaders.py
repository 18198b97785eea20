"""What Lightning is given in place of the user's loaders."""

from collections.abc import Generator, Iterator
from typing import Any

import torch

from runner.core import order
from runner.core.errors import ConfigError
from runner.core.messages import say_once, warn
from runner.worker import feed
from runner.worker.evaluation import Batches
from runner.worker.loop import Loop
from runner.worker.source import Source


def adopt(loader: Any, loop: Loop) -> int | None:
    """Take in the training loader. Returns an epoch's steps, where they are known."""
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise ConfigError(f"The training data must be one DataLoader, not a {type(loader).__name__}.")
    source = Source.of(loader)
    if source.stateful and not source.iterable and not loop.state.holds(source.dataset):
        loop.state.track("lightning.data", source.dataset)
    size, workers = feed.batch_size(source, loop.settings), loop.group.world_size
    if size and loop.feed is None:
        say_once(
            f"The global batch is {size}, which is {size / workers:g} per device. "
            f"The loader's batch_size is {source.batch_size}."
        )
        if workers > 1 and not loop.settings.train.batch_size:
            warn(
                f"train.batch_size is not set, so the loader's {size} is the global batch. "
                f"Plain Lightning would use {size * workers}."
            )
    return feed.expected_steps(source, loop.settings)


def for_evaluation(loader: Any, loop: Loop) -> Any:
    """What Lightning reads in place of a validation or test loader."""
    is_loader = isinstance(loader, torch.utils.data.DataLoader) and loader.batch_sampler is not None
    return WholeSet(loader, loop) if is_loader else loader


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
