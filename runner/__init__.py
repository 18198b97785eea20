"""A distributed experiment runner for PyTorch and Lightning on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.checkpoint.export import read_checkpoint as read_checkpoint
    from runner.common.errors import ConfigError as ConfigError
    from runner.common.errors import RunFailed as RunFailed
    from runner.common.errors import RunnerError as RunnerError
    from runner.config.config import Config as Config
    from runner.config.instantiate import instantiate as instantiate
    from runner.config.params import Params as Params
    from runner.config.sources import load as load
    from runner.data.cache import cached as cached
    from runner.data.shards import Shards as Shards
    from runner.data.stream import Stream as Stream
    from runner.driver.train import train as train
    from runner.records.media import Histogram as Histogram
    from runner.records.media import Image as Image
    from runner.records.media import Text as Text
    from runner.records.media import Video as Video
    from runner.records.run import RunDir as RunDir
    from runner.records.sweep import SweepDir as SweepDir
    from runner.sweeps.driver import sweep as sweep
    from runner.sweeps.tuner.trainable import trainable as trainable
    from runner.training.run import Run as Run

# Imported on first use, so that `runner --help` and a config error wait for neither torch nor Ray.
_HOMES = {
    "load": "config.sources",
    "train": "driver.train",
    "sweep": "sweeps.driver",
    "trainable": "sweeps.tuner.trainable",
    "instantiate": "config.instantiate",
    "cached": "data.cache",
    "read_checkpoint": "checkpoint.export",
    "Config": "config.config",
    "Params": "config.params",
    "Run": "training.run",
    "Shards": "data.shards",
    "Stream": "data.stream",
    "RunDir": "records.run",
    "SweepDir": "records.sweep",
    "Image": "records.media",
    "Text": "records.media",
    "Video": "records.media",
    "Histogram": "records.media",
    "RunnerError": "common.errors",
    "ConfigError": "common.errors",
    "RunFailed": "common.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute '{name}'")
    return getattr(importlib.import_module(f"runner.{_HOMES[name]}"), name)
