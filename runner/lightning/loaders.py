"""What Lightning is given in place of the user's loaders."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from runner.checkpoint.state import State
from runner.common.errors import ConfigError
from runner.common.log import say_once, warn
from runner.data import batch_source
from runner.data.source import Source
from runner.data.stream import Stream
from runner.data.training_data import TrainingData
from runner.introspection.accessors import has_state
from runner.lightning import held_out
from runner.lightning.stand_in import StandIn
from runner.training.progress import Progress


class Loaders:
    """Lightning passes each loader through its strategy, which asks here."""

    def __init__(self, data: TrainingData, state: State, progress: Progress) -> None:
        self._data = data
        self._state = state
        self._progress = progress
        self._is_for_training = False
        self._reloads = False

    @contextlib.contextmanager
    def for_training(self, *, reloads: bool) -> Iterator[None]:
        """While Lightning asks for the training loader. `reloads` where each epoch makes its own."""
        self._is_for_training = True
        self._reloads = reloads
        try:
            yield
        finally:
            self._is_for_training = False

    def replace(self, loader: Any) -> Any:
        if self._is_for_training:
            return StandIn(loader, self._adopt(loader))
        return held_out.replace(loader, self._data)

    def _adopt(self, loader: Any) -> int | None:
        """Take in the training loader. Returns an epoch's steps, where they are known."""
        data = self._data
        if not isinstance(loader, DataLoader | Stream):
            raise ConfigError(f"The training data must be one DataLoader, not a {type(loader).__name__}.")
        source = Source.of(loader)
        self._keep_state(source)
        if not self._progress.is_started:
            data.note_set_up_data(loader, outlives_epochs=not self._reloads)
        size = batch_source.batch_size(source, data.settings)
        if size and data.batches is None:
            self._announce(size, source)
        steps = batch_source.expected_steps(source, data.settings, data.group)
        if steps is None and data.cursor.has_first_rules and not source.stated:
            next(iter(loader), None)  # as that release let Lightning do, which may have moved the stream's generators
        return steps

    def _keep_state(self, source: Source) -> None:
        state = self._state
        if source.stateful and not source.iterable and not state.holds(source.dataset):
            state.track("lightning.data", source.dataset)
        samplers = [each for each in source.samplers if has_state(each)]
        if samplers and not self._reloads and not any(map(state.holds, samplers)):
            state.track("lightning.sampler", samplers[0])

    def _announce(self, size: int, source: Source) -> None:
        workers = self._data.group.world_size
        own = f" The loader's batch_size is {source.batch_size}." if source.batch_size else ""
        say_once(f"The global batch is {size}, which is {size / workers:g} per device.{own}")
        if workers > 1 and not self._data.settings.train.batch_size:
            warn(
                f"train.batch_size is not set, so the loader's {size} is the global batch. "
                f"Plain Lightning would use {size * workers}."
            )
