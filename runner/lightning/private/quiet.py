"""Silencing Lightning's banners, and its advice, which is known by its words."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from types import ModuleType

# Advice about what the runner has taken over.
_MOOT = (
    ".*(sync_dist=True|does not have many workers|smaller than the logging interval|GPU available but not "
    "used|LeafSpec|no `val_dataloader`|using the device under current context|`srun` command is available"
    "|`IterableDataset` has `__len__` defined)"
)


@contextlib.contextmanager
def quiet(pl: ModuleType) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in (pl.__name__, "lightning_fabric", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _MOOT)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
