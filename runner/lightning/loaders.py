"""What Lightning is given in place of the user's loaders."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from runner.checkpoint.state import State
from runner.common.errors import ConfigError
from runner.common.log import say_once, warn
from runner.data import batch_source, private, several
from runner.data.shards import Shards
from runner.data.source import Source
from runner.data.stream import Stream
from runner.data.training_data import TrainingData
from runner.introspection.accessors import has_state
from runner.lightning import accumulation, held_out, sizes
from runner.lightning.stand_in import StandIn
from runner.training.progress import Progress


class Loaders:
    """Lightning passes each loader through its strategy, which asks here."""

    def __init__(self, data: TrainingData, state: State, progress: Progress) -> None:
        self._data = data
        self._state = state
        self._progress = progress
        self._accumulation = data.config.foreign.accumulation(data.config.params)
        self._is_limited = data.config.foreign.limits_epochs(data.config.params)
        self._is_for_training = False
        self._reloads = False
        self._sources: list[Source] | None = None  # of the training loaders, where there are several
        self.training: Any = None  # the user's loader, or `Several`

    @contextlib.contextmanager
    def for_training(self, *, reloads: bool) -> Iterator[None]:
        """While Lightning asks for the training loader. `reloads` where each epoch makes its own."""
        self._is_for_training = True
        self._reloads = reloads
        try:
            yield
        finally:
            self._is_for_training = False

    def expect(self, *, several: bool) -> None:
        if several and self._accumulation > 1:
            raise accumulation.refusal(self._accumulation, "several training loaders")
        if several and self._is_limited:
            sizes.tell_of_limit(self._data)
        self._sources = [] if several else None

    def replace(self, loader: Any) -> Any:
        if not self._is_for_training:
            return held_out.replace(loader, self._data)
        if isinstance(loader, StandIn):  # a CombinedLoader that is asked for again still holds ours
            loader = loader.loader
        if not (isinstance(loader, DataLoader | Stream | Shards) or private.is_batched_pipeline(loader)):
            raise ConfigError(
                f"The training data must be a DataLoader, or several of them, not a {type(loader).__name__}. "
                "Put it in one, or wrap it in runner.Stream."
            )
        steps = self._adopt(loader) if self._sources is None else self._adopt_one_of_several(loader, self._sources)
        return StandIn(loader, steps, self._data)

    def combine(self, stand_ins: list[StandIn], mode: Any, nesting: Any) -> None:
        """Lightning has set up these training loaders. `mode` is a CombinedLoader's, and `nesting` a pytree's spec."""
        for each in stand_ins:
            each.end_set_up()
        if mode == "sequential":
            raise ConfigError(
                "Lightning does not train on a CombinedLoader in the mode 'sequential'. Use min_size, max_size_cycle "
                "or max_size, or join the data sets with ConcatDataset."
            )
        if self._sources is None:
            self.training = stand_ins[0].loader
        else:
            loaders = [each.loader for each in stand_ins]
            self.training = several.Several(loaders, mode, nesting.unflatten, nesting.flatten_up_to)
            self._announce_several(self._sources)
        if not self._progress.is_started:
            self._data.note_set_up_data(self.training, outlives_epochs=not self._reloads)

    def _adopt(self, loader: Any) -> int | None:
        """Take in the training loader. Returns an epoch's steps, where they are known."""
        data = self._data
        source = Source.of(loader, is_older=data.cursor.has_older_loaders)
        self._keep_state(source, "lightning")
        if self._accumulation > 1:
            data.resize(*accumulation.sizes(source, data.config.train, self._accumulation))
        # A loader that each epoch makes anew may change its size on purpose.
        is_kept = not self._reloads and sizes.keep_global_batch(data, source, self._accumulation)
        if self._accumulation > 1:
            accumulation.tell_of_last_step(source, data.settings.train)
        if self._is_limited:
            sizes.limit_epoch(data, source)
        size = batch_source.batch_size(source, data.settings)
        if size and data.batches is None and not is_kept:
            self._announce(size, source)
        steps = batch_source.expected_steps(source, data.settings, data.group)
        if steps is None and data.cursor.has_first_rules and not source.stated:
            next(iter(loader), None)  # as that release let Lightning do, which may have moved the stream's generators
        return steps

    def _adopt_one_of_several(self, loader: Any, earlier: list[Source]) -> int | None:
        data = self._data
        source = Source.of(loader)
        settings = several.settings_of(source, len(earlier), data.settings, data.group)
        self._keep_state(source, f"lightning.{len(earlier)}")
        earlier.append(source)
        return data.settings.train.epoch_steps or batch_source.expected_steps(source, settings, data.group)

    def _keep_state(self, source: Source, name: str) -> None:
        state = self._state
        if source.stateful and not source.iterable and not state.holds(source.dataset):
            state.track(f"{name}.data", source.dataset)
        samplers = [each for each in source.samplers if has_state(each)]
        if samplers and not self._reloads and not any(map(state.holds, samplers)):
            state.track(f"{name}.sampler", samplers[0])

    def _announce_several(self, sources: list[Source]) -> None:
        workers = self._data.group.world_size
        listed = ", ".join(str(each.batch_size or "its own") for each in sources)
        plain = f" Plain Lightning would give each of the {workers} devices that many." if workers > 1 else ""
        say_once(f"Each training loader's batch is a global batch: {listed}.{plain}")

    def _announce(self, size: int, source: Source) -> None:
        workers = self._data.group.world_size
        own = f" The loader's batch_size is {source.batch_size}." if source.batch_size else ""
        say_once(f"The global batch is {size}, which is {size / workers:g} per device.{own}")
        if workers > 1 and not self._data.config.train.batch_size:
            origin = (
                f"the loader's {size}" if self._accumulation == 1 else f"{size}, from the loader and the accumulation,"
            )
            warn(
                f"train.batch_size is not set, so {origin} is the global batch. "
                f"Plain Lightning would use {size * workers}. "
                f"For that, set train.batch_size={size * workers} in a new run."
            )
