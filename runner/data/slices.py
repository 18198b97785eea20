"""The slices of a global batch under `train.virtual_workers`, and the one batch that a loop sees in their place."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from runner.common import seeds
from runner.common.errors import ConfigError
from runner.data import batches
from runner.device.private import version_of
from runner.distributed import tree
from runner.distributed.group import Group

_REFUSAL = "train.virtual_workers cannot cut this batch into its slices"
_COMPUTED_BEFORE = (
    "Under train.virtual_workers, everything that has a gradient must be computed inside loss_fn, which runs once for "
    "each slice. This batch holds a tensor that was computed before."
)
_Pieces = list[Any]  # one for each of this rank's slices


class Slice(NamedTuple):
    """One virtual worker's samples, which are read and collated by themselves."""

    number: int | None  # None for a stand-in, on a rank that a short batch has left with no slice
    batch: Any
    size: int
    layout: batches.Layout | None = None
    fault: str | None = None


def plan(slices: int, total: int, group: Group) -> dict[int | None, slice]:
    """Where each of this rank's slices lies in a global batch of `total` samples."""
    return _plan(slices, total, group.rank, group.world_size)


def part_of(rank: int, world_size: int, total: int, slices: int | None) -> tuple[slice, tuple[int, ...]]:
    """Where a rank's samples lie in a global batch, and the sizes of its slices, if the batch has any."""
    if not slices:
        return seeds.share(total, rank, world_size), ()
    parts = list(_plan(slices, total, rank, world_size).values())
    return slice(parts[0].start, parts[-1].stop), tuple(each.stop - each.start for each in parts)


def _plan(slices: int, total: int, rank: int, world_size: int) -> dict[int | None, slice]:
    numbers = tree.own_slices(slices, total, rank, world_size)
    return {number: seeds.share(total, number, slices) for number in numbers} or {None: slice(0, 1)}


class Unjoined:
    """In the place of a value that the slices have in forms of their own, as when each is padded by itself."""

    def __init__(self, pieces: _Pieces) -> None:
        self.pieces = pieces

    def to(self, *args: Any, **kwargs: Any) -> "Unjoined":
        return Unjoined([each.to(*args, **kwargs) for each in self.pieces])

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(
            "Under train.virtual_workers each slice of a batch is collated by itself, and this part of the batch, a "
            f"{type(self.pieces[0]).__name__}, cannot be joined again. Use it only inside loss_fn or training_step."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __len__ = __iter__ = __float__ = __int__ = _refuse
    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = _refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        cls._refuse(next(each for each in batches.leaves([args, kwargs]) if isinstance(each, cls)))


class Joined:
    """This rank's slices as one batch. The loop may unpack or change it, and `cut` still finds the slices in it."""

    def __init__(self, slices: list[Slice], *, stacked: bool) -> None:
        self.slices = slices
        self._stacked = stacked
        self._size = sum(each.size for each in slices)
        # By id. Each entry holds its object, so that no other can get that id.
        self._whole: dict[int, Any] = {}  # values that are not cut by rows
        self._lists: dict[int, tuple[Any, bool]] = {}  # whether each holds samples, and not fields
        self._tensors: dict[int, tuple[torch.Tensor, int]] = {}  # with their versions
        self.batch = self._join([each.batch for each in slices], 0)

    def is_changed(self, batch: Any) -> bool:
        """Whether it has a tensor that is not one of the slices' own, as they were."""
        for leaf in batches.leaves(batch):
            if isinstance(leaf, torch.Tensor) and id(leaf) not in self._whole:
                _, version = self._tensors.get(id(leaf), (None, None))
                if version != version_of(leaf):
                    return True
        return False

    def holds(self, value: object) -> bool:
        return value is self.batch or id(value) in self._tensors

    def cut(self, batch: Any) -> Iterator[Slice]:
        start = 0
        for at, each in enumerate(self.slices):
            yield each._replace(batch=self._cut(batch, at, slice(start, start + each.size), 0))
            start += each.size

    def _join(self, pieces: _Pieces, depth: int) -> Any:
        first = pieces[0]
        if any(type(each) is not type(first) for each in pieces):
            return self._set_aside(pieces)
        if isinstance(first, str | bytes | int | float | None):
            return first if all(each == first for each in pieces) else self._set_aside(pieces)
        if isinstance(first, torch.Tensor | np.ndarray):
            return self._join_rows(pieces)
        if isinstance(first, list | tuple) and all(self._hold_samples(pieces, depth)):
            return self._note_list(type(first)(item for each in pieces for item in each), holds_samples=True)
        fields = [batches.items(each) for each in pieces]
        is_alike = all(len(each) == len(fields[0]) for each in fields)
        if isinstance(first, Mapping):
            is_alike = all(list(each) == list(first) for each in pieces)
        if not fields[0] or not is_alike:
            return self._set_aside(pieces)
        joined = iter([self._join(list(column), depth + 1) for column in zip(*fields, strict=True)])
        return self._note_list(batches.rebuild(first, lambda _: next(joined)), holds_samples=False)

    def _hold_samples(self, pieces: _Pieces, depth: int) -> Iterator[bool]:
        for piece, each in zip(pieces, self.slices, strict=True):
            yield batches.Cutter(each.size, self._stacked, each.layout or {}, _REFUSAL).holds_samples(piece, depth)

    def _join_rows(self, pieces: _Pieces) -> Any:
        forms = {_form(piece, each.size) for piece, each in zip(pieces, self.slices, strict=True)}
        if len(forms) > 1 or None in forms:
            return self._set_aside(pieces)
        if isinstance(pieces[0], np.ndarray):
            return np.concatenate(pieces)
        joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        self._tensors[id(joined)] = joined, version_of(joined)
        return joined

    def _set_aside(self, pieces: _Pieces) -> Any:
        value = Unjoined(pieces) if len(pieces) > 1 else pieces[0]
        self._whole[id(value)] = value
        return value

    def _note_list(self, value: Any, *, holds_samples: bool) -> Any:
        self._lists[id(value)] = value, holds_samples
        return value

    def _cut(self, value: Any, at: int, rows: slice, depth: int) -> Any:
        if isinstance(value, Unjoined):
            return _own_memory(value.pieces[at])
        if id(value) in self._whole:
            return _own_memory(value)
        cutter = batches.Cutter(self._size, self._stacked, {}, _REFUSAL)
        if getattr(value, "grad_fn", None) is not None:
            raise ConfigError(_COMPUTED_BEFORE)
        if isinstance(value, torch.Tensor | np.ndarray):
            return _own_memory(cutter.cut(value, rows))
        _, holds_samples = self._lists.get(id(value)) or (value, cutter.holds_samples(value, depth))
        if holds_samples:
            return _own_memory(value[rows])
        if not batches.items(value):
            return value if len(self.slices) == 1 else cutter.cut(value, rows)
        return batches.rebuild(value, lambda item: self._cut(item, at, rows, depth + 1))


def _form(rows: torch.Tensor | np.ndarray, size: int) -> object:
    """What slices must share to be joined. None unless this is a plain array with a row for each sample."""
    if isinstance(rows, torch.Tensor) and (rows.layout != torch.strided or rows.is_nested):
        return None
    if not rows.ndim or len(rows) != size:
        return None
    return rows.shape[1:], rows.dtype, getattr(rows, "device", None)


def _own_memory(value: Any) -> Any:
    """A kernel may round otherwise at another alignment or stride, and those of a view depend on what it is part of."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if not isinstance(value, torch.Tensor):
        return batches.rebuild(value, _own_memory) if batches.items(value) else value
    if value.layout != torch.strided or value.is_nested:
        return value
    is_channels_last = value.ndim == 4 and value.stride(1) == 1 and min(value.shape[1], value.shape[2:].numel()) > 1
    return value.clone(memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)
