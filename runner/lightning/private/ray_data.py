"""Getting a Ray data set past Lightning, which refuses a loader that cannot be iterated."""

import functools
from collections.abc import Callable
from typing import Any

from runner.data.stream import Stream
from runner.lifecycle.pipelines import is_ray_dataset


def accept_ray_data(trainer: Any) -> None:
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        source = loop._data_source
        source.dataloader = functools.partial(_requested, source.dataloader)


def _requested(request: Callable[[], Any]) -> Any:
    loaders = request()
    if type(loaders) in (list, tuple) and any(map(is_ray_dataset, loaders)):
        return list(map(_as_stream, loaders))
    if isinstance(loaders, dict) and any(map(is_ray_dataset, loaders.values())):
        return {name: _as_stream(loader) for name, loader in loaders.items()}
    return _as_stream(loaders)


def _as_stream(loader: Any) -> Any:
    return Stream(loader) if is_ray_dataset(loader) else loader
