"""Sizes of a step and of an epoch that can be settled only once Lightning has made the training loader."""

from dataclasses import replace
from typing import Any

from runner.common.log import say_once
from runner.data import batch_source
from runner.data.source import Source
from runner.data.training_data import TrainingData


def keep_global_batch(data: TrainingData, source: Source, accumulation: int) -> bool:
    """Many a DataModule divides its batch size by `trainer.world_size`. True where the run's own size stays."""
    if data.config.train.batch_size or not source.batch_size:
        return False
    size, workers = source.batch_size, data.group.world_size
    first_size, first_workers = data.cursor.loader_size or (size, workers)
    rounding = max(workers, first_workers)
    is_divided = workers != first_workers and abs(size * workers - first_size * first_workers) < rounding
    # A fork's or an exploit's own params may have set that size, to make up for other workers.
    may_be_meant = (data.options.parent or data.options.inherited) and workers != data.options.resumed_workers
    if size == first_size or not is_divided or may_be_meant:
        data.cursor.loader_size = [size, workers]
        return False
    _set(data, batch_size=first_size * accumulation)
    say_once(
        f"The loader's batch_size has changed with the number of workers, from {first_size} to {size}. "
        f"The run keeps its global batch of {first_size * accumulation}."
    )
    return True


def limit_epoch(data: TrainingData, source: Source) -> None:
    """`limit_train_batches` only ever shortens an epoch, where `train.epoch_steps` would read the data again."""
    limit = data.config.train.epoch_steps
    _set(data, epoch_steps=None)
    steps = batch_source.expected_steps(source, data.settings, data.group)
    if steps is None:
        tell_of_limit(data)
    if limit and (steps is None or steps > limit):
        _set(data, epoch_steps=limit)


def tell_of_limit(data: TrainingData) -> None:
    say_once(
        f"Each epoch has {data.config.train.epoch_steps} steps, even if the data ends sooner. "
        "If it does, set params.trainer.limit_train_batches=null in a new run."
    )


def _set(data: TrainingData, **values: Any) -> None:
    data.settings = replace(data.settings, train=replace(data.settings.train, **values))
