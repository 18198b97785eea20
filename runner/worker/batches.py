"""Moving and splitting collated batches, whatever their nesting."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from runner.core.errors import ConfigError
from runner.device.base import Device


def _rebuild(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same kind with each item changed, or else the batch itself."""
    if isinstance(batch, MutableMapping):
        rebuilt = copy.copy(batch)
        rebuilt.update({key: change(item) for key, item in batch.items()})
        return rebuilt
    if isinstance(batch, Mapping):
        return {key: change(item) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        items = map(change, batch)
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, change(getattr(batch, field.name)))
        return record
    return batch


def to_device(batch: Any, device: Device) -> Any:
    if not device.is_gpu:
        return batch
    if isinstance(batch, torch.Tensor):
        return device.upload(batch)
    if callable(getattr(batch, "to", None)):
        return batch.to(device.torch)
    return _rebuild(batch, lambda item: to_device(item, device))


def pinned(batch: Any, device: Device) -> Any:
    """For a trainer that moves the batch itself."""
    if device.is_gpu and isinstance(batch, torch.Tensor):
        return device.pin(batch)
    if device.is_gpu and type(batch) in (list, tuple, dict):  # the user's own classes may not bear being rebuilt
        return _rebuild(batch, lambda item: pinned(item, device))
    return batch


def split(batch: Any, size: int, micro_batch: int | None, stacked: bool) -> list[tuple[Any, int]]:
    """Micro-batches with their sample counts. `stacked` says that torch's default collation made the batch."""
    if micro_batch is None or size <= micro_batch:
        return [(batch, size)]
    starts = range(0, size, micro_batch)
    return [(_cut(batch, slice(at, at + micro_batch), size, stacked), min(micro_batch, size - at)) for at in starts]


def _cut(batch: Any, part: slice, size: int, stacked: bool, depth: int = 0) -> Any:
    if isinstance(batch, torch.Tensor | np.ndarray):
        if batch.ndim and len(batch) != size:
            raise _unsplittable(f"a tensor of shape {tuple(batch.shape)}, not one row for each of its {size} samples")
        return batch[part] if batch.ndim else batch
    if isinstance(batch, list | tuple) and len(batch) == size and not hasattr(batch, "_fields"):
        # It is either the fields of the batch, as [x, y], or one item for each sample, as a list of images.
        could_be_fields = all(_has_rows(item, size) for item in batch)
        if not (could_be_fields and (stacked or depth == 0)):
            return batch[part]
    if isinstance(batch, str | bytes | int | float | None):
        return batch
    rebuilt = _rebuild(batch, lambda item: _cut(item, part, size, stacked, depth + 1))
    if rebuilt is batch and batch != ():
        raise _unsplittable(f"a {type(batch).__name__}")
    return rebuilt


def _has_rows(item: Any, size: int) -> bool:
    if isinstance(item, torch.Tensor | np.ndarray):
        return item.ndim > 0 and len(item) == size
    if isinstance(item, Mapping):
        return all(_has_rows(value, size) for value in item.values())
    return isinstance(item, list | tuple) and (len(item) == size or all(_has_rows(each, size) for each in item))


def _unsplittable(what: str) -> ConfigError:
    return ConfigError(f"train.micro_batch cannot split this batch: it holds {what}.")
