"""A distributed experiment runner for PyTorch and Lightning on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.core.config import Config as Config
    from runner.core.config import load as load
    from runner.core.errors import ConfigError as ConfigError
    from runner.core.errors import RunFailed as RunFailed
    from runner.core.errors import RunnerError as RunnerError
    from runner.core.media import Histogram as Histogram
    from runner.core.media import Image as Image
    from runner.core.media import Text as Text
    from runner.core.media import Video as Video
    from runner.core.params import Params as Params
    from runner.core.rundir import RunDir as RunDir
    from runner.core.sweepdir import SweepDir as SweepDir
    from runner.core.user_code import instantiate as instantiate
    from runner.driver.launch import train as train
    from runner.driver.sweep import sweep as sweep
    from runner.worker.export import read_checkpoint as read_checkpoint
    from runner.worker.run import Run as Run
    from runner.worker.stream import Stream as Stream
    from runner.worker.warm_data import cached as cached

# Imported on first use, so that `runner --help` and a config error wait for neither torch nor Ray.
_HOMES = {
    "load": "core.config",
    "train": "driver.launch",
    "sweep": "driver.sweep",
    "instantiate": "core.user_code",
    "cached": "worker.warm_data",
    "read_checkpoint": "worker.export",
    "Config": "core.config",
    "Params": "core.params",
    "Run": "worker.run",
    "Stream": "worker.stream",
    "RunDir": "core.rundir",
    "SweepDir": "core.sweepdir",
    "Image": "core.media",
    "Text": "core.media",
    "Video": "core.media",
    "Histogram": "core.media",
    "RunnerError": "core.errors",
    "ConfigError": "core.errors",
    "RunFailed": "core.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute '{name}'")
    return getattr(importlib.import_module(f"runner.{_HOMES[name]}"), name)
