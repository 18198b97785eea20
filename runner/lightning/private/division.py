"""`validate.divide` in Lightning 2.6's evaluation loop: each rank takes some batches, and then all see every result."""

import contextlib
from collections.abc import Container, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from runner.common.log import warn
from runner.data.loader import Loaded
from runner.distributed import parcels
from runner.introspection.private import MODULE_INTERNALS
from runner.introspection.walk import Part
from runner.lightning.held_out import WholeSet
from runner.lightning.private.mixins import Mixin, mix_in
from runner.training.context import Context
from runner.training.tally import Tally, in_order


def take_over(trainer: Any, *, context: Context, pl: ModuleType) -> None:
    settings = context.settings
    # With virtual workers even one worker adds batch by batch, so that it has the bits of any other count.
    if not settings.validate.divide or not (context.group.world_size > 1 or settings.train.virtual_workers):
        return
    internals = vars(pl.LightningModule()).keys() - MODULE_INTERNALS
    for each in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        mix_in(
            each,
            _DividedLoop,
            context=context,
            pl=pl,
            internals=internals,
            trainers_own=set(vars(trainer)),
            whole=set(),
        )
        mix_in(each._results, _NotedResults)


class _Logged(NamedTuple):
    """One call of `self.log`."""

    key: str
    fx: str
    name: str
    options: dict[str, Any]
    value: Any  # a tensor, or a metric's name in the tally
    batch_size: int


class _DividedLoop(Mixin):
    """Lightning fetches one placeholder for each divided loader, and its step for that goes through the set."""

    context: Context
    pl: ModuleType
    internals: Container[str]  # the attributes that every LightningModule has
    trainers_own: set[str]  # the attributes that the Trainer was built with
    whole: set[int]  # the loaders whose batches have proved not to bear division

    def reset(self) -> None:
        """The sanity check has too few batches to be worth dividing."""
        is_wanted = not self.trainer.sanity_checking
        for loader in self._combined_loader.flattened:
            is_possible = isinstance(loader, WholeSet) and self._is_sequential
            if isinstance(loader, WholeSet):
                loader.is_read_aside = is_wanted and is_possible
            if is_wanted and not is_possible:
                warn(
                    "validate.divide needs loaders that the runner reads itself, one after another, so every worker "
                    "scores the whole set. Wrap any other loader in runner.Stream(loader, batched=True)."
                )
        super().reset()

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        loader = self._combined_loader.flattened[dataloader_idx]
        if not (isinstance(loader, WholeSet) and loader.is_read_aside):
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
            return
        if dataloader_idx not in self.whole and (obstacle := self._divide(loader, dataloader_idx)):
            self.whole.add(dataloader_idx)
            warn(
                f"Every worker scores the whole {self._stage.dataloader_prefix} set in spite of validate.divide, "
                f"because {obstacle}. Leave the scores to self.log and torchmetrics, or set validate.divide=false."
            )
        if dataloader_idx in self.whole:
            data = loader.batches(self.max_batches[dataloader_idx], divide=False)
            with contextlib.closing(data.numbered()) as numbered:
                for place, (_, loaded) in enumerate(numbered):
                    self._score(loaded, place, dataloader_idx)
        self._has_run = True
        self.context.seed("after a divided set", dataloader_idx)  # each rank's last batch was another

    def _score(self, loaded: Loaded, number: int, dataloader_idx: int) -> None:
        self._combined_loader.flattened[dataloader_idx].sizes.append(loaded.size)
        is_last_loader = dataloader_idx == self.num_dataloaders - 1
        self.batch_progress.is_last_batch = is_last_loader and number + 1 == self.max_batches[dataloader_idx]
        super()._evaluation_step(loaded.batch, number, dataloader_idx, None)

    def _divide(self, loader: WholeSet, dataloader_idx: int) -> str | None:
        """Score this rank's batches and take in the others'. Or else leave no trace of them, and say why."""
        results = self._results
        data = loader.batches(self.max_batches[dataloader_idx], divide=True)
        tally = Tally(self.context, self._owners(), self._ignored)
        own: list[tuple[int, _Logged]] = []
        with tally.counting(), results.set_aside(tally), contextlib.closing(data.numbered()) as numbered:
            for number, loaded in numbered:
                with tally.batch(number):
                    self._score(loaded, number, dataloader_idx)
                own += [(number, each) for each in results.noted]
                results.noted.clear()
        if obstacle := tally.join(is_divided=data.divided):
            return obstacle
        ranks = parcels.exchange(self.context.group, "joining logged values", own)
        results.dataloader_idx = dataloader_idx if self.num_dataloaders > 1 else None
        for each in in_order(ranks if data.divided else ranks[:1]):
            value = each.value if torch.is_tensor(each.value) else tally.metrics[each.value]
            results.log_again(each, value, self.trainer.strategy.reduce)
        return None

    def _owners(self) -> list[Part]:
        """The objects whose hooks run for each batch, or that those may write to."""
        trainer = self.trainer
        owners = [trainer.lightning_module, *trainer.callbacks, trainer.datamodule]
        own = [each for each in owners if each is not None and not type(each).__module__.startswith("runner.")]
        kinds = [type(each).__name__ for each in own]
        names = [f"{kind} {at}" if kind in kinds[:at] else kind for at, kind in enumerate(kinds)]
        added = {key: each for key, each in vars(trainer).items() if key not in self.trainers_own and key[0] != "_"}
        parts = [Part(name, each) for name, each in zip(names, own, strict=True)]
        return parts + [Part(f"trainer.{key}", each) for key, each in added.items()]

    def _ignored(self, value: object) -> Container[str]:
        return self.internals if isinstance(value, self.pl.LightningModule) else ()


class _NotedResults(Mixin):
    tally: Tally | None = None  # while a rank scores its own batches
    noted: list[_Logged]
    under_way: tuple[str, str, dict[str, Any]]

    @contextlib.contextmanager
    def set_aside(self, tally: Tally) -> Iterator[None]:
        """What is logged meanwhile is noted, and leaves no trace in the sums."""
        before = dict(self)
        self.clear()
        self.tally = tally
        self.noted = []
        try:
            yield
        finally:
            self.tally = None
            self.clear()
            self.update(before)

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        if self.tally:
            if options.pop("sync_dist_group", None) or options.get("rank_zero_only"):
                self.tally.note_obstacle(f"'{name}' is logged with rank_zero_only or sync_dist_group")
            plain = {key: each for key, each in options.items() if key not in ("sync_dist_fn", "batch_size")}
            self.under_way = fx, name, plain
        super().log(fx, name, value, **options)

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        super().update_metrics(key, value, batch_size)
        if not self.tally:
            return
        if torch.is_tensor(value):
            value = value.detach()
        else:
            value = next((name for name, each in self.tally.metrics.items() if each is value), None)
            if value is None:
                self.tally.note_obstacle(f"the metric of '{self.under_way[1]}' was not there before the batches")
        self.noted.append(_Logged(key, *self.under_way, value, batch_size))

    def log_again(self, logged: _Logged, value: Any, sync: Any) -> None:
        """Lightning's own arithmetic, on each batch's value in turn, gives the bits of a single process."""
        if logged.key in self and not self[logged.key].has_reset:
            self.update_metrics(logged.key, value, logged.batch_size)
        else:
            options = logged.options | {"sync_dist_fn": sync, "batch_size": logged.batch_size}
            super().log(logged.fx, logged.name, value, **options)
