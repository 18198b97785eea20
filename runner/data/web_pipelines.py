"""Reading a webdataset pipeline so that it repeats itself, on a resume and on every rank.

The library seeds its shuffles from the clock, and refuses several ranks unless it is told to split its shards. The
runner reads a copy in which such stages draw their seeds from `random`, which it has seeded.
"""

import functools
import random
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from runner.common.copies import copy_with
from runner.data import loader_workers, private
from runner.data.private import Stage
from runner.data.source import Source


def repeatable(source: Source, lap: int) -> Any:
    """What to iterate for one lap. Data of any other library is returned as it is."""
    if source.is_older:
        return source.dataset
    return _adapted(source.dataset, _passes(source.loader, lap))


def _passes(loader: DataLoader[Any] | None, lap: int) -> int:
    """How many a plain loop's pipeline would have counted. New processes get a copy that has counted none."""
    starts_afresh = loader is not None and loader.num_workers and not loader.persistent_workers
    return 0 if starts_afresh else lap


def _adapted(stage: Any, passes: int) -> Any:
    match private.web_stage(stage):
        case Stage.PIPELINE:
            return copy_with(stage, pipeline=[_adapted(each, passes) for each in stage.pipeline])
        case Stage.MIX:
            return copy_with(stage, datasets=[_adapted(each, passes) for each in stage.datasets])
        case Stage.LOADER if private.web_stage(stage.dataset):
            return _adapted_loader(stage, passes)
        case Stage.ONE_RANK_ONLY:
            return iter
        case Stage.UNSEEDED_SHUFFLE:
            return functools.partial(_shuffled, stage)
        case Stage.RESAMPLING if not stage.deterministic:
            return functools.partial(_resampled, stage)
        case Stage.RESAMPLING | Stage.COUNTING_SHUFFLE:
            return copy_with(stage, epoch=stage.epoch + passes)
    return stage


def _adapted_loader(loader: DataLoader[Any], lap: int) -> Any:
    dataset = _adapted(loader.dataset, _passes(loader, lap))
    if not loader.num_workers:
        return copy_with(loader, dataset=dataset)
    return _InOurProcesses(Source(loader.dataset, loader, loader.num_workers), dataset)


class _InOurProcesses:
    """A WebLoader's DataLoader, with processes that outlast a signal to the whole command. Calling it starts them."""

    def __init__(self, source: Source, dataset: Any) -> None:
        self._source = source
        self._dataset = dataset

    def __call__(self) -> Iterator[Any]:
        options = {name: getattr(self._source.loader, name) for name in ("batch_size", "drop_last", "collate_fn")}
        return loader_workers.read(self._source, self._dataset, random.getrandbits(63), **options)

    __iter__ = __call__


def _shuffled(stage: Any, samples: Iterator[Any]) -> Iterator[Any]:
    return private.with_seed(stage, random.getrandbits(63))(samples)


def _resampled(shards: Any) -> Iterator[Any]:
    """The library adds the rank and the process to the seed."""
    return iter(copy_with(shards, deterministic=True, seed=random.getrandbits(31)))
