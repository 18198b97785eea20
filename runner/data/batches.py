"""Moving, counting and splitting collated batches, whatever their nesting.

torch's pytree is of no use here: it takes a dataclass, or a mapping of the user's own class, for a single value.
"""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.device.base import Device

# Of the lists that could be either, by depth and type: whether they hold one item for each sample, or fields.
Layout = dict[tuple[int, str], bool]
_MOST_FIELDS = 4  # where nothing else tells, a longer list is taken to hold samples
_NO_SPLIT = "train.micro_batch cannot split this batch"


def rebuild(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same kind with each item changed, or else the batch itself."""
    if isinstance(batch, MutableMapping):
        rebuilt = copy.copy(batch)
        rebuilt.update({key: change(item) for key, item in batch.items()})
        return rebuilt
    if isinstance(batch, Mapping):
        return {key: change(item) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        changed = map(change, batch)
        return type(batch)(*changed) if hasattr(batch, "_fields") else type(batch)(changed)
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
    return rebuild(batch, lambda item: to_device(item, device))


def pinned(batch: Any, device: Device) -> Any:
    """For a trainer that moves the batch itself."""
    if device.is_gpu and isinstance(batch, torch.Tensor):
        return device.pin(batch)
    if device.is_gpu and type(batch) in (list, tuple, dict):  # the user's own classes may not bear being rebuilt
        return rebuild(batch, lambda item: pinned(item, device))
    return batch


def split(
    batch: Any, size: int, micro_batch: int | None, stacked: bool, layout: Layout | None = None
) -> list[tuple[Any, int]]:
    """Micro-batches with their sample counts. `stacked` says that torch's default collation made the batch."""
    if micro_batch is None or size <= micro_batch:
        return [(batch, size)]
    if isinstance(layout, OfSeveral):
        return layout.split(batch, size, micro_batch)
    cutter = Cutter(size, stacked, layout or {}, _NO_SPLIT)
    pieces = []
    for start in range(0, size, micro_batch):
        piece = cutter.cut(batch, slice(start, start + micro_batch))
        pieces.append((piece, min(micro_batch, size - start)))
    return pieces


def rows(batch: Any, part: slice, size: int) -> Any:
    """One rank's or one slice's part of a ready batch."""
    if part.stop - part.start == size:
        return batch
    refusal = "This ready batch cannot be divided among the workers, as one of runner.Stream(per_rank=True) need not be"
    return Cutter(size, False, {}, refusal).cut(batch, part)


@dataclasses.dataclass
class Cutter:
    """Takes some of the samples out of a batch of `size`. `refusal` begins the error for one that cannot be cut."""

    size: int
    stacked: bool
    layout: Layout
    refusal: str

    def cut(self, batch: Any, part: slice, depth: int = 0) -> Any:
        if isinstance(batch, torch.Tensor | np.ndarray):
            if batch.ndim and len(batch) != self.size:
                raise ConfigError(
                    f"{self.refusal}: it holds a tensor of shape {tuple(batch.shape)}, not one row for each of its "
                    f"{self.size} samples."
                )
            return batch[part] if batch.ndim else batch
        if self.holds_samples(batch, depth):
            return batch[part]
        if isinstance(batch, str | bytes | int | float | None):
            return batch
        rebuilt = rebuild(batch, lambda item: self.cut(item, part, depth + 1))
        if rebuilt is batch and batch != ():
            raise ConfigError(f"{self.refusal}: it holds a {type(batch).__name__}.")
        return rebuilt

    def holds_samples(self, value: Any, depth: int) -> bool:
        """A list has either one item for each sample, as a list of images, or the fields of the batch, as [x, y]."""
        if not _is_list_of(value, self.size):
            return False
        if not _could_be_fields(value, self.size):
            return True
        guess = not self.stacked and (depth > 0 or self.size > _MOST_FIELDS)
        return self.layout.get((depth, type(value).__name__), guess)


class Piece(NamedTuple):
    """One loader's batch among those of several."""

    size: int
    stacked: bool
    layout: Layout | None


@dataclasses.dataclass
class OfSeveral(Layout):
    """The layout of a batch that holds one of each loader, or None for a loader that has run out."""

    pieces: list[Piece | None]
    pack: Callable[[list[Any]], Any]
    unpack: Callable[[Any], list[Any]]

    def split(self, batch: Any, size: int, micro_batch: int) -> list[tuple[Any, int]]:
        """`size` is the first loader's. A pass has one weight, so it must hold the same fraction of each."""
        if any(each.size * micro_batch % size for each in self.pieces if each):
            warn(
                "train.micro_batch cannot cut every loader's batch in the proportions of the first one's, so such a "
                "step is made in one pass. Choose batch sizes that divide alike, and give each loader drop_last=True."
            )
            return [(batch, size)]
        try:
            pairs = list(zip(self.unpack(batch), self.pieces, strict=True))
        except ValueError:
            raise ConfigError(f"{_NO_SPLIT}: a hook has changed how it holds the loaders' batches.") from None
        passes = []
        for start in range(0, size, micro_batch):
            stop = min(start + micro_batch, size)
            parts = [_fraction(own, piece, start, stop, size) if piece else own for own, piece in pairs]
            passes.append((self.pack(parts), stop - start))
        return passes


def _fraction(batch: Any, piece: Piece, start: int, stop: int, whole: int) -> Any:
    cutter = Cutter(piece.size, piece.stacked, piece.layout or {}, _NO_SPLIT)
    return cutter.cut(batch, slice(piece.size * start // whole, piece.size * stop // whole))


def layout(batch: Any, samples: list[Any], collate: Callable[[list[Any]], Any]) -> Layout:
    """A list of samples gets shorter when there is one sample fewer to collate. A list of fields does not."""
    size = len(samples)
    if size < 2 or not any(_doubtful_lists(batch, batch, size)):
        return {}
    try:
        smaller = collate(samples[:-1])
    except Exception:  # it may need pairs, or have used the samples up
        return {}
    return {place: len(other) < size for place, other in _doubtful_lists(batch, smaller, size)}


def _doubtful_lists(batch: Any, twin: Any, size: int, depth: int = 0) -> Iterator[tuple[tuple[int, str], Any]]:
    """The place of each, and what `twin` has there."""
    if _is_list_of(batch, size):
        if not _could_be_fields(batch, size) or not isinstance(twin, list | tuple):
            return
        yield (depth, type(batch).__name__), twin
    ours = items(batch)
    theirs = items(twin)
    if len(ours) == len(theirs):
        for item, other in zip(ours, theirs, strict=True):
            yield from _doubtful_lists(item, other, size, depth + 1)


def count(batch: Any) -> int:
    """The samples in a ready batch: the number of rows that most of its fields have."""
    lengths = Counter(_lengths(batch))
    if not lengths:
        raise ConfigError(
            f"Cannot count the samples in a ready batch, a {type(batch).__name__}. It needs a tensor or a list with "
            "one row for each sample."
        )
    return lengths.most_common(1)[0][0]


def _lengths(batch: Any, depth: int = 0) -> list[int]:
    if isinstance(batch, torch.Tensor | np.ndarray):
        return list(batch.shape[:1])
    found = [length for item in items(batch) for length in _lengths(item, depth + 1)]
    if not isinstance(batch, list | tuple) or hasattr(batch, "_fields"):
        return found
    if depth == 0:
        are_fields = bool(found) and len(batch) <= _MOST_FIELDS
    else:
        are_fields = isinstance(batch, tuple) and len(set(found)) == 1 and len(batch) <= _MOST_FIELDS
    return found if are_fields else [len(batch)]


def rows_of_fields(batch: Any, size: int) -> int | None:
    """The rows that all of a batch's tensors agree on, unless they are samples in a list or have time first."""
    shapes = []
    waiting = [batch]
    while waiting:
        item = waiting.pop()
        if isinstance(item, torch.Tensor):
            shapes.append(item.shape)
        elif _is_list_of(item, size):
            return None
        else:
            waiting += items(item)
    lengths = {shape[0] for shape in shapes if shape}
    if len(lengths) != 1 or (size > 1 and any(shape[1:2] == (size,) for shape in shapes)):
        return None
    return lengths.pop()


def leaves(batch: Any) -> Iterator[Any]:
    inside = items(batch)
    if not inside:
        yield batch
    for item in inside:
        yield from leaves(item)


def items(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    return list(batch) if isinstance(batch, list | tuple) else []


def _is_list_of(batch: Any, size: int) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == size and not hasattr(batch, "_fields")


def _could_be_fields(values: Any, size: int) -> bool:
    return all(_has_rows(item, size) for item in values)


def _has_rows(item: Any, size: int) -> bool:
    if isinstance(item, torch.Tensor | np.ndarray):
        return item.ndim > 0 and len(item) == size
    if isinstance(item, Mapping):
        return all(_has_rows(value, size) for value in item.values())
    return isinstance(item, list | tuple) and (len(item) == size or all(_has_rows(each, size) for each in item))
